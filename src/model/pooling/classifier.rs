//! What `config.json` says about a `*ForSequenceClassification` checkpoint.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use crate::fields::{FieldError, Fields};
use crate::model::config_json::{CLASSIFIER_SUFFIX, flatten};
use crate::model::files::{Files, read_json};

/// The matrix that gives a logit for each label.
pub const SCORE: &str = "score.weight";

/// What turns the logits into the scores of the labels, as in transformers' pipeline.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClassActivation {
    None,
    Sigmoid,
    Softmax,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Classifier {
    pub labels: Arc<[String]>,
    /// The logits are those of the last token that is not this one.
    pub pad_token_id: Option<u32>,
    pub activation: ClassActivation,
}

impl Classifier {
    /// Returns `None` for a checkpoint of another kind.
    pub(in crate::model) fn read(files: &dyn Files) -> Result<Option<Self>> {
        let path = files.require("config.json")?;
        Self::from_config(read_json(&path)?).with_context(|| format!("cannot run the classifier of {}", path.display()))
    }

    fn from_config(json: Map<String, Value>) -> Result<Option<Self>, FieldError> {
        // The labels of a multimodal checkpoint are at the top level, and its text model has placeholders.
        let mut outer = Fields::from(json.clone());
        if !outer.take_or("architectures", Vec::<String>::new())?.iter().any(|name| name.ends_with(CLASSIFIER_SUFFIX)) {
            return Ok(None);
        }
        let named: BTreeMap<String, String> = outer.take_or("id2label", BTreeMap::new())?;
        let count = if named.is_empty() { outer.take_in("num_labels", 1..=1 << 16)?.unwrap_or(2) } else { named.len() };
        let label = |id: usize| named.get(&id.to_string()).cloned().unwrap_or_else(|| format!("LABEL_{id}"));
        let activation = match outer.take::<String>("problem_type")?.as_deref() {
            Some("regression") => ClassActivation::None,
            Some("multi_label_classification") => ClassActivation::Sigmoid,
            _ if count == 1 => ClassActivation::Sigmoid,
            _ => ClassActivation::Softmax,
        };
        let pad_token_id = flatten(json)?.1.take::<i64>("pad_token_id")?.and_then(|id| id.try_into().ok());
        Ok(Some(Self { labels: (0..count).map(label).collect(), pad_token_id, activation }))
    }
}
