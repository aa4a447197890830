//! Routing replay: returns the experts that each token was routed to, in vLLM's or in SGLang's form.

mod buffer;
mod fields;

pub use buffer::{EncodedRoutes, RoutesBuffer};
pub use fields::{RoutesFields, RoutesForm, RoutesRequest, RoutesShape, START_LEN};
