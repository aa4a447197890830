//! `--cache-dir`: the prefix cache on disk changes only the time that an answer takes.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::support::*;

/// A recurrent state is saved at 192, like the last full page.
const PROMPT_TOKENS: usize = 215;
const CACHED_TOKENS: u64 = 192;

fn command(model: impl AsRef<Path>, folder: &TempDir, flags: &[&str]) -> std::process::Command {
    sconce("serve", model, &[flags, &["--cache-dir", folder.path().to_str().unwrap()]].concat())
}

fn serve(model: impl AsRef<Path>, folder: &TempDir, flags: &[&str]) -> Server {
    Server::spawn(command(model, folder, flags))
}

fn stop(mut server: Server) {
    server.terminate();
    assert_eq!(await_exit_code(&mut server), Some(0));
}

fn request(variant: usize) -> Value {
    json!({
        "prompt": ids(PROMPT_TOKENS, variant), "seed": 5, "max_tokens": 6, "ignore_eos": true, "logprobs": 2,
        "return_token_ids": true,
    })
}

fn files(folder: &TempDir) -> Vec<PathBuf> {
    let mut all: Vec<_> =
        folder.path().join("prefix-cache").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    // The first page of a prefix has the latest time.
    all.sort_by_key(|path| std::cmp::Reverse(path.metadata().unwrap().modified().unwrap()));
    all
}

/// Answers one request in a server of its own.
fn ask_once(model: impl AsRef<Path>, folder: &TempDir, flags: &[&str], request: &Value) -> (Value, u64) {
    let server = serve(model, folder, flags);
    let answer = server.choices_and_cached(request);
    stop(server);
    answer
}

#[test]
fn pages_windows_states_and_routes_survive_a_restart() {
    let cases: [(&str, &[&str]); 7] = [
        ("qwen3", &[]),
        ("gemma3", &[]),
        ("mistral", &[]),
        ("qwen3.5", &[]),
        ("qwen3.5", &["--speculative-config", r#"{"method": "mtp"}"#]),
        ("qwen3.5-moe", &["--enable-return-routed-experts"]),
        ("qwen3.5", &["--backend", "portable"]),
    ];
    for (family, flags) in cases {
        let has_routes = flags.contains(&"--enable-return-routed-experts");
        let (folder, request) = (tempdir().unwrap(), with(&request(1), json!({ "return_routed_experts": has_routes })));
        let server = serve(fixture(family), &folder, flags);
        // The portable back end is not batch-invariant, so the bits to expect are those of a hit in memory.
        let [first, hit] = [0, 1].map(|_| server.ask(COMPLETIONS, &request));
        stop(server);
        assert!(flags.contains(&"portable") || first["choices"] == hit["choices"]);
        let restarted = serve(fixture(family), &folder, flags).ask(COMPLETIONS, &request);
        assert_eq!((restarted["sglext"].is_object(), &restarted["sglext"]), (has_routes, &first["sglext"]));
        assert_eq!(choices_and_cached(restarted), (hit["choices"].clone(), CACHED_TOKENS), "{family} {flags:?}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn start_up_preallocates_the_kv_cache_for_one_full_context() {
    // A token takes 1 KiB: a key and a value in 2 layers, with 2 heads of 64 bf16 values. The context is thus 128 MiB.
    let model = copy_with_config("qwen3", &json!({ "max_position_embeddings": 128 << 10 }));
    let (folder, flags) = (tempdir().unwrap(), ["--device", "cpu", "--kv-cache-tokens", "524288"]);
    let [with_disk, without] = [serve(&model, &folder, &flags), Server::start(&model, &flags)]
        .map(|server| server.resident_memory().unwrap() >> 10);
    assert!((without + 100..without + 160).contains(&with_disk), "{with_disk} MiB against {without}");
}

#[test]
fn pages_that_memory_has_evicted_come_back_from_the_disk_under_load() {
    for family in ["qwen3", "gemma3", "qwen3.5"] {
        let (folder, requests) = (tempdir().unwrap(), Vec::from_iter((1..9).map(request)));
        let server = serve(fixture(family), &folder, &[]);
        let expected: Vec<_> = requests.iter().map(|request| json!(server.choices_and_cached(request).0)).collect();
        stop(server);
        let small = serve(fixture(family), &folder, &["--kv-cache-tokens", "512"]);
        for _ in 0..2 {
            let answers = in_parallel(&requests, |request| small.ask(COMPLETIONS, request));
            for (answer, expected) in answers.into_iter().zip(&expected) {
                assert_eq!(choices_and_cached(answer), (expected.clone(), CACHED_TOKENS), "{family}");
            }
        }
        small.await_metric("kv_cache_usage_perc", 0.0);
    }
}

#[test]
fn another_instruction_set_reads_the_pages_and_writes_the_same_files() {
    let write = |isa: &str| {
        let folder = tempdir().unwrap();
        let mut command = command(fixture("qwen3.5"), &folder, &["--device", "cpu"]);
        command.env("SCONCE_ISA", isa);
        let server = Server::spawn(command);
        let (choices, _) = server.choices_and_cached(&request(1));
        stop(server);
        (folder, choices)
    };
    let ((plain, choices), (best, _)) = (write("plain"), write(""));
    let contents = |folder| Vec::from_iter(files(folder).iter().map(|path| fs::read(path).unwrap()));
    assert!(contents(&plain) == contents(&best));
    assert_eq!(ask_once(fixture("qwen3.5"), &plain, &["--device", "cpu"], &request(1)), (choices, CACHED_TOKENS));
}

#[test]
fn other_weights_settings_salts_and_adapters_share_nothing() {
    let (folder, model) = (tempdir().unwrap(), fixture("qwen3"));
    let cached = |model: &Path, flags: &[&str], fields| ask_once(model, &folder, flags, &with(&request(1), fields)).1;
    assert_eq!(cached(&model, &[], json!({})), 0);
    let (retrained, other_config) =
        (copy_fixture("qwen3"), copy_with_config("qwen3", &json!({ "rms_norm_eps": 1e-3 })));
    assert_eq!(cached(retrained.path(), &[], json!({})), CACHED_TOKENS, "the path does not matter");
    scale_weights(retrained.path(), "layers.0.input_layernorm", 1.5);
    assert_eq!(cached(retrained.path(), &[], json!({})), 0);
    assert_eq!(cached(other_config.path(), &[], json!({})), 0);
    for flags in [["--quantize", "q8_0"], ["--dtype", "f16"], ["--backend", "portable"]] {
        assert_eq!(cached(&model, &flags, json!({})), 0, "{flags:?}");
    }
    let adapter = |path| ["--lora-modules", path];
    let (first, second) = (adapter("a=tests/fixtures/lora/qwen3-all"), adapter("a=tests/fixtures/lora/qwen3-qv"));
    for expected in [0, CACHED_TOKENS] {
        assert_eq!(cached(&model, &[], json!({ "cache_salt": "pepper" })), expected);
        assert_eq!(cached(&model, &first, json!({ "model": "a" })), expected);
        assert_eq!(cached(&model, &second, json!({ "model": "a" })), expected);
    }
}

#[test]
fn a_page_belongs_to_its_api_key_whatever_the_order_of_the_keys() {
    let folder = tempdir().unwrap();
    let cached = |[first, second]: [&str; 2], key: &str| {
        let server = serve(fixture("qwen3"), &folder, &["--api-key", first, "--api-key", second]);
        let answer = server.send("POST", COMPLETIONS, &[("x-api-key", key)], &request(1).to_string());
        stop(server);
        choices_and_cached(serde_json::from_str(answer.body()).unwrap()).1
    };
    assert_eq!(cached(["ann", "bob"], "ann"), 0);
    assert_eq!(cached(["bob", "ann"], "bob"), 0);
    assert_eq!(cached(["eve", "ann"], "ann"), CACHED_TOKENS);
    assert_eq!(ask_once(fixture("qwen3"), &folder, &[], &request(1)).1, 0);
}

#[test]
fn an_update_of_the_weights_and_a_flush_reach_the_disk() {
    let (folder, root) = (tempdir().unwrap(), tempdir().unwrap());
    ["old", "new"].iter().for_each(|name| copy_fixture_to("qwen3", &root.path().join(name)));
    scale_weights(&root.path().join("new"), "mlp", 1.5);
    let (old, _) = ask_once(fixture("qwen3"), &folder, &[], &request(1));
    let server = serve(fixture("qwen3"), &folder, &["--enable-admin", "--weights-root", root.path().to_str().unwrap()]);
    let update = |name| server.ask("/update_weights_from_disk", &json!({ "model_path": name }));
    update("new");
    let (new, _) = Server::start(root.path().join("new"), &[]).choices_and_cached(&request(1));
    assert_eq!(server.choices_and_cached(&request(1)), (new, 0));
    server.await_metric("kv_blocks_saved_total", 6.0);
    update("old");
    assert_eq!(server.choices_and_cached(&request(1)), (old.clone(), CACHED_TOKENS));
    server.await_metric("num_requests_running", 0.0);
    server.ask("/flush_cache", &json!({}));
    eventually(|| (folder.path().join("prefix-cache").read_dir().unwrap().count() == 6).then_some(()));
    assert_eq!(server.choices_and_cached(&request(1)), (old, 0));
}

#[test]
fn a_damaged_or_foreign_file_is_a_miss_and_is_written_again() {
    let folder = tempdir().unwrap();
    let (expected, _) = ask_once(fixture("qwen3"), &folder, &[], &request(1));
    let pages = files(&folder);
    let edit = |path: &Path, edit: &dyn Fn(&mut Vec<u8>)| {
        let mut bytes = fs::read(path).unwrap();
        edit(&mut bytes);
        fs::write(path, bytes).unwrap();
    };
    let damages: [(u64, &dyn Fn()); 7] = [
        (96, &|| edit(&pages[3], &|bytes| bytes[1000] ^= 1)),
        (0, &|| pages.iter().for_each(|page| edit(page, &|bytes| *bytes.last_mut().unwrap() ^= 0x80))),
        (32, &|| edit(&pages[1], &|bytes| bytes[8] = 2)),
        // A kill in mid-write leaves a file like these.
        (160, &|| edit(&pages[5], &|bytes| bytes.truncate(500))),
        (128, &|| edit(&pages[4], &|bytes| bytes.clear())),
        (64, &|| _ = fs::copy(&pages[0], &pages[2]).unwrap()),
        (64, &|| _ = fs::remove_file(&pages[2]).map(|()| make_fifo(pages[2].clone())).unwrap()),
    ];
    for (cached, damage) in damages {
        damage();
        assert_eq!(ask_once(fixture("qwen3"), &folder, &[], &request(1)), (expected.clone(), cached));
        assert_eq!(ask_once(fixture("qwen3"), &folder, &[], &request(1)), (expected.clone(), CACHED_TOKENS));
    }
}

#[test]
fn a_kill_at_any_time_changes_no_answer() {
    let (folder, requests) = (tempdir().unwrap(), Vec::from_iter((1..13).map(request)));
    let plain = Server::start(fixture("qwen3.5"), &[]);
    let expected: Vec<_> = requests.iter().map(|request| json!(plain.choices_and_cached(request).0)).collect();
    // Each server is killed as soon as it has answered, while it writes its new prompts.
    for count in [4, 8, 12, 12] {
        let server = serve(fixture("qwen3.5"), &folder, &[]);
        assert!(in_parallel(&requests[..count], |request| server.choices_and_cached(request).0) == expected[..count]);
    }
}

#[test]
fn writes_that_fail_and_a_folder_that_vanishes_change_no_answer() {
    // A GPU's driver may not start under the limit on the size of files.
    let cpu = ["--device", "cpu"];
    let (folder, (expected, _)) =
        (tempdir().unwrap(), Server::start(fixture("qwen3"), &cpu).choices_and_cached(&request(1)));
    let full = Server::spawn(in_shell("ulimit -f 1", &command(fixture("qwen3"), &folder, &cpu)));
    assert_eq!(full.choices_and_cached(&request(1)), (expected.clone(), 0));
    full.await_log("cannot write to");
    stop(full);
    assert!(files(&folder).is_empty());

    ask_once(fixture("qwen3"), &folder, &cpu, &request(1));
    let server = serve(fixture("qwen3"), &folder, &cpu);
    fs::remove_dir_all(folder.path()).unwrap();
    assert_eq!(server.choices_and_cached(&request(1)), (expected, 0));
    stop(server);
    assert_eq!(files(&folder).len(), 6);
}

#[test]
fn the_limit_evicts_the_least_recently_used_and_the_files_are_private() {
    let folder = tempdir().unwrap();
    fs::create_dir(folder.path().join("prefix-cache")).unwrap();
    let notes = folder.path().join("prefix-cache/notes.txt");
    fs::write(&notes, "not a block").unwrap();
    let (flags, mut saved) = (["--cache-dir-mib", "1"], 0.0);
    let server = Server::spawn(in_shell("umask 0", &command(fixture("qwen3"), &folder, &flags)));
    // The first prompt stays in memory, and its files count as used all the same.
    for variant in 1..14 {
        server.choices_and_cached(&request(variant));
        server.choices_and_cached(&request(1));
        saved += 6.0;
        server.await_metric("kv_blocks_saved_total", saved);
    }
    stop(server);
    let blocks = files(&folder).into_iter().filter(|path| *path != notes).map(|path| path.metadata().unwrap());
    let (sizes, modes): (Vec<_>, Vec<_>) = blocks.map(|file| (file.len(), file.permissions().mode() & 0o777)).unzip();
    assert!((1 << 19..=1 << 20).contains(&sizes.iter().sum::<u64>()) && sizes.len() < 6 * 12, "{sizes:?}");
    assert!(modes.iter().all(|&mode| mode == 0o600) && notes.exists());
    assert_eq!(notes.parent().unwrap().metadata().unwrap().permissions().mode() & 0o777, 0o700);
    let server = serve(fixture("qwen3"), &folder, &flags);
    assert_eq!(
        [1, 13, 2].map(|variant| server.choices_and_cached(&request(variant)).1),
        [CACHED_TOKENS, CACHED_TOKENS, 0]
    );
}

#[test]
fn a_folder_that_cannot_be_used_ends_start_up() {
    let (folder, model) = (tempdir().unwrap(), fixture("qwen3"));
    assert_fails(&model, &["--cache-dir", "Cargo.toml"], &["Cargo.toml", "--cache-dir"]);
    assert_fails(&model, &["--cache-dir-mib", "5"], &["needs --cache-dir"]);
    std::os::unix::fs::symlink(folder.path(), folder.path().join("prefix-cache")).unwrap();
    assert_command_fails(command(&model, &folder, &[]), &["is a link"]);
}
