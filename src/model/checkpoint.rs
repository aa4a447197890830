//! Everything that a model's files describe. The values of the matrices are read later, when a back end loads them.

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
    /// The ids of the EOS tokens, collected from every file that may name one.
    pub eos_token_ids: Vec<u32>,
    /// The sampling settings that the model's author chose, under the names of a request's fields. Keys that are
    /// not sampling settings may be among them.
    pub sampling_defaults: Fields,
}

impl Checkpoint {
    /// Finds the tensors that the decoder needs and checks their shapes. `with_mtp` includes the MTP head.
    pub fn weight_map(&self, with_mtp: bool) -> Result<WeightMap> {
        WeightMap::find(&self.config, &*self.weights, with_mtp)
    }
}
