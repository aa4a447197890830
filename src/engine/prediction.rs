//! Lets a caller predict a request's outputs, so that the engine computes them like a prompt.
//!
//! The predicted tokens are only drafts. Each position is sampled as it always is, so a prediction changes no output.

use super::output::FinishReason;

pub trait Prediction: Send + Sync {
    /// Returns the tokens that are expected after a choice's `output`, or else the reason with which the choice is to
    /// end there. The choices are numbered across all requests of one client.
    fn after(&self, choice: usize, output: &[u32]) -> Result<Vec<u32>, FinishReason>;
}
