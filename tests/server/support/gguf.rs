//! Edits the bytes of a GGUF fixture.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::fixture;

#[derive(Clone)]
pub struct Gguf(pub Vec<u8>);

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl Gguf {
    pub fn open(name: &str) -> Self {
        Self(std::fs::read(fixture(&format!("gguf/{name}.gguf"))).unwrap())
    }

    pub fn save(&self, path: impl AsRef<Path>) -> PathBuf {
        std::fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
        std::fs::write(&path, &self.0).unwrap();
        path.as_ref().into()
    }

    /// The offset just past the first GGUF string that equals `text`.
    pub fn after(&self, text: &str) -> usize {
        let stored = string(text);
        self.0.windows(stored.len()).position(|bytes| bytes == stored).expect(text) + stored.len()
    }

    pub fn overwrite(mut self, at: usize, bytes: &[u8]) -> Self {
        self.0[at..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    /// Replaces a key, a value or a tensor's name with one of the same length.
    pub fn rename(self, text: &str, new_text: &str) -> Self {
        assert_eq!(text.len(), new_text.len());
        let start = self.after(text) - text.len();
        self.overwrite(start, new_text.as_bytes())
    }

    /// Sets the value of an existing 32-bit metadata key.
    pub fn set(self, key: &str, value: u32) -> Self {
        let start = self.after(key) + 4;
        self.overwrite(start, &value.to_le_bytes())
    }

    /// Adds a metadata key, and a padding key that keeps the tensor data aligned.
    pub fn add(mut self, key: &str, value: impl Into<Value>) -> Self {
        let (value_type, bytes): (u32, _) = match value.into() {
            Value::String(text) => (8, string(&text)),
            Value::Bool(flag) => (7, vec![flag.into()]),
            number if number.is_i64() => (5, (number.as_i64().unwrap() as i32).to_le_bytes().into()),
            number => (6, (number.as_f64().unwrap() as f32).to_le_bytes().into()),
        };
        let mut added =
            [string(key), value_type.to_le_bytes().into(), bytes, string(&format!("padding.{key}"))].concat();
        added.extend(8u32.to_le_bytes());
        added.extend(string(&" ".repeat(32 - (added.len() + 8) % 32)));
        self.0.splice(24..24, added);
        self.0[16] += 2;
        self
    }
}
