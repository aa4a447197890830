//! Reads a batch's requests, one line at a time.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::result_id::digest;
use crate::api::LocalRequest;
use crate::fields::{Limit, in_plain_words};

/// The room in a line for what surrounds its body.
const ENVELOPE_BYTES: usize = 64 << 10;
pub const BOM: &[u8] = "\u{feff}".as_bytes();

pub struct Input {
    pub path: PathBuf,
    pub file: File,
    body_limit: Limit,
}

pub struct Line {
    /// Its place among the lines that are not blank, from 1.
    pub index: usize,
    /// Its place in the file, from 1.
    pub number: usize,
    pub digest: u64,
    /// Its bytes without the space around them, or the limit that it is past.
    text: Result<Vec<u8>, Limit>,
}

impl Input {
    /// The input is read twice, so a pipe is first copied to a temporary file.
    pub fn open(path: &Path, body_limit: Limit) -> Result<Self> {
        let copy = |mut pipe: Box<dyn Read>| {
            let mut file = tempfile::tempfile()?;
            io::copy(&mut pipe, &mut file).map(|_| file)
        };
        let file = match path.to_str() {
            Some("-") => copy(Box::new(io::stdin())),
            _ => File::open(path)
                .and_then(|file| if file.metadata()?.is_file() { Ok(file) } else { copy(Box::new(file)) }),
        };
        Ok(Self {
            file: file.with_context(|| format!("cannot read {}", path.display()))?,
            path: path.into(),
            body_limit,
        })
    }

    /// The lines that are not blank, from the start of the file.
    pub fn lines(&self) -> Result<impl Iterator<Item = Result<Line>>> {
        (&self.file).rewind()?;
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(&self.file);
        let (mut reader, max_bytes) = (BufReader::new(decoded), self.body_limit.max + ENVELOPE_BYTES);
        let (mut index, mut number) = (0, 0);
        let mut next = move || -> io::Result<Option<Line>> {
            loop {
                let mut bytes = Vec::new();
                if reader.by_ref().take(max_bytes as u64).read_until(b'\n', &mut bytes)? == 0 {
                    return Ok(None);
                }
                let is_cut = bytes.len() == max_bytes && !bytes.ends_with(b"\n") && reader.skip_until(b'\n')? > 0;
                // Files that were joined have a BOM at the start of each.
                let text = bytes.strip_prefix(BOM).unwrap_or(&bytes).trim_ascii();
                number += 1;
                if is_cut || !text.is_empty() {
                    index += 1;
                    let (digest, text) = (digest(text), if is_cut { Err(self.body_limit) } else { Ok(text.into()) });
                    return Ok(Some(Line { index, number, digest, text }));
                }
            }
        };
        Ok(std::iter::from_fn(move || {
            next().with_context(|| format!("cannot read {}", self.path.display())).transpose()
        }))
    }
}

/// The keys are checked afterwards, so that an error can still name the `custom_id`.
#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(default)]
    custom_id: Value,
    #[serde(default)]
    method: Value,
    #[serde(default)]
    url: Value,
    #[serde(borrow)]
    body: Option<&'a RawValue>,
}

impl Line {
    pub fn bytes(&self) -> usize {
        self.text.as_ref().map_or(0, Vec::len)
    }

    /// Returns the line's `custom_id`, which is null if it has none, and its request.
    pub fn parse(&self) -> (Value, Result<LocalRequest>) {
        let envelope = self.text.as_ref().map_err(|limit| anyhow!("the line is past {limit}")).and_then(|text| {
            ensure!(text.starts_with(b"{"), "the line must be a JSON object");
            serde_json::from_slice::<Envelope>(text).map_err(|error| {
                anyhow!(
                    "the line must be a JSON object: {}",
                    in_plain_words(error).replace(" at line 1 column", " at column")
                )
            })
        });
        match envelope {
            Ok(envelope) => (envelope.custom_id.clone(), envelope.request()),
            Err(error) => (Value::Null, Err(error)),
        }
    }
}

impl Envelope<'_> {
    fn request(&self) -> Result<LocalRequest> {
        ensure!(
            self.custom_id.is_string() || self.custom_id.is_number(),
            "the line needs a `custom_id`, which is a string"
        );
        let url =
            self.url.as_str().filter(|url| url.starts_with('/') && url.bytes().all(|byte| byte.is_ascii_graphic()));
        let url = url.context("the line needs a `url`, which is a path like /v1/chat/completions")?;
        let method = if self.method.is_null() { Some("POST") } else { self.method.as_str() };
        let request = LocalRequest::post(url, self.body.map_or("", RawValue::get).into());
        method.and_then(|method| request.with_method(method).ok()).context("`method` must be one of HTTP's, like POST")
    }
}
