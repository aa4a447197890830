//! All that a model's files say, short of the weights' values.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::config::Config;
use super::files::{Files, read_json};
use super::parts::Parts;
use super::weights::Weights;
use crate::fields::{Fields, Invalid, OneOrMany};
use crate::text::{Tokenizer, TokenizerConfig};

pub struct Checkpoint {
    pub config: Config,
    pub weights: Weights,
    pub tokenizer: Arc<Tokenizer>,
    pub tokenizer_config: TokenizerConfig,
    /// The tokens that end an answer, from all the places that may name one.
    pub end_tokens: Vec<u32>,
    /// What is left of `generation_config.json`.
    pub generation_config: Fields,
}

impl Checkpoint {
    /// `model` is a folder or a Hub id.
    pub fn open(model: &str) -> Result<Self> {
        let files = Files::locate(model)?;
        let config_path = files.require("config.json")?;
        let mut config_fields: Fields = read_json(&config_path)?;
        let refusal = || format!("cannot run the model of {}", config_path.display());
        let config = Config::read(&mut config_fields).with_context(refusal)?;
        let mut end_tokens = take_end_tokens(&mut config_fields).with_context(refusal)?;

        let mut generation_config: Fields = files.find_json("generation_config.json")?.unwrap_or_default();
        end_tokens.extend(take_end_tokens(&mut generation_config).context("generation_config.json must be mended")?);

        let mut tokenizer_config: TokenizerConfig = files.find_json("tokenizer_config.json")?.unwrap_or_default();
        if let Some(path) = files.find("chat_template.jinja")? {
            let template =
                crate::fields::read_text(&path).with_context(|| format!("cannot read {}", path.display()))?;
            tokenizer_config.set_chat_template(template);
        }
        let tokenizer_path = files.require("tokenizer.json")?;
        let tokenizer = Tokenizer::open(&tokenizer_path)
            .with_context(|| format!("{} is damaged or of a kind that is not supported", tokenizer_path.display()))?;
        end_tokens.extend(tokenizer_config.special_token("eos_token").and_then(|token| tokenizer.id(token)));
        end_tokens.retain(|&id| (id as usize) < config.vocabulary);
        end_tokens.sort_unstable();
        end_tokens.dedup();

        let weights = Weights::open(&files)?;
        Ok(Self { config, weights, tokenizer: Arc::new(tokenizer), tokenizer_config, end_tokens, generation_config })
    }

    pub fn parts(&self, with_mtp: bool) -> Result<Parts> {
        Parts::find(&self.config, &self.weights, with_mtp)
    }
}

fn take_end_tokens(fields: &mut Fields) -> Result<Vec<u32>, Invalid> {
    Ok(fields.take::<OneOrMany<u32>>("eos_token_id")?.map(OneOrMany::into_vec).unwrap_or_default())
}
