//! Chat: renders messages to a prompt with the model's chat template, and parses tool calls from the output.

mod messages;
mod python_json;
mod python_str;
mod reasoning;
mod rerank;
mod special_tokens;
mod template;
pub mod tools;
mod trim;

use std::sync::Arc;

use anyhow::Context;
pub use reasoning::ReasoningConfig;
pub use rerank::Reranker;
use serde_json::{Map, Value};
use special_tokens::{SpecialTokenGuard, is_space};
use template::Template;
use tools::{Tool, ToolDialect, ToolFields, Tools};
pub use trim::Trimmer;

use crate::budget;
use crate::fields::{FieldError, Fields, Limits, value_bytes, wire};
use crate::text::{Tokenizer, TokenizerConfig};

/// A sentinel that is appended to the final message for `continue_final_message`, so that the message's end can be
/// found in the rendered text. Its trailing space reveals whether the template trims the content.
const FINAL_MESSAGE_END: &str = "\u{fdd1}\u{fdd2} ";

wire! {
    pub struct Conversation includes ToolFields {
        required messages: Vec<Fields> as Vec<messages::InputMessage>;
        optional tools: Vec<Value> as Vec<Tool> = Vec::new();
        /// Continue the last message instead of answering it.
        optional continue_final_message: bool = false;
        optional add_generation_prompt: bool;
        /// `none` turns thinking off. `minimal`, `low`, `medium` and `high` turn it on with a budget, and `xhigh` and
        /// `max` without one.
        optional reasoning_effort: String;
        optional enable_thinking: bool;
        /// Extra variables for the chat template, other than those that have their own fields.
        optional chat_template_kwargs: Map<String, Value> = Map::new();
        /// Documents for retrieval-augmented generation, if the chat template uses them.
        optional documents: Value = Value::Null;
        /// Off by default, because chat templates write the BOS token themselves.
        optional add_special_tokens: bool = false;
    }
}

/// The server's chat options, from its flags and config file.
pub struct ChatConfig {
    pub default_kwargs: Map<String, Value>,
    pub trust_message_tokens: bool,
    pub reasoning: ReasoningConfig,
    pub limits: Limits,
}

pub struct Chat {
    config: ChatConfig,
    tokenizer: Arc<Tokenizer>,
    special_tokens: Map<String, Value>,
    /// The default template, or the reason why the model has no usable one.
    template: Result<Template, String>,
    /// Some models have a second template for conversations with tools.
    tool_template: Option<Template>,
}

/// A rendered conversation.
pub struct Rendered {
    guard: SpecialTokenGuard,
    marked_text: String,
    add_special_tokens: bool,
    pub tools: Tools,
    /// The thinking budget in tokens that `reasoning_effort` implies.
    pub thinking_budget: Option<usize>,
}

impl Rendered {
    /// The prompt's text. It may still contain the marks that escape special tokens.
    pub fn text(&self) -> &str {
        &self.marked_text
    }

    pub fn tokens(&self) -> Result<Vec<u32>, FieldError> {
        self.guard.encode(&self.marked_text, self.add_special_tokens).map_err(messages_error)
    }
}

impl Chat {
    /// A missing or invalid template is reported only to chat requests, since the model can still serve completions.
    pub fn new(tokenizer: Arc<Tokenizer>, tokenizer_config: &TokenizerConfig, config: ChatConfig) -> Self {
        let compile = |name| {
            let source = tokenizer_config.chat_template(name).context("this model has no chat template")?;
            Template::compile(source, config.limits.template_steps)
        };
        Self {
            template: compile("default").map_err(|error| format!("{error:#}")),
            tool_template: compile("tool_use").ok(),
            special_tokens: tokenizer_config.special_tokens(),
            config,
            tokenizer,
        }
    }

    /// The reason why the model has no usable chat template, if it has none.
    pub fn template_error(&self) -> Option<&str> {
        self.template.as_ref().err().map(String::as_str)
    }

    /// Takes the conversation's fields from a request, and renders them with the chat template.
    pub fn render(&self, fields: &mut Fields) -> Result<Rendered, FieldError> {
        // The conversation is copied several times as it is normalised, escaped and passed to the template.
        let copies = 4 * fields.bytes_of(Conversation::NAMES);
        budget::reserve_ahead(copies).map_err(messages_error)?;
        let request = Conversation::take(fields)?;
        let (mut messages, definitions) =
            (messages::read(request.messages, self.config.limits.json_depth)?, request.tools);
        self.config.limits.tools.check("tools", definitions.len())?;
        let template = self.template_for(!definitions.is_empty())?;
        let mut tools = Tools::take(fields, &definitions, template.tool_dialect)?;
        fields.refuse("chat_template", &[])?;

        let is_continued = request.continue_final_message;
        let add_generation_prompt = request.add_generation_prompt.unwrap_or(!is_continued);
        if is_continued && add_generation_prompt {
            let reason = "cannot be true together with add_generation_prompt";
            return Err(FieldError::new("continue_final_message", reason));
        }
        tools.strips_leading_space = self.tokenizer.strips_leading_space() && !is_continued;
        let mut variables = self.config.default_kwargs.clone();
        let thinking_budget = self.config.reasoning.apply_effort(request.reasoning_effort, &mut variables)?;
        variables.extend(request.enable_thinking.map(|enabled| ("enable_thinking".into(), enabled.into())));

        let guard = SpecialTokenGuard::new(Arc::clone(&self.tokenizer), self.config.trust_message_tokens);
        let mut from_client = request.chat_template_kwargs;
        from_client.retain(|_, value| !value.is_null());
        let tools_value = if definitions.is_empty() { Value::Null } else { definitions.into() };
        let reserved = [
            ("messages".into(), Value::Null),
            ("tools".into(), tools_value),
            ("documents".into(), request.documents),
            ("add_generation_prompt".into(), add_generation_prompt.into()),
        ];
        for (name, value) in reserved.iter().map(|(name, value)| (name, value)).chain(&self.special_tokens) {
            if from_client.get(name).is_some_and(|given| given != value) {
                let field = format!("chat_template_kwargs.{name}");
                return Err(FieldError::new(field, "is set by the server or by its own field"));
            }
        }
        from_client.extend(reserved);
        variables.extend(from_client.into_iter().map(|(name, value)| (name, guard.mark(value))));
        // Tool-call arguments that arrived as strings have been parsed into JSON values, which take more memory.
        let copies = 3 * messages.iter().map(value_bytes).sum::<usize>();
        budget::reserve_ahead(copies).map_err(messages_error)?;
        messages = messages.into_iter().map(|message| guard.mark_message(message)).collect();
        if template.tool_dialect == Some(ToolDialect::Json) && !template.writes_calls {
            messages.iter_mut().for_each(tools::move_calls_to_content);
        }
        if is_continued && let Some(Value::String(content)) = messages.last_mut().map(|last| &mut last["content"]) {
            content.push_str(FINAL_MESSAGE_END);
        }
        variables.extend(self.special_tokens.clone());
        variables.insert("messages".into(), messages.into());

        let mut marked_text = template.render(&variables).map_err(messages_error)?;
        if is_continued {
            cut_after_final_message(&mut marked_text)?;
        }
        Ok(Rendered { guard, marked_text, add_special_tokens: request.add_special_tokens, tools, thinking_budget })
    }

    fn template_for(&self, has_tools: bool) -> Result<&Template, FieldError> {
        let remedy = "start the server with --chat-template FILE, or use /v1/completions";
        let template = self.tool_template.as_ref().filter(|_| has_tools).map_or(self.template.as_ref(), Ok);
        template.map_err(|error| messages_error(format!("{error}; {remedy}")))
    }
}

fn messages_error(reason: impl std::fmt::Display) -> FieldError {
    FieldError::new("messages", reason)
}

/// Removes [`FINAL_MESSAGE_END`] and all that the template wrote after it.
fn cut_after_final_message(text: &mut String) -> Result<(), FieldError> {
    let end = (text.rfind(FINAL_MESSAGE_END.trim_end())).ok_or_else(|| {
        FieldError::new("continue_final_message", "the chat template does not write the final message's content")
    })?;
    let is_trimmed = !text[end..].starts_with(FINAL_MESSAGE_END);
    text.truncate(if is_trimmed { text[..end].trim_end_matches(is_space).len() } else { end });
    Ok(())
}
