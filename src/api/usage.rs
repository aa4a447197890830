//! The token counts of a response.

use schemars::JsonSchema;
use serde::Serialize;

use crate::engine::TokenOutput;

#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
#[serde(into = "UsageReport")]
#[schemars(inline)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
    pub reasoning: usize,
    pub accepted_drafts: usize,
    pub rejected_drafts: usize,
}

impl Usage {
    pub fn new(prompt: usize) -> Self {
        Self { prompt, ..Self::default() }
    }

    /// A prompt's cached tokens count once for all its `n` choices.
    pub fn count(&mut self, output: &TokenOutput, n: usize) {
        if let Some(prompt) = output.prompt.as_ref().filter(|_| output.choice.is_multiple_of(n)) {
            self.cached += prompt.cached_tokens;
        }
        if let Some(token) = &output.token {
            self.completion += 1;
            self.reasoning += usize::from(token.is_thinking);
        }
        self.accepted_drafts += output.accepted_drafts;
        self.rejected_drafts += output.rejected_drafts;
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Usage")]
struct UsageReport {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: CompletionDetails,
}

#[derive(Serialize, JsonSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct CompletionDetails {
    reasoning_tokens: usize,
    accepted_prediction_tokens: usize,
    rejected_prediction_tokens: usize,
}

impl From<Usage> for UsageReport {
    fn from(usage: Usage) -> Self {
        Self {
            prompt_tokens: usage.prompt,
            completion_tokens: usage.completion,
            total_tokens: usage.prompt + usage.completion,
            prompt_tokens_details: PromptDetails { cached_tokens: usage.cached },
            completion_tokens_details: CompletionDetails {
                reasoning_tokens: usage.reasoning,
                accepted_prediction_tokens: usage.accepted_drafts,
                rejected_prediction_tokens: usage.rejected_drafts,
            },
        }
    }
}
