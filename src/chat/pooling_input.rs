//! Builds the prompts of embedding models and classifiers, as sentence-transformers does.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::renderer::Chat;
use super::special_tokens::{MARKING_MEMORY_FACTOR, SpecialTokenGuard};
use crate::budget::reserve_ahead;
use crate::fields::FieldError;
use crate::model::pooling::InputFormat;
use crate::text::Tokenizer;

pub struct PoolingInput {
    pub format: InputFormat,
    tokenizer: Arc<Tokenizer>,
    guard: SpecialTokenGuard,
}

type Encode<'a> = Box<dyn Fn(&str) -> Result<Vec<u32>> + 'a>;

/// Encodes one request's texts, and cuts those that are too long.
pub struct TextEncoder<'a> {
    encode: Encode<'a>,
    /// The number of tokens that precede any text, such as those of a prompt.
    opening: usize,
    /// The number of tokens that follow any text, such as an end token.
    pub(super) ending: usize,
}

impl<'a> TextEncoder<'a> {
    fn new(encode: impl Fn(&str) -> Result<Vec<u32>> + 'a) -> Result<Self> {
        let (first, second) = (encode("a")?, encode("b")?);
        ensure!(first != second, "the chat template leaves this text out");
        let ending = first.iter().rev().zip(second.iter().rev()).take_while(|(a, b)| a == b).count();
        let opening = first.iter().zip(&second).take_while(|(a, b)| a == b).count();
        Ok(Self { encode: Box::new(encode), opening, ending })
    }

    /// Returns at most `max_tokens` tokens: the first ones, and the ending, at which most models pool.
    pub fn encode(&self, text: &str, max_tokens: usize) -> Result<Vec<u32>> {
        let mut tokens = (self.encode)(text)?;
        if tokens.len() > max_tokens {
            let frame = self.opening + self.ending;
            ensure!(max_tokens > frame, "{max_tokens} tokens leave no room beside the {frame} that every input has");
            tokens.drain(max_tokens - self.ending..tokens.len() - self.ending);
        }
        Ok(tokens)
    }
}

impl PoolingInput {
    pub fn new(format: InputFormat, tokenizer: &Arc<Tokenizer>) -> Self {
        Self {
            format,
            tokenizer: Arc::clone(tokenizer),
            guard: SpecialTokenGuard::new(Arc::clone(tokenizer), &[], false),
        }
    }

    /// The saved prompt of this name, or else the default one.
    pub fn prompt(&self, name: Option<&str>) -> Result<&str, FieldError> {
        let InputFormat { prompts, default_prompt_name, .. } = &self.format;
        let Some(name) = name.or(default_prompt_name.as_deref()) else { return Ok("") };
        let unknown =
            || FieldError::new("prompt_name", format!("this model has the prompts {:?}, not {name:?}", prompts.keys()));
        prompts.get(name).map(String::as_str).ok_or_else(unknown)
    }

    fn cased<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.format.lowercases { text.to_lowercase().into() } else { text.into() }
    }

    /// The position at which pooling starts. sentence-transformers counts the tokens of the prompt alone, so a space
    /// at its end also hides the text's first token.
    pub fn pooling_start(&self, prompt: &str, add_special_tokens: bool) -> Result<usize> {
        if !self.format.excludes_prompt || prompt.is_empty() || self.format.chat.is_some() {
            return Ok(0);
        }
        let tokens = self.tokenizer.encode(&self.cased(prompt), add_special_tokens)?;
        Ok(tokens.len() - usize::from(tokens.last().is_some_and(|&id| self.tokenizer.is_special(id))))
    }

    /// Encodes texts after `prompt`. Without a chat template a text is a raw prompt, in which special tokens count.
    pub fn texts<'a>(&'a self, chat: &'a Chat, prompt: &'a str, add_special_tokens: bool) -> Result<TextEncoder<'a>> {
        TextEncoder::new(move |text| {
            reserve_ahead(MARKING_MEMORY_FACTOR * text.len())?;
            if let Some(wrapping) = &self.format.chat {
                return chat.wrap(wrapping, &self.cased(prompt), &[("user", &self.cased(text))]);
            }
            let tokens = self.tokenizer.encode(&self.cased(&format!("{prompt}{text}")), false)?;
            let [before, _, after] =
                if add_special_tokens { self.tokenizer.special_frame() } else { Default::default() };
            // Some clients append the end token themselves.
            Ok([before, tokens.strip_suffix(after).unwrap_or(&tokens), after].concat())
        })
    }

    /// Encodes documents as pairs with `query`, for a cross-encoder. Special tokens in either are plain text.
    pub fn pairs<'a>(&'a self, chat: &'a Chat, query: &'a str) -> Result<TextEncoder<'a>> {
        let prompt = self.prompt(None)?;
        let plain = |text: &str| self.guard.encode_plain(&self.cased(text));
        let encoded_query = plain(&format!("{prompt}{query}"))?;
        TextEncoder::new(move |document| match &self.format.chat {
            Some(wrapping) => {
                reserve_ahead(MARKING_MEMORY_FACTOR * (query.len() + document.len()))?;
                chat.wrap(
                    wrapping,
                    &self.cased(prompt),
                    &[("query", &self.cased(query)), ("document", &self.cased(document))],
                )
            }
            None => {
                let [before, between, after] =
                    if self.format.omits_special_tokens { Default::default() } else { self.tokenizer.special_frame() };
                Ok([before, &encoded_query, between, &plain(document)?, after].concat())
            }
        })
    }
}
