//! Builds a reranker's prompts. The operator's prompt template, called the frame, surrounds a client's query and
//! document. Special tokens in the client's text are encoded as plain text.

use std::sync::Arc;

use anyhow::Result;

use super::pooling_input::TextEncoder;
use super::special_tokens::{MARKING_MEMORY_FACTOR, SpecialTokenGuard};
use crate::budget::reserve_ahead;
use crate::fields::{FieldError, Fields};
use crate::text::Tokenizer;

const DOCUMENT: &str = "{document}";
const QUERY: &str = "{query}";
const INSTRUCTION: &str = "{instruction}";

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

/// Builds the prompt for each document of one query.
pub struct Frame<'a> {
    /// The length of a prompt without its document, and that of the part before the document.
    pub num_tokens: usize,
    pub shared_tokens: usize,
    around: Around<'a>,
}

type Around<'a> = Box<dyn Fn(&str, usize) -> Result<Vec<u32>> + 'a>;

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
        let (start, ending) = (encode(start)?, encode(&self.frame[1])?);
        let (num_tokens, shared_tokens) = (start.len() + ending.len(), start.len());
        let around = move |document: &str, max_tokens| {
            reserve_ahead(MARKING_MEMORY_FACTOR * document.len())?;
            // The frame's spaces just before the document are encoded with it, as part of its first token.
            let mut tokens = self.guard.encode(&format!("{spaces}{}", self.guard.mark_plain(document)), false)?;
            tokens.truncate(max_tokens);
            Ok([&start[..], &tokens, &ending].concat())
        };
        Ok(Frame { num_tokens, shared_tokens, around: Box::new(around) })
    }
}

impl<'a> Frame<'a> {
    /// The frame of a cross-encoder that has none in the config file.
    pub fn of_pairs(pairs: TextEncoder<'a>) -> Result<Self> {
        let num_tokens = pairs.encode("", usize::MAX)?.len();
        let shared_tokens = num_tokens.saturating_sub(pairs.ending);
        let around = move |document: &str, max_tokens| pairs.encode(document, num_tokens + max_tokens);
        Ok(Self { num_tokens, shared_tokens, around: Box::new(around) })
    }

    /// Returns the prompt for a document, which is truncated to `max_tokens` tokens.
    pub fn around(&self, document: &str, max_tokens: usize) -> Result<Vec<u32>> {
        (self.around)(document, max_tokens)
    }
}
