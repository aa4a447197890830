//! Structured outputs. A JSON schema, regex, choice or GBNF grammar is translated to Lark, which llguidance compiles.

mod compiler;
mod error;
mod gbnf;
mod lark;
mod matcher;
mod sandbox;
mod schema;
mod source;
mod token_env;

pub use compiler::{Compiler, RequestCompiler};
pub use error::{CompileError, Lane};
pub use lark::{Lark, json_rule, literal};
pub use matcher::{Grammar, GrammarMatcher, MaskTask, Scope};
pub use sandbox::{SANDBOX_COMMAND, run_sandbox};
pub use schema::{Allowance, Schema};
pub use source::{GrammarFields, Source};
