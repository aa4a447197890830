//! What can be done with a peer's flag, and the arguments of ours that result.

use std::collections::BTreeMap;
use std::ffi::OsString;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use crate::cli::options::{JsonObject, number_or_text, parse_object};

/// What happens to a peer's flag.
#[derive(Clone, Copy)]
pub enum Action {
    /// Its value goes to our flag of this name.
    Rename(&'static str),
    /// Its value goes to `--override-generation-config`, under this name of a request's field.
    Default(&'static str),
    /// Its JSON is merged into that of our flag of this name.
    Merge(&'static str),
    Convert(fn(&mut Translation, &str) -> Result<()>),
    /// It is a switch that stands for this argument of ours.
    Switch(&'static str),
    /// It changes no answer here, for this reason.
    Ignore(Arity, &'static str),
    /// It is ignored with one of these values, which ask for what happens anyway. Others are refused with the remedy.
    Only(&'static [&'static str], &'static str),
    /// It is refused with this remedy.
    Refuse(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Arity {
    NoValue,
    OneValue,
    Values,
    /// `on`, `off` or `auto` may follow.
    OnOff,
}

/// Spellings between spaces, and what happens to them.
pub type Table = &'static [(&'static str, Action)];

pub const AUTOMATIC: &str = "sconce tunes this by itself";
pub const LOG: &str = "RUST_LOG sets what is logged";
pub const ONE_DEVICE: &str =
    "sconce runs on one device; start a server for each GPU with --device cuda:N, behind a gateway";
pub const NO_OFFLOAD: &str = "sconce keeps the whole model on one device; leave it out, or use --device cpu";
pub const NO_TLS: &str = "sconce speaks plain HTTP; put a proxy in front of it for TLS";
pub const TEXT_ONLY: &str = "sconce takes only text";
pub const PREFIX_CACHE: &str = "the prefix cache is always on, and changes no answer";
pub const ROUTES_BY_MODEL: &str = "the model's files decide which routes work; see --pooling";
pub const CACHE_TYPE: &str = "the cache has 16 bits, and is not quantised; leave it out";
pub const EDIT_CONFIG: &str = "sconce reads these settings from the model's files; change them in a copy of those";

pub const OVERRIDES: &str = "override-generation-config";
pub const SPECULATION: &str = "speculative-config";
/// A key of [`SPECULATION`].
pub const DRAFT_LENGTH: &str = "num_speculative_tokens";
pub const TEMPLATE_VARIABLES: &str = "default-chat-template-kwargs";

/// What the peers' flags have been translated to.
#[derive(Default)]
pub struct Translation {
    args: Vec<String>,
    /// The values of our flags that take a JSON object. Several flags of a peer can add to one.
    objects: BTreeMap<&'static str, JsonObject>,
    /// Why the latest flag has no effect, if it has none.
    pub reason: Option<&'static str>,
    pub hf_file: Option<String>,
    pub seed: Option<String>,
    /// Whether the model is named as only llama-server names it.
    pub is_llama: bool,
}

impl Translation {
    pub fn set(&mut self, flag: &str, value: &str) -> Result<()> {
        self.args.push(format!("--{flag}={value}"));
        Ok(())
    }

    pub fn set_key(&mut self, flag: &'static str, key: &str, value: impl Into<Value>) -> Result<()> {
        self.objects.entry(flag).or_default().insert(key.into(), value.into());
        Ok(())
    }

    pub fn ignore(&mut self, reason: &'static str) -> Result<()> {
        self.reason = Some(reason);
        Ok(())
    }

    /// `key` is the part after the dot in vLLM's `--flag.key value`.
    pub fn apply(&mut self, action: Action, key: Option<&str>, value: &str) -> Result<()> {
        match (action, key) {
            (Action::Ignore(_, reason), _) => self.ignore(reason),
            (Action::Refuse(remedy), _) | (Action::Only(_, remedy), Some(_)) => bail!(remedy),
            (Action::Merge(flag), Some(key)) => {
                self.set_key(flag, key, serde_json::from_str(value).unwrap_or_else(|_| number_or_text(value)))
            }
            (_, Some(_)) => bail!("it has no keys"),
            (Action::Merge(flag), None) => {
                self.objects.entry(flag).or_default().extend(parse_object(value)?);
                Ok(())
            }
            (Action::Rename(flag), None) => self.set(flag, value),
            (Action::Default(field), None) => self.set_key(OVERRIDES, field, number_or_text(value)),
            (Action::Convert(convert), None) => convert(self, value),
            (Action::Switch(ours), None) => {
                self.args.push(ours.into());
                Ok(())
            }
            (Action::Only(neutral, _), None) if neutral.iter().any(|known| known.eq_ignore_ascii_case(value)) => {
                self.ignore("that is what sconce does anyway")
            }
            (Action::Only(_, remedy), None) => bail!(remedy),
        }
    }

    pub fn finish(mut self) -> Result<impl Iterator<Item = OsString>> {
        if let Some(file) = self.hf_file.take() {
            let model =
                self.args.iter_mut().rfind(|arg| arg.starts_with("--model=")).context("--hf-file needs --hf-repo")?;
            *model = format!("{}:{}", model.split(':').next().unwrap_or_default(), file.trim_end_matches(".gguf"));
        }
        match self.seed.take() {
            // llama-server gives this one seed to every request. vLLM's flag, like ours, gives each another.
            Some(seed) if self.is_llama || seed == "-1" => self.set_key(OVERRIDES, "seed", number_or_text(&seed))?,
            Some(seed) => self.set("seed", &seed)?,
            None => {}
        }
        // llama-server's draft length has no effect without a draft model.
        let is_needed = |(flag, object): &(&str, JsonObject)| *flag != SPECULATION || !object.keys().eq([DRAFT_LENGTH]);
        let objects =
            self.objects.into_iter().filter(is_needed).map(|(flag, object)| format!("--{flag}={}", json!(object)));
        Ok(self.args.into_iter().chain(objects).map(OsString::from))
    }
}
