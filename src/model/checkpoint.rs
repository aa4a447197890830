//! All that a model's files say, short of the weights' values.

use std::sync::Arc;

use anyhow::Result;

use super::config::Config;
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
    pub fn parts(&self, with_mtp: bool) -> Result<WeightMap> {
        WeightMap::find(&self.config, &*self.weights, with_mtp)
    }
}
