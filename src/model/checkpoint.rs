//! All that a model's files say, short of the weights' values.

use std::sync::Arc;

use anyhow::Result;

use super::config::Config;
use super::location;
use super::weight_map::WeightMap;
use super::weights::Weights;
use crate::fields::Fields;
use crate::text::{Tokenizer, TokenizerConfig};

pub struct Checkpoint {
    pub config: Config,
    pub weights: Box<dyn Weights>,
    pub tokenizer: Arc<Tokenizer>,
    pub tokenizer_config: TokenizerConfig,
    /// The tokens that end an answer, from all the places that may name one.
    pub end_tokens: Vec<u32>,
    /// The settings that the model's author chose, as a request's fields.
    pub sampling_defaults: Fields,
}

impl Checkpoint {
    /// `model` is the value of `--model`.
    pub fn open(model: &str) -> Result<Self> {
        Self::open_revision(model, None)
    }

    /// `revision` is the value of `--revision`.
    pub fn open_revision(model: &str, revision: Option<&str>) -> Result<Self> {
        let mut checkpoint = location::open(model, revision)?;
        checkpoint.end_tokens.retain(|&id| (id as usize) < checkpoint.config.vocabulary);
        checkpoint.end_tokens.sort_unstable();
        checkpoint.end_tokens.dedup();
        Ok(checkpoint)
    }

    pub fn parts(&self, with_mtp: bool) -> Result<WeightMap> {
        WeightMap::find(&self.config, &*self.weights, with_mtp)
    }
}
