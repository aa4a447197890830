//! Reads the chunks of an OpenAI stream out of its server-sent events.

use anyhow::{Context, Result};
use serde_json::Value;

#[derive(Default)]
pub struct ChunkReader {
    /// The start of a line that is not complete yet.
    pending: Vec<u8>,
}

impl ChunkReader {
    /// Returns the chunks that these bytes complete.
    pub fn push(&mut self, bytes: &[u8]) -> Result<Vec<Value>> {
        self.pending.extend(bytes);
        let complete = self.pending.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        let lines = self.pending[..complete].split(|&byte| byte == b'\n');
        let events = lines.filter_map(|line| line.strip_prefix(b"data:")).filter(|data| data.trim_ascii() != b"[DONE]");
        let chunks = events.map(|data| serde_json::from_slice(data).context("a chunk is not JSON")).collect();
        self.pending.drain(..complete);
        chunks
    }
}
