//! Reads text files and parses JSON. Byte order marks and CRLF are accepted, and conflicting duplicate keys are not.
//! An escape for half of a surrogate pair is read as U+FFFD.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::map::Entry;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::{Fields, Limit, OneOrMany};
use crate::budget::reserve_ahead;

/// The overhead of one entry in a JSON object, in addition to its value and the bytes of its key.
const ENTRY_BYTES: usize = 72;

/// One list of token ids, or several.
pub type TokenIds = OneOrMany<Vec<u32>>;

/// Decodes text and strips its byte order mark. The text must be UTF-8, unless that mark says UTF-16.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!is_malformed, "it is not UTF-8");
    Ok(text)
}

/// Reads a text file with [`decode`], and turns CRLF into LF so that an editor's line endings never reach a prompt.
pub fn read_text(path: &Path) -> Result<String> {
    Ok(decode(&std::fs::read(path)?)?.replace("\r\n", "\n"))
}

/// Estimates the bytes that a copy of `value` takes.
pub fn value_bytes(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(value_bytes).sum(),
            Value::Object(entries) => {
                entries.iter().map(|(key, item)| ENTRY_BYTES + key.len() + value_bytes(item)).sum()
            }
            _ => 0,
        }
}

pub fn parse_json(text: &str, depth: Limit) -> serde_json::Result<Value> {
    StrictParser { limit: depth, depth: 0, ids: None }.parse(text)
}

/// Parses a request body. If the field `ids_field` holds token ids, they are returned separately and an empty list
/// takes their place among the fields, because as a [`Value`] they would take 18 times the memory.
pub fn parse_body(text: &str, depth: Limit, ids_field: Option<&str>) -> Result<(Fields, Option<TokenIds>)> {
    let token_ids = RefCell::new(None);
    match (StrictParser { limit: depth, depth: 0, ids: ids_field.map(|name| (name, &token_ids)) }).parse(text)? {
        Value::Object(object) => Ok((object.into(), token_ids.into_inner())),
        _ => bail!("it is another kind of value"),
    }
}

/// Builds a [`Value`] within the depth limit and the request's memory budget. It refuses a key that appears twice with
/// different values.
#[derive(Clone, Copy)]
struct StrictParser<'a> {
    limit: Limit,
    depth: usize,
    /// The top-level key that may hold token ids, and the cell that receives them.
    ids: Option<(&'a str, &'a RefCell<Option<TokenIds>>)>,
}

fn reserve<E: Error>(bytes: usize) -> Result<(), E> {
    reserve_ahead(bytes).map_err(E::custom)
}

/// JavaScript writes a lone surrogate when it cuts a string inside an emoji, and serde_json refuses those. Their
/// replacement is as long as they are, so the positions in later errors stay right.
fn replace_lone_surrogates(text: &str) -> serde_json::Result<Cow<'_, str>> {
    const ESCAPE_BYTES: usize = r"\ud800".len();
    let code_unit = |at: usize| u16::from_str_radix(text.get(at..at + ESCAPE_BYTES)?.strip_prefix(r"\u")?, 16).ok();
    let (mut replaced, mut copied, mut next_escape) = (String::new(), 0, 0);
    for (at, _) in text.match_indices('\\') {
        if at < next_escape {
            continue;
        }
        next_escape = match code_unit(at) {
            Some(0xd800..=0xdbff) if matches!(code_unit(at + ESCAPE_BYTES), Some(0xdc00..=0xdfff)) => {
                at + 2 * ESCAPE_BYTES
            }
            Some(0xd800..=0xdfff) => {
                if copied == 0 {
                    reserve::<serde_json::Error>(text.len())?;
                    replaced.reserve_exact(text.len());
                }
                replaced.extend([&text[copied..at], r"\ufffd"]);
                copied = at + ESCAPE_BYTES;
                copied
            }
            _ => at + 2,
        };
    }
    Ok(if copied == 0 { text.into() } else { (replaced + &text[copied..]).into() })
}

impl StrictParser<'_> {
    fn parse(self, text: &str) -> serde_json::Result<Value> {
        let text = replace_lone_surrogates(text)?;
        // serde_json unescapes strings in a scratch buffer, which must be reserved too.
        reserve(if text.contains('\\') { 2 * text.len() } else { 0 })?;
        let mut deserializer = serde_json::Deserializer::from_str(&text);
        let value = self.deserialize(&mut deserializer)?;
        deserializer.end().map(|()| value)
    }

    /// Returns the parser for the items of a list or an object, or an error if they would be nested too deeply.
    fn nested<E: Error>(self) -> Result<Self, E> {
        let depth = self.depth + 1;
        if depth > self.limit.max {
            Err(E::custom(format!("it goes past {}", self.limit)))
        } else {
            Ok(Self { depth, ids: None, ..self })
        }
    }

    /// Stores a list of token ids in `token_ids` and returns its placeholder. Any other JSON is parsed as usual.
    fn parse_ids(self, text: &str, token_ids: &RefCell<Option<TokenIds>>) -> serde_json::Result<Value> {
        if text.starts_with('[') && !text.contains('"') {
            let count = |wanted: u8| text.bytes().filter(|&byte| byte == wanted).count();
            reserve(2 * size_of::<u32>() * count(b',') + 4 * size_of::<Vec<u32>>() * count(b'['))?;
            let ids = serde_json::from_str(text).map(OneOrMany::One);
            if let Ok(ids) = ids.or_else(|_| serde_json::from_str(text).map(OneOrMany::Many)) {
                // A different placeholder makes `visit_map` refuse a repeated key with different ids.
                let is_contradicted = token_ids.borrow().as_ref().is_some_and(|previous| *previous != ids);
                token_ids.replace(Some(ids));
                return Ok(if is_contradicted { Value::Null } else { Value::Array(Vec::new()) });
            }
        }
        self.parse(text)
    }
}

impl<'de> DeserializeSeed<'de> for StrictParser<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($visit:ident: $type:ty),*) => {$(
        fn $visit<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for StrictParser<'_> {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("JSON")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64);

    fn visit_str<E: Error>(self, text: &str) -> Result<Value, E> {
        reserve(text.len()).map(|()| text.into())
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let (nested, mut array) = (self.nested()?, Vec::new());
        while let Some(item) = items.next_element_seed(nested)? {
            if array.len() == array.capacity() {
                reserve(array.len() * size_of::<Value>())?;
            }
            array.push(item);
        }
        Ok(Value::Array(array))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let (nested, mut object) = (self.nested()?, Map::new());
        while let Some(key) = entries.next_key::<String>()? {
            let value = match self.ids.filter(|(name, _)| *name == key) {
                Some((_, token_ids)) => {
                    nested.parse_ids(entries.next_value::<&RawValue>()?.get(), token_ids).map_err(Error::custom)?
                }
                None => entries.next_value_seed(nested)?,
            };
            // Inserting may double the map's capacity.
            reserve(object.len() * (ENTRY_BYTES + size_of::<Value>()))?;
            match (object.entry(key), value) {
                (Entry::Vacant(entry), value) => _ = entry.insert(value),
                (Entry::Occupied(first), value) if *first.get() == value => {}
                (Entry::Occupied(first), _) => {
                    return Err(Error::custom(format!("the key {:?} has two different values", first.key())));
                }
            }
        }
        Ok(object.into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::fields::Limits;

    proptest! {
        #![proptest_config(crate::testing::cases(256))]

        /// The standard library's lossy decoding of UTF-16 is the reference.
        #[test]
        fn escapes_decode_as_lossy_utf16(pieces in prop::collection::vec(0..10usize, 0..12)) {
            const PIECES: [(&str, &[u16]); 10] = [
                (r"\ud83e", &[0xd83e]), (r"\uDBFF", &[0xdbff]), (r"\udd8a", &[0xdd8a]), (r"\uDC00", &[0xdc00]),
                (r"\ud7ff", &[0xd7ff]), (r"\ue000", &[0xe000]), (r"\\", &[0x5c]), (r#"\""#, &[0x22]), ("é", &[0xe9]),
                ("ud83e", &[0x75, 0x64, 0x38, 0x33, 0x65]),
            ];
            let written = String::from_iter(pieces.iter().map(|&piece| PIECES[piece].0));
            let units = Vec::from_iter(pieces.iter().flat_map(|&piece| PIECES[piece].1).copied());
            let expected = String::from_utf16_lossy(&units);
            let parsed = parse_json(&format!(r#"{{"{written}": ["{written}"]}}"#), Limits::default().json_depth);
            prop_assert_eq!(parsed.unwrap(), json!({ &expected: [&expected] }));
        }
    }
}
