//! Traces, which tell why each token was chosen. A trace only reads what the sampler did, so asking for one changes no
//! token.

mod explain;
mod record;
mod replay;
mod token;

pub use explain::{Decision, Position, StageLog};
pub use record::{DecidedBy, Gate, GateName, TRACE_CANDIDATES, Trace};
