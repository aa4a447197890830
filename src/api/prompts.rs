//! The forms in which routes take raw prompts.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fields::{OneOrMany, TokenIds};

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "must be a string or a list of token ids")]
pub enum TextOrIds {
    Text(String),
    Ids(Vec<u32>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be a string, a list of strings, a list of token ids or a list of such lists")]
pub enum Prompts {
    Text(String),
    Ids(Vec<u32>),
    Texts(Vec<String>),
    IdLists(Vec<Vec<u32>>),
}

impl Prompts {
    /// Token ids are parsed apart from the other fields, which then have only a placeholder.
    pub fn or_ids(self, ids: Option<TokenIds>) -> Self {
        match ids {
            Some(OneOrMany::One(ids)) => Self::Ids(ids),
            Some(OneOrMany::Many(lists)) => Self::IdLists(lists),
            None => self,
        }
    }

    pub fn into_batch(self) -> PromptBatch {
        match self {
            Self::Text(text) => PromptBatch::Texts(vec![text]),
            Self::Texts(texts) => PromptBatch::Texts(texts),
            Self::Ids(ids) => PromptBatch::Ids(vec![ids]),
            Self::IdLists(lists) => PromptBatch::Ids(lists),
        }
    }
}

pub enum PromptBatch {
    Texts(Vec<String>),
    Ids(Vec<Vec<u32>>),
}

impl PromptBatch {
    pub fn count(&self) -> usize {
        match self {
            Self::Texts(texts) => texts.len(),
            Self::Ids(lists) => lists.len(),
        }
    }
}
