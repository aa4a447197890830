//! Keeps finished responses in memory, so that a later request can go on from one with `previous_response_id`.

mod item;
mod store;

pub use item::{Item, Tool, ToolName};
pub use store::{ResponseStore, Turn};
