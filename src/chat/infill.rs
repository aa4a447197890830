//! Builds prompts for fill-in-the-middle (FIM). Special tokens in the client's code are encoded as plain text.

use std::sync::Arc;

use anyhow::Result;

use super::special_tokens::SpecialTokenGuard;
use crate::text::Tokenizer;

/// The tokens that open the prefix, the suffix and the middle, in each family that has the three.
const FRAMES: [[&str; 3]; 4] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
];
/// Mistral writes the suffix first, and the middle just continues the prefix.
const SUFFIX_FIRST_FRAME: [&str; 2] = ["[PREFIX]", "[SUFFIX]"];
/// The tokens that open a repository's name and each of its files.
const REPOSITORY_TOKENS: [[&str; 2]; 2] = [["<|repo_name|>", "<|file_sep|>"], ["<repo_name>", "<file_sep>"]];
/// Beside all of those, these tokens end the middle.
const END_TOKENS: [&str; 5] = ["<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_separator|>", "▁<EOT>"];
/// llama.cpp's texts for the repository's name, for that of the edited file, and before a file if it has no such token.
const REPOSITORY_NAME: &str = "myproject\n";
const FILE_NAME: &str = "filename\n";
const FILE_SEPARATOR: &str = "\n\n--- snippet ---\n\n";

pub struct Infill {
    prefix: u32,
    suffix: u32,
    /// `None` if the suffix comes first.
    middle: Option<u32>,
    repository: Option<[u32; 2]>,
    pub stop_token_ids: Vec<u32>,
    tokenizer: Arc<Tokenizer>,
    guard: SpecialTokenGuard,
}

impl Infill {
    /// Returns `None` if the model has no FIM tokens.
    pub fn new(tokenizer: &Arc<Tokenizer>, vocab_size: usize) -> Option<Self> {
        let id = |name: &str| tokenizer.id(name).filter(|&id| (id as usize) < vocab_size);
        let in_order =
            FRAMES.iter().find_map(|&[prefix, suffix, middle]| Some((id(prefix)?, id(suffix)?, Some(id(middle)?))));
        let (prefix, suffix, middle) =
            in_order.or_else(|| Some((id(SUFFIX_FIRST_FRAME[0])?, id(SUFFIX_FIRST_FRAME[1])?, None)))?;
        let repository = REPOSITORY_TOKENS.iter().find_map(|&[name, file]| Some([id(name)?, id(file)?]));
        let markers = [prefix, suffix].into_iter().chain(middle).chain(repository.into_iter().flatten());
        let stop_token_ids = markers.chain(END_TOKENS.into_iter().filter_map(id)).collect();
        let guard = SpecialTokenGuard::new(Arc::clone(tokenizer), &[], false);
        Some(Self { prefix, suffix, middle, repository, stop_token_ids, tokenizer: Arc::clone(tokenizer), guard })
    }

    pub fn encode_prefix(&self, text: &str) -> Result<Vec<u32>> {
        self.guard.encode_plain(text)
    }

    pub fn encode_suffix(&self, text: &str) -> Result<Vec<u32>> {
        self.tokenizer.encode_continuation(text, |text| self.guard.encode_plain(text))
    }

    /// The prompt after which the model writes the middle.
    pub fn frame(&self, prefix: &[u32], suffix: &[u32]) -> Vec<u32> {
        match self.middle {
            Some(middle) => [&[self.prefix], prefix, &[self.suffix], suffix, &[middle]].concat(),
            None => [&[self.suffix], suffix, &[self.prefix], prefix].concat(),
        }
    }

    /// The tokens of another file of the repository, which go before the frame.
    pub fn encode_file(&self, name: &str, text: &str) -> Result<Vec<u32>> {
        let header = match self.repository {
            Some([_, file]) => [vec![file], self.encode_suffix(&format!("{name}\n"))?].concat(),
            None => self.encode_suffix(FILE_SEPARATOR)?,
        };
        Ok([header, self.encode_suffix(text)?].concat())
    }

    /// The tokens before those files, and the tokens between them and the frame.
    pub fn repository_frame(&self) -> Result<[Vec<u32>; 2]> {
        let Some([repository, file]) = self.repository else { return Ok(Default::default()) };
        let line = |marker, text| anyhow::Ok([vec![marker], self.encode_suffix(text)?].concat());
        Ok([line(repository, REPOSITORY_NAME)?, line(file, FILE_NAME)?])
    }
}
