//! Renders a conversation to a prompt.

use std::sync::Arc;

use anyhow::Context;
use serde_json::{Map, Value, json};

use super::adapt::adapt;
use super::capabilities::Capabilities;
use super::conversation::{Conversation, Message, Role, Tool};
use super::format::{ModelTokens, THINK_CLOSE, THINK_OPEN, find_format};
use super::reasoning::ReasoningConfig;
use super::special_tokens::{SpecialTokenGuard, is_space};
use super::template::Template;
use super::tools::{RESULT_TAGS, ToolDialect, Tools};
use crate::budget;
use crate::fields::{FieldError, Fields, Limits, wire};
use crate::model::pooling::ChatWrapping;
use crate::text::{ChatFormat, Tokenizer, TokenizerConfig};

/// A sentinel that is appended to the final message for `continue_final_message`, so that the message's end can be
/// found in the rendered text. Its trailing space reveals whether the template trims the content.
const FINAL_MESSAGE_END: &str = "\u{fdd1}\u{fdd2} ";

wire! {
    pub struct TemplateFields {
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
    /// `None` means the dialect that the template shows.
    pub tool_dialect: Option<ToolDialect>,
    pub reasoning: ReasoningConfig,
    pub limits: Limits,
}

pub struct Chat {
    config: ChatConfig,
    pub format: Arc<ChatFormat>,
    pub dialect: ToolDialect,
    /// Whether the template's own way to write calls, if it has one, is that dialect.
    is_template_dialect: bool,
    guard: SpecialTokenGuard,
    special_tokens: Map<String, Value>,
    /// The default template, or the reason why the model has no usable one.
    template: Result<(Template, Capabilities), String>,
    /// Some models have a second template for conversations with tools.
    tool_template: Option<(Template, Capabilities)>,
}

/// A rendered conversation.
pub struct Rendered<'a> {
    guard: &'a SpecialTokenGuard,
    marked_text: String,
    add_special_tokens: bool,
    pub tools: Tools,
    /// The thinking budget in tokens that `reasoning_effort` implies.
    pub thinking_budget: Option<usize>,
    pub is_continued: bool,
    /// The start of the answer, if the prompt ends with it.
    pub answer_prefix: String,
}

impl Rendered<'_> {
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
    pub fn new(
        tokenizer: Arc<Tokenizer>,
        tokenizer_config: &TokenizerConfig,
        model: ModelTokens,
        config: ChatConfig,
    ) -> Self {
        let special_tokens = tokenizer_config.special_tokens();
        let variables = Map::from_iter(config.default_kwargs.clone().into_iter().chain(special_tokens.clone()));
        let sources = ["default", "tool_use"].map(|name| tokenizer_config.chat_template(name));
        let mut samples = Vec::new();
        let [template, tool_template] = sources.map(|source| {
            let template =
                Template::compile(source.context("this model has no chat template")?, config.limits.template_steps)?;
            let (capabilities, written) = Capabilities::probe(&template, &variables);
            samples.push(written);
            anyhow::Ok((template, capabilities))
        });
        let (template, tool_template) = (template.map_err(|error| format!("{error:#}")), tool_template.ok());

        let source = sources[1].or(sources[0]).unwrap_or_default();
        let shown_dialect = ToolDialect::of_template(source);
        let known_dialect = config.tool_dialect.map(|named| named.as_in(source)).or(shown_dialect);
        let dialect = known_dialect.unwrap_or_else(|| ToolDialect::fallback(source));
        let outputs = samples.iter().map(|samples| &*samples.all_text);
        let written = String::from_iter(sources.into_iter().flatten().chain(outputs).chain(RESULT_TAGS));
        let generation_prompts = samples.iter().map(|samples| &*samples.generation_prompt);
        let format = find_format(&tokenizer, model, dialect, &written, generation_prompts);
        let structural_ids = Vec::from_iter(format.marker_ids().chain(format.template_tokens.iter().copied()));
        Self {
            guard: SpecialTokenGuard::new(tokenizer, &structural_ids, config.trust_message_tokens),
            format: Arc::new(format),
            is_template_dialect: shown_dialect.or(known_dialect) == Some(dialect),
            config,
            dialect,
            special_tokens,
            template,
            tool_template,
        }
    }

    pub fn reasoning_config(&self) -> &ReasoningConfig {
        &self.config.reasoning
    }

    /// The reason why the model has no usable chat template, if it has none.
    pub fn template_error(&self) -> Option<&str> {
        self.template.as_ref().err().map(String::as_str)
    }

    /// Renders a conversation, with the [`TemplateFields`] that it takes from `fields`.
    pub fn render(&self, conversation: Conversation, fields: &mut Fields) -> Result<Rendered<'_>, FieldError> {
        if conversation.messages.is_empty() {
            return Err(messages_error("must hold at least one message"));
        }
        self.config.limits.tools.check("tools", conversation.tools.len())?;
        // All that is rendered is copied several times as it is escaped, adapted and passed to the template.
        let tool_bytes = conversation.tools.iter().map(Tool::bytes);
        let message_bytes =
            conversation.messages.iter().map(|message| message.bytes() + self.guard.mark_bytes(message));
        let bytes: usize = message_bytes.chain(tool_bytes).sum();
        budget::reserve_ahead(4 * (bytes + fields.bytes_of(TemplateFields::NAMES))).map_err(messages_error)?;
        let mut options = TemplateFields::take(fields)?;
        fields.refuse("chat_template", &[])?;
        let tools = Tools::new(&conversation, self.dialect)?;
        // A model that sees tools will call them, unless the token that opens a call is masked.
        let are_shown = tools.can_be_called() || self.format.only_call_opener().is_some();
        let definitions = Vec::from_iter(conversation.tools.into_iter().filter(|_| are_shown).map(Tool::into_value));
        let (template, capabilities) = self.template_for(!definitions.is_empty())?;
        let (mut variables, thinking_budget) = self.variables(&mut options, definitions)?;

        let is_continued = options.continue_final_message;
        let mut messages = conversation.messages;
        self.mark_messages(&mut messages, is_continued);
        // A model that is asked for calls in a dialect that its template lacks must see its earlier calls in it too.
        let lacks_dialect = !self.is_template_dialect || !(capabilities.tools || capabilities.calls);
        let without_tools = Capabilities { tools: false, calls: false, results: false, ..*capabilities };
        let can = if lacks_dialect && tools.can_be_called() { &without_tools } else { capabilities };
        let unlisted = match (!can.tools && tools.can_be_called()).then(|| variables["tools"].take()) {
            Some(Value::Array(definitions)) => definitions,
            _ => Vec::new(),
        };
        let mut render = |can| {
            let mut messages = adapt(messages.clone(), &unlisted, can, &tools);
            let may_continue_thinking = is_continued && self.format.thinking.is_some() && messages.len() > 1;
            let has_open_thinking = |last: &Message| starts_with_thinking(last) && !last.content.contains(THINK_CLOSE);
            match messages.pop_if(|last| may_continue_thinking && has_open_thinking(last)) {
                Some(last) => render_open_thinking(template, &mut variables, messages, &last.content),
                None => render_messages(template, &mut variables, messages, is_continued),
            }
        };
        // Some templates refuse orders of turns that agents send, such as the user's turn after a result.
        let has_results = can.results && messages.iter().any(|message| message.role == Role::Tool);
        let (marked_text, answer_prefix) = match render(can) {
            Err(error) if has_results => render(&without_tools).map_err(|_| error),
            rendered => rendered,
        }?;
        Ok(Rendered {
            guard: &self.guard,
            answer_prefix: self.guard.plain(self.without_thinking(&answer_prefix)),
            add_special_tokens: options.add_special_tokens,
            marked_text,
            tools,
            thinking_budget,
            is_continued,
        })
    }

    /// Writes an embedding model's or a cross-encoder's texts as messages, each with its role, after a system message
    /// unless that is empty. They reach the template as they are, which is what these models were trained on.
    pub(super) fn wrap(
        &self,
        wrapping: &ChatWrapping,
        system: &str,
        texts: &[(&str, &str)],
    ) -> anyhow::Result<Vec<u32>> {
        let system = Some(("system", system)).filter(|_| !system.is_empty());
        let messages = system.iter().chain(texts).map(|&(role, text)| {
            let text = self.guard.mark(text.into());
            json!({ "role": role, "content": if wrapping.has_parts { json!([{ "type": "text", "text": text }]) } else { text } })
        });
        let mut variables = self.special_tokens.clone();
        variables.insert("add_generation_prompt".into(), false.into());
        variables.extend(wrapping.variables.clone());
        variables.insert("messages".into(), messages.collect());
        self.guard.encode(&self.template_for(false)?.0.render(&variables)?, false)
    }

    /// Returns the template's variables except for the messages, and the thinking budget of the reasoning effort.
    fn variables(
        &self,
        options: &mut TemplateFields,
        tools: Vec<Value>,
    ) -> Result<(Map<String, Value>, Option<usize>), FieldError> {
        let add_generation_prompt = options.add_generation_prompt.unwrap_or(!options.continue_final_message);
        if options.continue_final_message && add_generation_prompt {
            let reason = "cannot be true together with add_generation_prompt";
            return Err(FieldError::new("continue_final_message", reason));
        }
        let mut variables = self.config.default_kwargs.clone();
        let thinking_budget = self.config.reasoning.apply_effort(options.reasoning_effort.take(), &mut variables)?;
        variables.extend(options.enable_thinking.map(|enabled| ("enable_thinking".into(), enabled.into())));

        let mut from_client = std::mem::take(&mut options.chat_template_kwargs);
        from_client.retain(|_, value| !value.is_null());
        let reserved = [
            ("messages".into(), Value::Null),
            ("tools".into(), if tools.is_empty() { Value::Null } else { tools.into() }),
            ("documents".into(), options.documents.take()),
            ("add_generation_prompt".into(), add_generation_prompt.into()),
        ];
        for (name, value) in reserved.iter().map(|(name, value)| (name, value)).chain(&self.special_tokens) {
            if from_client.get(name).is_some_and(|given| given != value) {
                let field = format!("chat_template_kwargs.{name}");
                return Err(FieldError::new(field, "is set by the server or by its own field"));
            }
        }
        from_client.extend(reserved);
        variables.extend(from_client.into_iter().map(|(name, value)| (name, self.guard.mark(value))));
        variables.extend(self.special_tokens.clone());
        Ok((variables, thinking_budget))
    }

    /// An assistant's message may start with its thinking in tags, and one that is continued may open a call. Neither
    /// can end the turn, so those markers stay tokens.
    fn mark_messages(&self, messages: &mut [Message], is_continued: bool) {
        let last = messages.len() - 1;
        for (index, message) in messages.iter_mut().enumerate() {
            // The content of a message that has its reasoning apart is all answer.
            let has_thinking = message.reasoning.is_none() && starts_with_thinking(message);
            self.guard.mark_message(message);
            for tag in [THINK_OPEN, THINK_CLOSE].into_iter().filter(|_| has_thinking) {
                message.content = self.guard.unmark(&message.content, tag, 1);
            }
            if is_continued && index == last && message.role == Role::Assistant {
                for marker in self.dialect.markers() {
                    message.content = self.guard.unmark(&message.content, marker, usize::MAX);
                }
            }
        }
    }

    fn without_thinking<'a>(&self, content: &'a str) -> &'a str {
        match content.trim_start().strip_prefix(THINK_OPEN).filter(|_| self.format.thinking.is_some()) {
            Some(thinking) => thinking.split_once(THINK_CLOSE).map_or("", |(_, answer)| answer.trim_start()),
            None => content,
        }
    }

    fn template_for(&self, has_tools: bool) -> Result<&(Template, Capabilities), FieldError> {
        let remedy = "start the server with --chat-template FILE, or use /v1/completions";
        let template = self.tool_template.as_ref().filter(|_| has_tools).map_or(self.template.as_ref(), Ok);
        template.map_err(|error| messages_error(format!("{error}; {remedy}")))
    }
}

fn messages_error(reason: impl std::fmt::Display) -> FieldError {
    FieldError::new("messages", reason)
}

fn starts_with_thinking(message: &Message) -> bool {
    message.role == Role::Assistant && message.content.trim_start().starts_with(THINK_OPEN)
}

/// Renders a prompt that ends within `thinking`, which starts with its tag. Qwen's templates would put an empty block
/// before such a message, so it follows the generation prompt instead, in place of any tags that end that.
fn render_open_thinking(
    template: &Template,
    variables: &mut Map<String, Value>,
    earlier: Vec<Message>,
    thinking: &str,
) -> Result<(String, String), FieldError> {
    variables.insert("add_generation_prompt".into(), true.into());
    let (prompt, _) = render_messages(template, variables, earlier, false)?;
    let before_tags = prompt.rsplit_once(THINK_OPEN).filter(|(_, after)| ["", THINK_CLOSE].contains(&after.trim()));
    Ok((format!("{}{}", before_tags.map_or(&*prompt, |(before, _)| before), thinking.trim_start()), String::new()))
}

/// Returns the prompt, and what it has of the final message's content if that is the assistant's and is continued.
fn render_messages(
    template: &Template,
    variables: &mut Map<String, Value>,
    mut messages: Vec<Message>,
    is_continued: bool,
) -> Result<(String, String), FieldError> {
    let mut content = String::new();
    if let Some(last) = messages.last_mut().filter(|_| is_continued) {
        if last.role == Role::Assistant {
            content.clone_from(&last.content);
        }
        last.content += FINAL_MESSAGE_END;
    }
    variables.insert("messages".into(), messages.into_iter().map(|message| message.to_value()).collect());
    let mut text = template.render(variables).map_err(messages_error)?;
    if !is_continued {
        return Ok((text, content));
    }
    let end = (text.rfind(FINAL_MESSAGE_END.trim_end())).ok_or_else(|| {
        FieldError::new("continue_final_message", "the chat template does not write the final message's content")
    })?;
    let is_trimmed = !text[end..].starts_with(FINAL_MESSAGE_END);
    text.truncate(if is_trimmed { text[..end].trim_end_matches(is_space).len() } else { end });
    let content = if is_trimmed { content.trim_end_matches(is_space) } else { &content };
    let content = if text.ends_with(content) { content } else { content.trim_start_matches(is_space) };
    Ok((text, content.into()))
}
