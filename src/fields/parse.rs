//! Reads text and JSON as people save them, and refuses what could be read in two ways.

use std::borrow::Cow;
use std::fmt;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::map::Entry;
use serde_json::{Map, Value};

use super::Limit;

/// Without its byte order mark.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!is_malformed, "it is not UTF-8");
    Ok(text)
}

/// An editor's line ends must not get into prompts.
pub fn read_text(path: &Path) -> Result<String> {
    Ok(decode(&std::fs::read(path)?)?.replace("\r\n", "\n"))
}

pub fn parse_json(text: &str, depth: Limit) -> serde_json::Result<Value> {
    let mut deserializer = serde_json::Deserializer::from_str(text);
    let value = Strict { limit: depth, depth: 0 }.deserialize(&mut deserializer)?;
    deserializer.end().map(|()| value)
}

/// Builds a [`Value`] of bounded depth, in which no key has two values.
#[derive(Clone, Copy)]
struct Strict {
    limit: Limit,
    depth: usize,
}

impl Strict {
    fn inside<E: Error>(self) -> Result<Self, E> {
        let depth = self.depth + 1;
        if depth > self.limit.most {
            Err(E::custom(format!("it goes past {}", self.limit)))
        } else {
            Ok(Self { depth, ..self })
        }
    }
}

impl<'de> DeserializeSeed<'de> for Strict {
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

impl<'de> Visitor<'de> for Strict {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("JSON")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let inside = self.inside()?;
        std::iter::from_fn(|| items.next_element_seed(inside).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let (inside, mut object) = (self.inside()?, Map::new());
        while let Some(key) = entries.next_key::<String>()? {
            match (object.entry(key), entries.next_value_seed(inside)?) {
                (Entry::Vacant(place), value) => _ = place.insert(value),
                (Entry::Occupied(first), value) if *first.get() == value => {}
                (Entry::Occupied(first), _) => {
                    return Err(Error::custom(format!("the key {:?} has two different values", first.key())));
                }
            }
        }
        Ok(object.into())
    }
}
