//! One output of `/generate`, as it grows.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::input::{Item, Wishes};
use crate::api::Server;
use crate::api::output::Usage;
use crate::engine::{Finish, Token, Update};
use crate::sampling::{Logprob, MaskLogprobs, Program, Scores, Trace};

/// A logprob, an id and perhaps its text.
type Entry = (Option<f32>, u32, Option<String>);

/// The lists that grow with the output. An incremental stream empties them after each chunk.
#[derive(Default)]
struct Grown {
    text: String,
    ids: Vec<u32>,
    input_logprobs: Vec<Entry>,
    input_top: Vec<Option<Vec<Entry>>>,
    logprobs: Vec<Entry>,
    top: Vec<Vec<Entry>>,
    masks: Vec<Vec<u32>>,
    mask_logprobs: Vec<MaskLogprob>,
    trace: Vec<Trace>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum MaskLogprob {
    Selected(f32),
    Support(Vec<f32>),
}

pub struct Output {
    server: Arc<Server>,
    id: Arc<str>,
    program: Arc<Program>,
    wishes: Wishes,
    /// The prompt's tokens from `logprob_start_len` on.
    scored_tokens: Vec<u32>,
    usage: Usage,
    grown: Grown,
    finish_reason: Value,
    weight_version: Arc<str>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Generated")]
pub struct Chunk<'a> {
    text: &'a str,
    output_ids: &'a [u32],
    meta_info: MetaInfo<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
struct MetaInfo<'a> {
    id: &'a str,
    finish_reason: &'a Value,
    prompt_tokens: usize,
    completion_tokens: usize,
    cached_tokens: usize,
    weight_version: &'a str,
    system_fingerprint: &'a str,
    seed: i128,
    accepted_prediction_tokens: usize,
    rejected_prediction_tokens: usize,
    #[serde(flatten)]
    logprobs: Option<Logprobs<'a>>,
    #[serde(flatten)]
    top_logprobs: Option<TopLogprobs<'a>>,
    #[serde(flatten)]
    masks: Option<Masks<'a>>,
    #[serde(flatten)]
    joined_masks: Option<JoinedMasks>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace: Option<&'a [Trace]>,
}

/// Here and in [`Masks`], the length counts from the output's start, also in an incremental stream.
#[derive(Serialize, JsonSchema)]
struct Logprobs<'a> {
    input_token_logprobs: &'a [Entry],
    output_token_logprobs: &'a [Entry],
    output_token_logprobs_length: usize,
}

#[derive(Serialize, JsonSchema)]
struct TopLogprobs<'a> {
    input_top_logprobs: &'a [Option<Vec<Entry>>],
    output_top_logprobs: &'a [Vec<Entry>],
}

#[derive(Serialize, JsonSchema)]
struct Masks<'a> {
    output_token_sampling_mask: &'a [Vec<u32>],
    output_token_sampling_logprobs: &'a [MaskLogprob],
    output_token_sampling_mask_length: usize,
}

#[derive(Serialize, JsonSchema)]
struct JoinedMasks {
    top_p_token_ids: Vec<u32>,
    top_p_token_offsets: Vec<usize>,
}

impl JoinedMasks {
    fn new(masks: &[Vec<u32>]) -> Self {
        let mut top_p_token_offsets = vec![0];
        masks.iter().fold(0, |start, mask| *top_p_token_offsets.push_mut(start + mask.len()));
        Self { top_p_token_ids: masks.concat(), top_p_token_offsets }
    }
}

impl Output {
    pub fn new(server: &Arc<Server>, Item { request, wishes }: &Item) -> Self {
        let scored = request.prompt_logprobs.and_then(|_| request.prompts[0].tokens.get(request.scored_after..));
        Self {
            server: Arc::clone(server),
            id: Arc::clone(request.label.as_ref().unwrap_or(&request.id)),
            program: Arc::clone(&request.program),
            wishes: *wishes,
            scored_tokens: scored.unwrap_or_default().to_vec(),
            usage: Usage::new(request.prompt_tokens()),
            grown: Grown::default(),
            finish_reason: Value::Null,
            weight_version: Arc::default(),
        }
    }

    pub fn clear(&mut self) {
        self.grown = Grown::default();
    }

    fn entry(&self, id: u32, logprob: Option<f32>) -> Entry {
        let bytes = self.server.environment.tokenizer.bytes(id);
        (logprob, id, self.wishes.token_texts.then(|| String::from_utf8_lossy(bytes).into()))
    }

    fn entries(&self, scores: &Scores) -> (Entry, Vec<Entry>) {
        let entry = |&Logprob { id, logprob }: &Logprob| self.entry(id, Some(logprob));
        (entry(&scores.token), scores.best.iter().map(entry).collect())
    }

    pub fn absorb(&mut self, update: Update) {
        self.usage.count(&update, 1);
        if let (Some(report), Some(&first)) = (&update.prompt, self.scored_tokens.first()) {
            let scored = report.scores.iter().map(|scores| self.entries(scores)).map(|(own, best)| (own, Some(best)));
            let entries = std::iter::once((self.entry(first, None), None)).chain(scored);
            (self.grown.input_logprobs, self.grown.input_top) = entries.unzip();
        }
        let last_id = update.token.as_ref().map(|token| token.id);
        if let Some(Token { id, scores, trace, mask, .. }) = update.token {
            if let Some((own, best)) = scores.map(|scores| self.entries(&scores)) {
                self.grown.logprobs.push(own);
                self.grown.top.push(best);
            }
            if let Some(mask) = mask {
                self.grown.masks.push(mask.ids);
                self.grown.mask_logprobs.push(match self.program.masks {
                    Some(MaskLogprobs::Support) => MaskLogprob::Support(mask.support),
                    _ => MaskLogprob::Selected(mask.logprob),
                });
            }
            self.grown.ids.push(id);
            self.grown.trace.extend(trace.filter(|_| self.wishes.trace));
        }
        self.grown.text += &update.text;
        self.weight_version = update.weight_version;
        self.finish_reason = match update.finish {
            None => Value::Null,
            Some(Finish::Length) => json!({ "type": "length", "length": self.usage.completion }),
            Some(Finish::Abort) => json!({ "type": "abort", "message": "the request was aborted" }),
            Some(Finish::StopString(stop)) => json!({ "type": "stop", "matched": stop }),
            Some(Finish::StopToken(_) | Finish::End) => {
                json!({ "type": "stop", "matched": last_id.filter(|&id| self.program.stops_at(id)) })
            }
        };
    }

    pub fn chunk(&self, index: Option<usize>) -> Chunk<'_> {
        let Self { usage, grown, program, wishes, .. } = self;
        let meta_info = MetaInfo {
            id: &self.id,
            finish_reason: &self.finish_reason,
            prompt_tokens: usage.prompt,
            completion_tokens: usage.completion,
            cached_tokens: usage.cached,
            weight_version: &self.weight_version,
            system_fingerprint: &self.server.fingerprint,
            seed: program.seed,
            accepted_prediction_tokens: usage.accepted_drafts,
            rejected_prediction_tokens: usage.rejected_drafts,
            logprobs: program.logprobs.map(|_| Logprobs {
                input_token_logprobs: &grown.input_logprobs,
                output_token_logprobs: &grown.logprobs,
                output_token_logprobs_length: usage.completion,
            }),
            top_logprobs: (program.logprobs > Some(0))
                .then_some(TopLogprobs { input_top_logprobs: &grown.input_top, output_top_logprobs: &grown.top }),
            masks: wishes.masks.then_some(Masks {
                output_token_sampling_mask: &grown.masks,
                output_token_sampling_logprobs: &grown.mask_logprobs,
                output_token_sampling_mask_length: usage.completion,
            }),
            joined_masks: wishes.joined_masks.then(|| JoinedMasks::new(&grown.masks)),
            trace: wishes.trace.then_some(&grown.trace),
        };
        Chunk { text: &grown.text, output_ids: &grown.ids, meta_info, index }
    }
}
