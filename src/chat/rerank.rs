//! Builds a reranker's prompts. The operator's prompt template, called the frame, surrounds a client's query and
//! document. Special tokens in the client's text are encoded as plain text.

use std::sync::Arc;

use anyhow::Result;

use super::special_tokens::SpecialTokenGuard;
use crate::budget::reserve_ahead;
use crate::fields::{FieldError, Fields};
use crate::text::Tokenizer;

const DOCUMENT: &str = "{document}";
const QUERY: &str = "{query}";
const INSTRUCTION: &str = "{instruction}";
/// Marking the special tokens in a text and inserting it into the frame takes up to this many times the text's size.
const MARKING_MEMORY_FACTOR: usize = 8;

/// The config file's `[rerank]`.
pub struct Reranker {
    /// The parts of the frame before and after `{document}`.
    frame: [String; 2],
    instruction: String,
    /// The ids of the two answer tokens, whose logits give the relevance score.
    pub yes: u32,
    pub no: u32,
    guard: SpecialTokenGuard,
}

/// The tokens before and after the document, with the query and the instruction filled in.
pub struct Frame<'a> {
    pub start: Vec<u32>,
    pub ending: Vec<u32>,
    /// The frame's spaces just before the document. They are encoded with the document, as part of its first token.
    spaces: &'a str,
    guard: &'a SpecialTokenGuard,
}

impl Reranker {
    pub fn read(mut fields: Fields, tokenizer: &Arc<Tokenizer>, vocab_size: usize) -> Result<Self, FieldError> {
        let frame: String = fields.require("frame")?;
        let (start, ending) = (frame.split_once(DOCUMENT))
            .filter(|(_, ending)| frame.contains(QUERY) && !ending.contains(DOCUMENT))
            .ok_or_else(|| FieldError::new("frame", format!("must have {QUERY}, and {DOCUMENT} once")))?;
        let instruction = match frame.contains(INSTRUCTION) {
            true => fields.require("instruction")?,
            false => fields.refuse("instruction", &[]).map(|()| String::new())?,
        };
        let mut take_token_id = |name, default: &str| {
            let text = fields.take_or(name, default.to_owned())?;
            match tokenizer.encode(&text, false).map_err(|error| FieldError::new(name, error))?[..] {
                [id] if (id as usize) < vocab_size => Ok(id),
                _ => Err(FieldError::new(name, format!("must be one token of this model, and {text:?} is not"))),
            }
        };
        let (yes, no) = (take_token_id("yes_token", "yes")?, take_token_id("no_token", "no")?);
        if yes == no {
            return Err(FieldError::new("no_token", "must differ from yes_token"));
        }
        let guard = SpecialTokenGuard::new(Arc::clone(tokenizer), &[], false);
        fields.finish().map(|()| Self { frame: [start.into(), ending.into()], instruction, yes, no, guard })
    }

    pub fn takes_instruction(&self) -> bool {
        self.frame.iter().any(|part| part.contains(INSTRUCTION))
    }

    pub fn frame(&self, query: &str, instruction: Option<&str>) -> Result<Frame<'_>> {
        reserve_ahead(MARKING_MEMORY_FACTOR * (query.len() + instruction.map_or(0, str::len)))?;
        let query = self.guard.mark_plain(query);
        let instruction = instruction.map_or(self.instruction.clone(), |text| self.guard.mark_plain(text));
        // Both placeholders are replaced in one pass, so that a placeholder inside a client's text is left alone.
        let encode = |part: &str| {
            let pieces: Vec<_> = part.split(QUERY).map(|piece| piece.replace(INSTRUCTION, &instruction)).collect();
            self.guard.encode(&pieces.join(&query), false)
        };
        let (start, spaces) = self.frame[0].split_at(self.frame[0].trim_end_matches(' ').len());
        Ok(Frame { start: encode(start)?, ending: encode(&self.frame[1])?, spaces, guard: &self.guard })
    }
}

impl Frame<'_> {
    /// Returns the prompt for a document, which is truncated to `max_tokens` tokens.
    pub fn around(&self, document: &str, max_tokens: usize) -> Result<Vec<u32>> {
        reserve_ahead(MARKING_MEMORY_FACTOR * document.len())?;
        let marked = format!("{}{}", self.spaces, self.guard.mark_plain(document));
        let mut tokens = self.guard.encode(&marked, false)?;
        tokens.truncate(max_tokens);
        Ok([&self.start[..], &tokens, &self.ending].concat())
    }
}
