//! Turns a conversation into the engine's request, in the same way for every chat protocol.

use super::ApiError;
use super::body::CheckContext;
use super::request_builder::RequestBuilder;
use crate::budget;
use crate::chat::{AnswerParser, Conversation};
use crate::engine::MaxTokens;
use crate::fields::Fields;
use crate::sampling::Stage;
use crate::sampling::grammar::Source;

pub struct ChatPrompt<'a> {
    pub builder: RequestBuilder<'a>,
    pub tokens: Vec<u32>,
    /// Each choice's output is read by a clone of this parser.
    pub parser: AnswerParser,
}

impl<'a> ChatPrompt<'a> {
    /// Takes sconce's own fields for the template, sampling and grammars. Errors name the fields as chat completions
    /// do.
    pub fn take(
        context: &mut CheckContext<'a>,
        fields: &mut Fields,
        conversation: Conversation,
        max_tokens: MaxTokens,
    ) -> Result<Self, ApiError> {
        let (server, format) = (context.server, &context.server.chat.format);
        let mut rendered = server.chat.render(conversation, fields)?;
        fields.fill("thinking_token_budget", rendered.thinking_budget.filter(|_| format.thinking.is_some()));
        let (defaults, has_tools) = (&server.defaults.with_model, rendered.tools.can_be_called());
        let mut builder = RequestBuilder::take_with_tools(context, fields, defaults, max_tokens, has_tools)?;
        builder.options.text.split_reasoning = true;
        if let Some(open) =
            format.call_open.as_ref().and_then(|open| open.id).filter(|_| rendered.tools.are_forbidden())
        {
            builder.params.ban(Stage::ToolChoice, &[open]);
        }
        builder.check_text_length("messages", rendered.text())?;
        let tokens = rendered.tokens()?;

        let answer = Source::take(fields, server.limits())?;
        // A space that continues a message, or that a grammar asks for, is part of the answer.
        let strips_space =
            server.sampling_context.tokenizer.strips_leading_space() && !rendered.is_continued && answer.is_none();
        let source = rendered.tools.combine_grammar(answer, format)?;
        builder.set_grammar(&mut context.grammars, fields, source)?;
        let prefix = rendered.answer_prefix;
        // A prompt that does not fit is refused when the request is built, so a long prefix need not be matched first.
        if tokens.len() <= server.max_model_len() || builder.options.truncate_to < tokens.len() {
            builder.params.continue_answer("messages", &prefix)?;
        }
        // Each choice's parser may hold a copy of the prefix.
        budget::current_account().charge(usize::from(has_tools) * builder.options.n * 2 * prefix.len())?;
        Ok(Self { builder, tokens, parser: AnswerParser::new(rendered.tools, &prefix, strips_space) })
    }
}

/// Returns a new id for a tool call.
pub fn call_id() -> String {
    format!("call_{:024x}", rand::random::<u128>() >> 32)
}
