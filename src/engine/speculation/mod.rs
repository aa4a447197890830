//! Speculative decoding. A drafter only proposes tokens, and the ordinary sampling pipeline verifies them in
//! `engine::draft_verifier`, so the output never changes, except with synthetic acceptance.

mod config;
mod draft_budget;
mod draft_model;
mod drafter;
mod mtp;
mod ngram;
mod synthetic;

pub use config::{Method, SpeculativeConfig};
pub use draft_budget::{AcceptanceStats, DraftBudget, ExpertReads};
pub use draft_model::DraftModel;
pub use drafter::{DraftInput, Drafter};
pub use mtp::Mtp;
pub use ngram::Ngram;
pub use synthetic::SyntheticAcceptance;
