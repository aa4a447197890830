//! Finds a model's markers in its tokenizer and its chat templates.

use super::tools::ToolDialect;
use crate::text::{ChatFormat, Marker, ThinkingTags, Tokenizer};

pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";
/// Raw prompts may use ChatML although the model has another template, or none.
const CHATML_HEADER: &str = "<|im_start|>assistant";

/// The model's side of its vocabulary.
#[derive(Clone, Copy)]
pub struct ModelTokens<'a> {
    /// The number of logits. The tokenizer may have further tokens, which the model cannot write.
    pub vocab_size: usize,
    pub eos_token_ids: &'a [u32],
}

/// `template_text` holds the templates' sources and samples of their output, since a template may build a token from
/// pieces.
pub fn find_format<'a>(
    tokenizer: &Tokenizer,
    model: ModelTokens,
    dialect: ToolDialect,
    template_text: &str,
    generation_prompts: impl Iterator<Item = &'a str>,
) -> ChatFormat {
    let marker = |text| Marker { text, id: tokenizer.id(text).filter(|&id| (id as usize) < model.vocab_size) };
    let tags = ThinkingTags { open: marker(THINK_OPEN), close: marker(THINK_CLOSE) };
    let thinks = (tags.open.id.is_some() && tags.close.id.is_some()) || template_text.contains(THINK_OPEN);

    let headers = generation_prompts.filter_map(|prompt| prompt.split(THINK_OPEN).next()).map(str::trim);
    let headers = headers.chain(tokenizer.id("<|im_start|>").map(|_| CHATML_HEADER));
    // Tokens that are whitespace or words are text, even where a template has them too.
    let is_markup = |text: &str| text.chars().any(|c| !c.is_alphanumeric() && !c.is_whitespace()) && text.len() > 2;
    let added = tokenizer.added_tokens().iter().map(|token| token.content.as_str());
    let written =
        added.filter(|text| is_markup(text) && template_text.contains(text)).filter_map(|text| tokenizer.id(text));
    let mut template_tokens = Vec::from_iter(written.chain(model.eos_token_ids.iter().copied()));
    template_tokens.sort_unstable();
    ChatFormat {
        thinking: thinks.then_some(tags),
        call_open: dialect.open().map(marker),
        other_call_open: dialect.other_open().map(marker),
        call_close: dialect.close().map(marker),
        call_markers: dialect.markers().into_iter().map(marker).collect(),
        assistant_headers: headers.filter(|header| !header.is_empty()).map(String::from).collect(),
        template_tokens,
    }
}
