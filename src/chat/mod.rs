//! Chat: renders a conversation to a prompt with the model's chat template, and parses the output into events.

mod adapt;
mod answer_parser;
mod arguments;
mod capabilities;
mod conversation;
mod drafted_calls;
mod event;
mod format;
mod infill;
mod pooling_input;
mod python_json;
mod python_str;
mod reasoning;
mod renderer;
mod rerank;
mod special_tokens;
mod template;
pub mod tools;
mod trim;

pub use answer_parser::AnswerParser;
pub use arguments::parse_arguments;
pub use conversation::{Conversation, Message, Role, Tool, ToolCall, ToolChoice};
pub use event::Event;
pub use format::ModelTokens;
pub use infill::Infill;
pub use pooling_input::PoolingInput;
pub use reasoning::ReasoningConfig;
pub use renderer::{Chat, ChatConfig, TemplateFields};
pub use rerank::{Frame, Reranker};
