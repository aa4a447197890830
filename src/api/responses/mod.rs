//! OpenAI's Responses API: `/v1/responses` and the routes below it.

mod custom_input;
mod events;
mod generation;
mod handlers;
mod input;
mod output;
mod request;
mod response;
mod tools;

pub use handlers::routes;
