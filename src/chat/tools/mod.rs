//! Tool calling. A dialect's `syntax` describes its markup once. `grammar` holds the model's calls to that syntax and
//! to their schemas, `parser` extracts them from the output, and `prompt` writes them into later prompts.

mod arguments_grammar;
mod dialect;
mod grammar;
mod json;
mod parser;
mod phrase;
mod prompt;
mod rules;
mod shape;
mod syntax;
#[cfg(test)]
mod tests;
mod tool_set;
mod value_type;
mod xml;
mod xml_grammar;

pub use dialect::ToolDialect;
pub use parser::ToolCallParser;
pub use prompt::RESULT_TAGS;
pub use tool_set::{TOOL_NAME, Tools};
