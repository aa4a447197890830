//! Tests of the real binary over HTTP. They are one program, because each test program takes long to link.

mod accuracy;
mod bad_requests;
mod chat;
mod clients_leaving;
mod completions;
#[cfg(feature = "cuda")]
mod cuda;
mod grammars;
mod recording;
mod reproducibility;
mod stages;
mod startup;
mod support;
mod thinking;
mod tools;
