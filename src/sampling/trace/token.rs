//! A token in a trace. Its text is looked up when the trace is written, so a trace in memory holds no copy of it.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Serialize, Serializer};

use crate::text::Tokenizer;

#[derive(Clone)]
pub struct TraceToken {
    pub id: u32,
    pub tokenizer: Arc<Tokenizer>,
}

#[derive(Serialize, JsonSchema)]
struct TokenFields<'a> {
    id: u32,
    /// A part of a character is written as U+FFFD.
    text: Cow<'a, str>,
    /// Present if the token has a part of a character.
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<&'a [u8]>,
    /// Present for a special token, which answers leave out by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    special: Option<bool>,
}

impl Serialize for TraceToken {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (id, bytes) = (self.id, self.tokenizer.bytes(self.id));
        let text = String::from_utf8_lossy(bytes);
        let bytes = (text.as_bytes() != bytes).then_some(bytes);
        TokenFields { id, text, bytes, special: self.tokenizer.is_special(id).then_some(true) }.serialize(serializer)
    }
}

impl JsonSchema for TraceToken {
    fn schema_name() -> Cow<'static, str> {
        "TraceToken".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        TokenFields::json_schema(generator)
    }
}

impl fmt::Debug for TraceToken {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.id.fmt(out)
    }
}
