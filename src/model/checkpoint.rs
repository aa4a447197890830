//! Everything that a model's files describe. The values of the matrices are read later, when a back end loads them.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::config::Config;
use super::pooling::{Classifier, Pooling, PoolingMode};
use super::weight_finder::LM_HEAD;
use super::weight_map::WeightMap;
use super::weights::Weights;
use crate::fields::Fields;
use crate::text::{Tokenizer, TokenizerConfig};

pub(super) const NO_POOLING: &str = "its files name no pooling; serve an embedding model, or pass --pooling";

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
    /// How the model embeds or classifies, or the reason why it does neither.
    pub pooling: Result<Pooling, String>,
}

impl Checkpoint {
    /// Applies `--pooling`, which replaces the saved pooling and all modules after it.
    pub fn set_pooling(&mut self, mode: PoolingMode) -> Result<()> {
        ensure!(self.classifier().is_none(), "this model is a classifier; leave out --pooling");
        let input = self.pooling.as_ref().map(|saved| saved.input.clone()).unwrap_or_default();
        self.pooling = Ok(Pooling::normalized(mode, input));
        Ok(())
    }

    pub fn classifier(&self) -> Option<&Classifier> {
        self.pooling.as_ref().ok()?.classifier.as_ref()
    }

    /// Whether the model has an LM head, and so can generate.
    pub fn generates(&self) -> bool {
        self.classifier().is_none() && (self.config.tie_word_embeddings || self.weights.has(LM_HEAD))
    }

    /// Finds the tensors that the decoder needs and checks their shapes. `with_mtp` includes the MTP head.
    pub fn weight_map(&self, with_mtp: bool) -> Result<WeightMap> {
        let found = WeightMap::find_pooled(&self.config, &*self.weights, self.pooling.as_ref().ok(), with_mtp);
        match &self.pooling {
            Err(reason) if !self.generates() => {
                found.with_context(|| format!("it can neither generate nor embed ({reason})"))
            }
            _ => found,
        }
    }
}
