//! Reads a checkpoint's tokenizer and chat templates as transformers 5 does, from all the files that it consults.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::tokenizer_class::{TokenizerClass, fix_mistral_regex};
use crate::fields::read_text;
use crate::model::files::{Files, read_file, read_json};
use crate::text::tokenizer_json::{AddedTokenEntry, Definition, Merge, check_id};
use crate::text::{Tokenizer, TokenizerConfig};

const SETTINGS_FILE: &str = "tokenizer_config.json";
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const EXTRA: &str = "extra_special_tokens";
/// The older name of [`EXTRA`].
const ADDITIONAL: &str = "additional_special_tokens";

type Settings = Map<String, Value>;

pub fn open(files: &dyn Files) -> Result<(Tokenizer, TokenizerConfig)> {
    let mut settings: Settings = files.find_json(SETTINGS_FILE)?.unwrap_or_default();
    let settings_context = || format!("cannot follow {SETTINGS_FILE}");
    refuse_unsupported(&settings).with_context(settings_context)?;
    let damaged = |path: &str| format!("{path} is damaged or of a kind that is not supported");
    let tokenizer_json = files.find("tokenizer.json")?.map(|path| {
        let read = || Definition::from_json(read_text(&path)?.as_bytes());
        let source = path.display().to_string();
        read().with_context(|| damaged(&source)).map(|file| (file, source))
    });
    let tokenizer_json = tokenizer_json.transpose()?;
    let model: Value = read_json(&files.require("config.json")?)?;
    let class = TokenizerClass::detect(&model, &settings, tokenizer_json.as_ref().map(|(file, _)| file))
        .with_context(settings_context)?;
    let (file, source) = match tokenizer_json {
        Some(found) => {
            // The post-processor in tokenizer.json decides on BOS and EOS, and not these settings.
            settings.retain(|name, _| name != "add_bos_token" && name != "add_eos_token");
            found
        }
        None => read_vocabulary_and_merges(files, class)?,
    };

    let model_specific = take_model_specific_tokens(&mut settings);
    let listed = match settings.get("added_tokens_decoder") {
        Some(tokens) => read_added_tokens_decoder(tokens).with_context(settings_context)?,
        None => read_legacy_files(files, &mut settings, &file)?,
    };
    for &(name, text) in class.default_tokens() {
        settings.entry(name).or_insert(text.into());
    }
    let special = SpecialTokens::read(&settings, model_specific).with_context(settings_context)?;
    let mut definition = class.rebuild(file, &settings);
    special.add_to(&mut definition.added_tokens, listed, class);
    let flag = |name: &str| settings.get(name).and_then(Value::as_bool);
    definition.split_special_tokens = flag("split_special_tokens") == Some(true);
    fix_mistral_regex(&mut definition, &model, flag("fix_mistral_regex"));

    let declared_tokens = definition.added_tokens.clone();
    let mut tokenizer = Tokenizer::new(definition).with_context(|| damaged(&source))?;
    warn_of_renumbered_tokens(&declared_tokens, &tokenizer);
    let names = special.named.into_iter().map(|(name, token)| (name, token.content));
    let config = TokenizerConfig::new(names, read_templates(files, &settings)?);
    let adds = [flag("add_bos_token").or((class == TokenizerClass::CodeLlama).then_some(true)), flag("add_eos_token")];
    if adds != [None, None] {
        let id = |name, adds: Option<bool>| tokenizer.id(config.special_token(name).filter(|_| adds == Some(true))?);
        tokenizer.set_bos_eos(id("bos_token", adds[0]), id("eos_token", adds[1]));
    }
    Ok((tokenizer, config))
}

fn refuse_unsupported(settings: &Settings) -> Result<()> {
    let is_set = |name: &str| settings.get(name).is_some_and(is_truthy);
    ensure!(!is_set("fast_tokenizer_files"), "fast_tokenizer_files is not supported");
    let forces_clean_up = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
    ensure!(!(is_set("clean_up_tokenization_spaces") && is_set(forces_clean_up)), "{forces_clean_up} is not supported");
    Ok(())
}

fn is_truthy(value: &Value) -> bool {
    match value {
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => !value.is_null() && value != false,
    }
}

/// Builds the tokenizer of a checkpoint without `tokenizer.json`. Also returns the names of its files, for errors.
fn read_vocabulary_and_merges(files: &dyn Files, class: TokenizerClass) -> Result<(Definition, String)> {
    let vocab_path = if class.reads_merges_file() { files.find("vocab.json")? } else { None };
    ensure!(
        vocab_path.is_some() || !files.list().is_ok_and(|names| names.iter().any(|name| name == "tekken.json")),
        "the checkpoint has no tokenizer.json, and its tekken.json is not supported; use a GGUF file of this model"
    );
    let vocab_path = vocab_path.map_or_else(|| files.require("tokenizer.json"), Ok)?;
    let (mut definition, merges) = (Definition::default(), files.require("merges.txt")?);
    definition.model.vocab = read_json(&vocab_path)?;
    definition.model.merges = read_file(&merges)?.lines().map(|line| Merge::Line(line.into())).collect();
    Ok((definition, format!("{} or its merges.txt", vocab_path.display())))
}

/// Removes and returns the special tokens with model-specific names, such as `image_token`. No other file can override
/// them.
fn take_model_specific_tokens(settings: &mut Settings) -> Settings {
    if !settings.get(EXTRA).is_some_and(is_truthy)
        && let Some(tokens) = settings.shift_remove(ADDITIONAL)
    {
        settings.insert(EXTRA.into(), tokens);
    }
    let mut taken: Settings = settings.clone();
    taken.retain(|name, text| name.ends_with("_token") && text.is_string() && !STANDARD_NAMES.contains(&name.as_str()));
    settings.retain(|name, _| !taken.contains_key(name));
    if let Some(Value::Object(named)) = settings.get(EXTRA).cloned() {
        settings.shift_remove(EXTRA);
        taken.extend(named);
    }
    taken
}

/// Reads a token that is given as a string or as an object. A string is always a special token. In an object,
/// `normalized` defaults to the opposite of `special`.
fn read_token(json: &Value, is_special: bool) -> Result<AddedToken> {
    let content = json.as_str().or(json["content"].as_str()).with_context(|| format!("{json} is no token"))?;
    let flag = |name: &str| json[name] == true;
    let token = AddedToken::from(content, is_special || json.is_string() || flag("special"));
    let normalized = json["normalized"].as_bool().unwrap_or(token.normalized);
    Ok(token.normalized(normalized).single_word(flag("single_word")).lstrip(flag("lstrip")).rstrip(flag("rstrip")))
}

fn read_added_tokens_decoder(tokens: &Value) -> Result<BTreeMap<u32, Value>> {
    let read = |(id, token): (String, Value)| {
        let id = id.parse::<u64>().map_or(id.into(), Value::from);
        Ok((check_id(&read_token(&token, false)?.content, &id)?, token))
    };
    Settings::deserialize(tokens).context("added_tokens_decoder")?.into_iter().map(read).collect()
}

/// Reads `special_tokens_map.json` and `added_tokens.json`, which transformers uses only if there is no
/// `added_tokens_decoder`. The added tokens of `tokenizer.json` take precedence over theirs.
fn read_legacy_files(files: &dyn Files, settings: &mut Settings, file: &Definition) -> Result<BTreeMap<u32, Value>> {
    for (name, mut value) in files.find_json::<Settings>("special_tokens_map.json")?.unwrap_or_default() {
        let mark =
            |token: &mut Value| _ = token.as_object_mut().map(|token| token.insert("special".into(), true.into()));
        match &mut value {
            Value::Array(tokens) => {
                tokens.iter_mut().for_each(mark);
                let earlier = settings.get(EXTRA).and_then(Value::as_array).filter(|_| name == EXTRA);
                tokens.splice(..0, earlier.cloned().unwrap_or_default());
            }
            token if name != EXTRA => mark(token),
            _ => {}
        }
        settings.insert(name, value);
    }
    let extra = settings.get(EXTRA).and_then(Value::as_array).into_iter().flatten();
    let special = STANDARD_NAMES.iter().filter_map(|&name| settings.get(name)).chain(extra);
    let special: HashSet<_> = special.filter_map(|token| Some(read_token(token, true).ok()?.content)).collect();
    let mut tokens = BTreeMap::new();
    for (text, id) in files.find_json::<Settings>("added_tokens.json")?.unwrap_or_default() {
        let id = check_id(&text, &id).context("added_tokens.json is damaged")?;
        tokens.insert(id, serde_json::to_value(AddedToken::from(&text, special.contains(&text)))?);
    }
    for AddedTokenEntry { id, token } in &file.added_tokens {
        let id = id.with_context(|| format!("tokenizer.json gives no id for {:?}", token.content))?;
        tokens.insert(id as u32, serde_json::to_value(token)?);
    }
    Ok(tokens)
}

/// The special tokens, in the order in which new ones are assigned their ids.
struct SpecialTokens {
    named: Vec<(String, AddedToken)>,
    unnamed: Vec<AddedToken>,
}

impl SpecialTokens {
    fn read(settings: &Settings, model_specific: Settings) -> Result<Self> {
        let entry = |name: &str| Some((name.to_owned(), settings.get(name)?.clone()));
        let mut named: Settings = STANDARD_NAMES.into_iter().filter_map(entry).collect();
        let is_token = |value: &Value| value.is_string() || value["content"].is_string();
        let others = settings.iter().filter(|(name, value)| name.ends_with("_token") && is_token(value));
        named.extend(others.filter_map(|(name, _)| entry(name)).chain(model_specific));
        named.extend(settings.get(EXTRA).and_then(Value::as_object).cloned().unwrap_or_default());
        let named = named.into_iter().filter(|(_, token)| !token.is_null());
        let named = named.map(|(name, token)| Ok((name.clone(), read_token(&token, true).context(name)?)));
        let unnamed = settings.get(EXTRA).filter(|extra| !extra.is_object()).or(settings.get(ADDITIONAL));
        let unnamed = unnamed.and_then(Value::as_array).into_iter().flatten().map(|token| read_token(token, false));
        Ok(Self { named: named.collect::<Result<_>>()?, unnamed: unnamed.collect::<Result<_>>().context(EXTRA)? })
    }

    /// Appends `listed` to `tokens`, and then the special tokens that are not in it yet. If two entries have the same
    /// text, the later one counts.
    fn add_to(&self, tokens: &mut Vec<AddedTokenEntry>, listed: BTreeMap<u32, Value>, class: TokenizerClass) {
        let is_named = |text: &Value| self.named.iter().any(|(_, token)| *text == token.content);
        tokens.extend(listed.into_iter().filter_map(|(id, json)| {
            Some(AddedTokenEntry { id: Some(id.into()), token: read_token(&json, is_named(&json["content"])).ok()? })
        }));
        let mut known: HashSet<_> = tokens.iter().map(|listed| listed.token.content.clone()).collect();
        let all = || self.named.iter().map(|(_, token)| token).chain(&self.unnamed);
        let unlisted = |token| AddedTokenEntry { id: None, token };
        tokens.extend(all().filter(|token| known.insert(token.content.clone())).cloned().map(unlisted));
        // transformers' `Qwen2Tokenizer` adds all of them again, as special tokens without other flags.
        if class == TokenizerClass::Qwen2 {
            tokens.extend(all().map(|token| unlisted(AddedToken::from(&token.content, true))));
        }
    }
}

/// transformers numbers added tokens consecutively and ignores the ids in the files, which the model may not expect.
fn warn_of_renumbered_tokens(declared_tokens: &[AddedTokenEntry], tokenizer: &Tokenizer) {
    let renumbered = declared_tokens.iter().find_map(|AddedTokenEntry { id, token }| {
        let (claimed, given) = ((*id)?, tokenizer.id(&token.content)?);
        (claimed != u64::from(given)).then_some((&token.content, claimed, given))
    });
    if let Some((text, claimed, given)) = renumbered {
        tracing::warn!("the tokenizer's files give {text:?} the id {claimed}, but as in transformers it gets {given}");
    }
}

/// Template files take precedence over the templates in `tokenizer_config.json`, and those over a processor's
/// `chat_template.json`.
fn read_templates(files: &dyn Files, settings: &Settings) -> Result<Value> {
    let mut templates = Map::new();
    for (name, file) in [
        ("default", "chat_template.jinja"),
        ("default", "additional_chat_templates/default.jinja"),
        ("tool_use", "additional_chat_templates/tool_use.jinja"),
    ] {
        if let Some(path) = files.find(file)? {
            templates.insert(name.into(), read_file(&path)?.into());
        }
    }
    Ok(match settings.get("chat_template") {
        _ if !templates.is_empty() => templates.into(),
        Some(templates) if !templates.is_null() => templates.clone(),
        _ => files.find_json::<Value>("chat_template.json")?.unwrap_or_default()["chat_template"].clone(),
    })
}
