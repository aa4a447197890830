//! The flags of llama-server that we lack, or whose values differ from ours.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::translation::Action::{Convert, Default, Ignore, Merge, Only, Refuse, Rename, Switch};
use super::translation::Arity::{NoValue, OnOff, OneValue};
use super::translation::{
    AUTOMATIC, CACHE_TYPE, DRAFT_LENGTH, EDIT_CONFIG, LOG, NO_OFFLOAD, NO_TLS, ONE_DEVICE, OVERRIDES, PREFIX_CACHE,
    ROUTES_BY_MODEL, SPECULATION, TEMPLATE_VARIABLES, TEXT_ONLY, Table, Translation,
};
use crate::cli::options::number_or_text;

/// Each holds keys between commas.
pub const API_KEYS: [&str; 2] = ["LLAMA_API_KEY", "LLAMA_ARG_API_KEY"];
pub const API_KEY_FILE: &str = "LLAMA_ARG_API_KEY_FILE";

#[rustfmt::skip]
pub const FLAGS: Table = &[
    ("-m -hf -hfr --hf-repo", Convert(model)),
    ("-hff --hf-file", Convert(hf_file)),
    ("-hft", Rename("hf-token")),
    ("-a --alias", Convert(|to, names| names.split(',').try_for_each(|name| to.set("served-model-name", name.trim())))),
    ("--host", Convert(|to, host| to.set(if host.ends_with(".sock") { "uds" } else { "host" }, host))),
    ("--cors-origins", Rename("allowed-origins")),
    ("-c --ctx-size", Convert(|to, count| unless_automatic(to, "ctx-size", count, &["0"]))),
    ("-np --parallel", Convert(|to, count| unless_automatic(to, "max-num-seqs", count, &["-1"]))),
    ("-t", Convert(|to, count| unless_automatic(to, "threads", count, &["-1", "0"]))),
    ("--threads", Convert(|to, count| unless_automatic(to, "threads", count, &["-1"]))),
    ("-ngl --gpu-layers --n-gpu-layers", Convert(gpu_layers)),
    ("-dev --device", Convert(device)),
    ("--chat-template-file", Rename("chat-template")),
    ("--chat-template-kwargs", Merge(TEMPLATE_VARIABLES)),
    ("-rea --reasoning", Convert(reasoning)),
    ("--reasoning-budget", Convert(reasoning_budget)),
    ("--reasoning-effort", Convert(|to, level| to.set_key(TEMPLATE_VARIABLES, "reasoning_effort", level))),
    ("--log-jsonl", Switch("--log-format=json")),
    ("-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf", Convert(|to, model| to.set_key(SPECULATION, "model", model))),
    ("--draft --draft-n --draft-max --spec-draft-n-max", Convert(|to, count| to.set_key(SPECULATION, DRAFT_LENGTH, number_or_text(count)))),
    ("--spec-type", Convert(speculation_type)),

    ("--temp", Rename("temperature")),
    ("-s", Default("seed")),
    ("--seed", Convert(seed)),
    ("--typical", Rename("typical-p")),
    ("--repeat-penalty", Rename("repetition-penalty")),
    ("--dynatemp-exp", Rename("dynatemp-exponent")),
    ("--mirostat-lr", Rename("mirostat-eta")),
    ("--mirostat-ent", Rename("mirostat-tau")),
    ("-r --reverse-prompt", Rename("stop")),
    ("--dry-sequence-breaker", Convert(|to, text| to.set("dry-sequence-breakers", &if text == "none" { "[]".into() } else { text.replace("\\n", "\n") }))),
    ("--top-nsigma --top-n-sigma", Convert(|to, count| to.set("top-n-sigma", if count.starts_with('-') { "0" } else { count }))),
    ("-l --logit-bias", Convert(logit_bias)),
    ("-sp --special", Switch("--skip-special-tokens=false")),
    ("-n --predict --n-predict", Default("n_predict")),
    ("--repeat-last-n", Default("repeat_last_n")),
    ("--dry-penalty-last-n", Default("dry_penalty_last_n")),
    ("--sampler-seq --sampling-seq", Default("samplers")),
    ("--samplers", Convert(|to, names| to.set_key(OVERRIDES, "samplers", Value::from_iter(names.split(';'))))),

    ("--jinja", Ignore(NoValue, "chat always uses the model's Jinja template")),
    ("--metrics", Ignore(NoValue, "/metrics is always served, under vLLM's names")),
    ("--props --slots", Ignore(NoValue, "/props and /server_info report the settings, and there are no slots")),
    ("--ui --webui", Ignore(NoValue, "the playground is always served")),
    ("--embedding --embeddings --rerank --reranking", Ignore(NoValue, ROUTES_BY_MODEL)),
    ("--cache-prompt --cache-idle-slots", Ignore(NoValue, PREFIX_CACHE)),
    ("--cache-reuse -cram --cache-ram -sps --slot-prompt-similarity -ctxcp --ctx-checkpoints --swa-checkpoints", Ignore(OneValue, PREFIX_CACHE)),
    ("--slot-save-path", Ignore(OneValue, "--cache-dir keeps the prefix cache on disk")),
    ("-fa --flash-attn -fit --fit", Ignore(OnOff, AUTOMATIC)),
    ("-cb --cont-batching -nocb --mlock --mmap -dio --direct-io -ndio -kvu --kv-unified -no-kvu --swa-full --warmup \
      --repack -nr --no-host --op-offload -kvo --kv-offload --check-tensors --perf -bs --backend-sampling -e --escape", Ignore(NoValue, AUTOMATIC)),
    ("-b --batch-size -ub --ubatch-size -tb --threads-batch --threads-http --numa --prio --prio-batch --poll --poll-batch \
      -dt --defrag-thold -lm --load-mode -fitt --fit-target -fitc --fit-ctx --sse-ping-interval -ngld --gpu-layers-draft \
      --n-gpu-layers-draft --spec-draft-ngl -cd --ctx-size-draft --draft-min --draft-n-min --spec-draft-n-min \
      --draft-p-min --spec-draft-p-min -td --threads-draft", Ignore(OneValue, AUTOMATIC)),
    ("-sm --split-mode", Ignore(OneValue, "sconce runs on one device")),
    ("--keep", Ignore(OneValue, "the context is never shifted")),
    ("-to --timeout", Ignore(OneValue, "no answer is cut short; see limits.request_seconds")),
    ("-v --verbose --log-verbose --verbose-prompt --log-disable --log-prefix --log-timestamps", Ignore(NoValue, LOG)),
    ("-lv --verbosity --log-verbosity", Ignore(OneValue, LOG)),
    ("--log-colors", Ignore(OnOff, "the log has colours on a terminal")),
    ("--log-file", Ignore(OneValue, "the log goes to standard error")),
    ("--mmproj-auto --no-mmproj --mmproj-offload", Ignore(NoValue, TEXT_ONLY)),
    ("--tags", Ignore(OneValue, "models have no tags")),

    ("-ctk --cache-type-k -ctv --cache-type-v", Only(&["f16", "bf16"], CACHE_TYPE)),
    ("-mg --main-gpu", Only(&["0"], "use --device cuda:N")),
    ("-ncmoe --n-cpu-moe", Only(&["0"], NO_OFFLOAD)),
    ("--reasoning-format", Only(&["auto", "deepseek"], "thinking is always returned in `reasoning_content`; leave it out")),
    ("--embd-normalize", Only(&["2"], "the model's files decide whether embeddings are normalised; leave it out")),
    ("-ts --tensor-split --rpc", Refuse(ONE_DEVICE)),
    ("-cmoe --cpu-moe -ot --override-tensor -nkvo --no-kv-offload", Refuse(NO_OFFLOAD)),
    ("--rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx --yarn-ext-factor --yarn-attn-factor \
      --yarn-beta-slow --yarn-beta-fast --override-kv", Refuse(EDIT_CONFIG)),
    ("--context-shift", Refuse("a request ends at the end of the context; leave it out")),
    ("--lora --lora-scaled", Refuse("use --lora-modules NAME=PATH, with the folder that PEFT saved")),
    ("--control-vector --control-vector-scaled", Refuse("sconce has no control vectors; leave it out")),
    ("-mm --mmproj -mmu --mmproj-url", Refuse("sconce takes only text; leave it out")),
    ("-mu --model-url -dr --docker-repo", Refuse("download the file and give its path, or name a repository on the Hub")),
    ("--models-dir --models-preset --models-max", Refuse("a server has one model; start one for each, behind a gateway")),
    ("--grammar --grammar-file -j --json-schema -jf --json-schema-file", Refuse("send the grammar with each request")),
    ("--adaptive-target --adaptive-decay", Refuse("sconce has no adaptive-p; leave it out")),
    ("--spm-infill", Refuse("the tokenizer decides the order of an infill's parts; leave it out")),
    ("--ssl-key-file --ssl-cert-file", Refuse(NO_TLS)),
    ("--path", Refuse("sconce serves no files; let a proxy serve them")),
];

/// With one of the `automatic` values, llama-server chooses by itself, as we do without the flag.
fn unless_automatic(to: &mut Translation, flag: &str, value: &str, automatic: &[&str]) -> Result<()> {
    if automatic.contains(&value) { to.ignore("that is the default") } else { to.set(flag, value) }
}

fn model(to: &mut Translation, name: &str) -> Result<()> {
    to.is_llama = true;
    to.set("model", name)
}

fn seed(to: &mut Translation, seed: &str) -> Result<()> {
    to.seed = Some(seed.into());
    Ok(())
}

fn hf_file(to: &mut Translation, name: &str) -> Result<()> {
    to.hf_file = Some(name.into());
    Ok(())
}

fn gpu_layers(to: &mut Translation, count: &str) -> Result<()> {
    match count {
        "0" => to.set("device", "cpu"),
        _ => to.ignore("all layers run on one device, which is a GPU if this build has found one; see --device"),
    }
}

/// llama-server names devices like `CUDA0`. Our own names pass unchanged.
fn device(to: &mut Translation, name: &str) -> Result<()> {
    let numbered = |kind: &str| Some(format!("{}:{}", kind.to_lowercase(), name.strip_prefix(kind)?));
    match name {
        "none" => to.set("device", "cpu"),
        "Metal" | "MTL0" => to.set("device", "metal"),
        _ if name.contains(',') => bail!(ONE_DEVICE),
        _ => to.set("device", &numbered("CUDA").or_else(|| numbered("Vulkan")).unwrap_or_else(|| name.into())),
    }
}

fn reasoning(to: &mut Translation, mode: &str) -> Result<()> {
    match mode {
        "auto" => to.ignore("that is the default"),
        "on" | "off" => to.set_key(TEMPLATE_VARIABLES, "enable_thinking", mode == "on"),
        _ => bail!("it takes on, off or auto"),
    }
}

fn reasoning_budget(to: &mut Translation, tokens: &str) -> Result<()> {
    match tokens {
        "-1" => to.ignore("that is the default"),
        "0" => reasoning(to, "off"),
        _ => to.set("thinking-token-budget", tokens),
    }
}

fn speculation_type(to: &mut Translation, kind: &str) -> Result<()> {
    match kind {
        "none" | "draft-simple" => to.ignore("a draft model is used if one is given"),
        "mtp" | "draft-mtp" => to.set_key(SPECULATION, "method", "mtp"),
        _ if kind.starts_with("ngram") => to.set_key(SPECULATION, "method", "ngram"),
        _ => bail!("sconce drafts with a model, with n-grams or with MTP; see --speculative-config"),
    }
}

/// Takes llama-server's `ID+BIAS` or `ID-BIAS`. Our own JSON passes unchanged.
fn logit_bias(to: &mut Translation, entry: &str) -> Result<()> {
    if entry.trim_start().starts_with('{') {
        return to.set("logit-bias", entry);
    }
    let (id, bias) = entry.split_at(entry.find(['+', '-']).context("it takes ID+BIAS, ID-BIAS or a JSON object")?);
    match bias {
        "-inf" => to.set("banned-token-ids", id),
        _ => to.set_key("logit-bias", id, json!(number_or_text(bias))),
    }
}

/// A line for the log about each of llama-server's variables that is set, and that we do not read.
pub fn unread_variables() -> impl Iterator<Item = String> {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let unread = names.filter(|name| name.starts_with("LLAMA_ARG_") && !name.starts_with(API_KEYS[1]));
    unread.map(|name| format!("{} has no effect: give its flag, or that flag's SCONCE_ variable", name.escape_debug()))
}
