//! A request's sampling fields, and the validated parameters that are made from them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use llguidance::toktrie::SimpleVob;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::SamplingContext;
use super::grammar::Grammar;
use super::mask_limits::MaskCount;
use super::phase::{Phase, Phases};
use super::schedule::{Schedule, ScheduleFields};
use super::stage::Stage;
use crate::backend::Noise;
use crate::fields::{FieldError, Fields, wire};

wire! {
    pub struct SamplingFields includes ScheduleFields {
        /// Any signed or unsigned 64-bit integer, or -1 for a random seed. The response has the seed that was used.
        optional seed: serde_json::Number as i128;
        /// Return a trace that explains why each token was chosen.
        optional trace: bool = false;
        /// Until the output has this many tokens, end tokens are masked and stop strings are ordinary text. A complete
        /// grammar still ends the output.
        optional min_tokens: usize = 0;
        /// Go on after the model's end tokens.
        optional ignore_eos: bool = false;
        /// Never sample the model's end tokens.
        optional ban_eos_token: bool = false;
        /// Tokens that end the output, beside the model's own.
        optional stop_token_ids: Vec<u32> = Vec::new();
        /// Force the end of the thinking phase after this many tokens.
        optional thinking_token_budget: usize;
        /// Do not let the thinking end before this many tokens.
        optional min_thinking_tokens: usize = 0;
        /// Maps token ids to a bias from -100 to 100, which is added to their logits.
        optional logit_bias: BTreeMap<String, f64> = BTreeMap::new();
        /// Sample only these tokens.
        optional allowed_token_ids: Vec<u32>;
        /// The output starts with these tokens, and sampling goes on after them.
        optional output_prefix_ids: Vec<u32> = Vec::new();
        /// Never sample these tokens.
        optional banned_token_ids: Vec<u32> = Vec::new();
        /// Never complete the tokens of these strings.
        optional bad_words: Vec<String> = Vec::new();
        /// Adapt the temperature to the output's phase, entropy and repetition, and decode greedily where the top token
        /// is very likely.
        optional adaptive_sampling: bool = false;
        /// Decode greedily where the top token's probability, after penalties and at temperature 1, is below this
        /// value. 0 is off.
        optional greedy_threshold: f64 = 0.0, 0.0..=1.0;
        optional logprobs_mode: LogprobsMode;
        /// For each position, return the tokens that could have been sampled.
        optional return_sampling_mask: bool = false;
    }
}

#[derive(Clone, Copy, Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum LogprobsMode {
    #[serde(alias = "raw_logprobs")]
    Raw,
    #[serde(alias = "processed_logprobs")]
    Processed,
    /// The logprobs after constraints, penalties and temperature, but before truncation.
    Tempered,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MaskLogprobs {
    /// Return the logprob of the chosen token.
    Selected,
    /// Return the logprob of every token in the mask instead.
    Support,
}

/// The validated sampling parameters of one request. Large fields are shared, so a clone is cheap.
#[derive(Clone)]
pub struct SamplingParams {
    pub context: Arc<SamplingContext>,
    /// The client's seed, or a random one if the client gave none.
    pub seed: i128,
    has_explicit_seed: bool,
    /// How many top logprobs are returned with each token's own. `None` turns logprobs off.
    pub logprobs: Option<usize>,
    /// The tokens whose logprobs follow the top ones at every position.
    pub logprob_token_ids: Arc<[u32]>,
    /// `None` means raw logprobs.
    pub logprobs_mode: Option<LogprobsMode>,
    /// Which logprobs come with the sampling masks. `None` if no masks were requested.
    pub masks: Option<MaskLogprobs>,
    pub trace: bool,
    pub grammar: Option<Grammar>,
    /// Whether the model may call tools.
    pub has_tools: bool,
    /// The start of the answer, if the prompt ends with it and the grammar must read it first.
    pub(super) answer_prefix: Arc<[u32]>,
    /// Whether that start ends within a call.
    pub(super) starts_in_call: bool,
    pub min_tokens: usize,
    pub ignore_eos: bool,
    /// In ascending order.
    pub stop_token_ids: Arc<[u32]>,
    pub thinking_token_budget: Option<usize>,
    pub(super) min_thinking_tokens: usize,
    /// The tokens that the output starts with.
    pub(super) output_prefix: Arc<[u32]>,
    pub(super) schedule: Arc<Schedule>,
    /// In ascending order of token id.
    pub(super) logit_bias: Arc<[(u32, f64)]>,
    pub(super) allowed_tokens: Option<Arc<SimpleVob>>,
    /// Token sequences that must not be generated. A sequence's last token is masked wherever the others precede it.
    pub(super) bad_words: Arc<Vec<Vec<u32>>>,
    /// Lists of banned tokens, each with the stage that traces and errors name for it, in the order of the stages.
    pub(super) bans: Vec<(Stage, Arc<[u32]>)>,
    pub(super) adaptive: bool,
    pub(super) greedy_threshold: f64,
    pub(super) mask_count: MaskCount,
}

/// Returns a seed below 2^53, so that a client that reads JSON numbers as doubles can send it back unchanged.
fn random_seed() -> i128 {
    (rand::random::<u64>() >> 11).into()
}

impl SamplingParams {
    /// Takes and validates the sampling fields that are the same on all routes. The caller sets `logprobs` and
    /// `grammar`, whose fields differ between routes.
    pub fn take(fields: &mut Fields, context: &Arc<SamplingContext>) -> Result<Self, FieldError> {
        Self::take_with_tools(fields, context, false)
    }

    pub fn take_with_tools(
        fields: &mut Fields,
        context: &Arc<SamplingContext>,
        has_tools: bool,
    ) -> Result<Self, FieldError> {
        let (request, phases) = (SamplingFields::take(fields)?, Phases::of(&context.format, has_tools));
        let not_an_integer = || FieldError::new("seed", "must be a signed or unsigned 64-bit integer");
        let seed = request
            .seed
            .map(|number| number.as_i128().ok_or_else(not_an_integer))
            .transpose()?
            .filter(|&seed| seed != -1);
        context.check_ids("stop_token_ids", &request.stop_token_ids)?;
        context.check_ids("output_prefix_ids", &request.output_prefix_ids)?;
        let mut params = Self {
            context: Arc::clone(context),
            seed: seed.unwrap_or_else(random_seed),
            has_explicit_seed: seed.is_some(),
            logprobs: None,
            logprob_token_ids: Arc::default(),
            trace: request.trace,
            grammar: None,
            has_tools,
            answer_prefix: Arc::default(),
            starts_in_call: false,
            min_tokens: request.min_tokens,
            ignore_eos: request.ignore_eos || request.ban_eos_token,
            stop_token_ids: BTreeSet::from_iter(request.stop_token_ids).into_iter().collect(),
            thinking_token_budget: request.thinking_token_budget,
            min_thinking_tokens: request.min_thinking_tokens,
            output_prefix: request.output_prefix_ids.into(),
            schedule: Schedule::take(fields, phases, context.limits.schedule_rules)?.into(),
            logit_bias: read_logit_bias(request.logit_bias, context)?.into(),
            allowed_tokens: request.allowed_token_ids.map(|ids| read_allowed_tokens(&ids, context)).transpose()?,
            bad_words: read_bad_words(&request.bad_words, context)?.into(),
            bans: Vec::new(),
            adaptive: request.adaptive_sampling,
            greedy_threshold: request.greedy_threshold,
            logprobs_mode: request.logprobs_mode,
            masks: request.return_sampling_mask.then_some(MaskLogprobs::Selected),
            mask_count: MaskCount::new(&context.mask_limits),
        };
        context.limits.bias_entries.check("banned_token_ids", request.banned_token_ids.len())?;
        context.check_ids("banned_token_ids", &request.banned_token_ids)?;
        params.ban(Stage::BannedTokenIds, &request.banned_token_ids);
        if request.ban_eos_token {
            params.ban(Stage::BanEosToken, &context.eos_token_ids);
        }
        if params.thinking_token_budget.is_some() {
            phases.require(Phase::Thinking, "thinking_token_budget")?;
        }
        if params.min_thinking_tokens > 0 {
            phases.require(Phase::Thinking, "min_thinking_tokens")?;
        }
        if context.force_greedy {
            (params.schedule, params.logit_bias, params.adaptive) = (Schedule::greedy().into(), Arc::default(), false);
        }
        Ok(params)
    }

    /// Gives an item of a batch a seed of its own, below 2^53, unless the client gave a seed.
    pub fn reseed_for_batch_item(&mut self, index: usize) {
        if !self.has_explicit_seed {
            self.seed = (Noise::new(self.seed, index, 0).key() >> 11).into();
        }
    }

    /// The settings at a position to which no rule of the schedule applies.
    pub fn unscheduled_settings(&self) -> impl Serialize {
        &self.schedule.base
    }

    /// Asks for the logprobs of these tokens at every position. Errors name `field`.
    pub fn set_logprob_token_ids(&mut self, field: &str, ids: Vec<u32>) -> Result<(), FieldError> {
        self.context.limits.labels.check(field, ids.len())?;
        self.context.check_ids(field, &ids)?;
        self.logprob_token_ids = ids.into();
        Ok(())
    }

    /// Makes these tokens end the output too.
    pub fn add_stop_tokens(&mut self, ids: &[u32]) {
        self.stop_token_ids = BTreeSet::from_iter(self.stop_token_ids.iter().chain(ids).copied()).into_iter().collect();
    }

    /// Prevents these tokens from being generated. Traces and errors name `stage` as the cause.
    pub fn ban(&mut self, stage: Stage, ids: &[u32]) {
        self.bans.extend((!ids.is_empty()).then(|| (stage, ids.into())));
    }

    /// Whether the token is a stop token, or an EOS token that is not ignored.
    pub fn is_stop_token(&self, id: u32) -> bool {
        self.stop_token_ids.binary_search(&id).is_ok() || (!self.ignore_eos && self.context.eos_token_ids.contains(&id))
    }

    /// Whether each position needs the log-sum-exp and the entropy of its raw logits.
    pub fn needs_summary(&self) -> bool {
        self.trace || self.adaptive || self.returns_logprobs(LogprobsMode::Raw)
    }

    pub(super) fn returns_logprobs(&self, mode: LogprobsMode) -> bool {
        self.logprobs.is_some() && self.logprobs_mode.unwrap_or(LogprobsMode::Raw) == mode
    }

    pub(super) fn bias_of(&self, id: u32) -> f64 {
        self.logit_bias.binary_search_by_key(&id, |&(id, _)| id).map_or(0.0, |index| self.logit_bias[index].1)
    }
}

fn read_logit_bias(entries: BTreeMap<String, f64>, context: &SamplingContext) -> Result<Vec<(u32, f64)>, FieldError> {
    const FIELD: &str = "logit_bias";
    context.limits.bias_entries.check(FIELD, entries.len())?;
    let mut biases = BTreeMap::new();
    for (key, bias) in entries {
        let id = key.parse().map_err(|_| FieldError::new(FIELD, format!("the key {key:?} is not a token id")))?;
        context.check_ids(FIELD, &[id])?;
        if !(-100.0..=100.0).contains(&bias) {
            return Err(FieldError::new(FIELD, format!("the bias of {id} must be from -100 to 100, not {bias}")));
        }
        biases.insert(id, bias);
    }
    Ok(biases.into_iter().collect())
}

fn read_allowed_tokens(ids: &[u32], context: &SamplingContext) -> Result<Arc<SimpleVob>, FieldError> {
    const FIELD: &str = "allowed_token_ids";
    context.check_ids(FIELD, ids)?;
    let mut allowed = context.token_set();
    ids.iter().filter(|&&id| !context.tokenizer.bytes(id).is_empty()).for_each(|&id| allowed.allow_token(id));
    if allowed.is_zero() {
        return Err(FieldError::new(FIELD, "must hold at least one id that the tokenizer has"));
    }
    Ok(Arc::new(allowed))
}

/// Tokenizes each word as it is written, without its leading spaces, and with one leading space.
fn read_bad_words(words: &[String], context: &SamplingContext) -> Result<Vec<Vec<u32>>, FieldError> {
    const FIELD: &str = "bad_words";
    context.limits.bad_words.check(FIELD, words.len())?;
    if words.iter().any(|word| !(1..=256).contains(&word.len())) {
        return Err(FieldError::new(FIELD, "must be strings of 1 to 256 bytes"));
    }
    let mut sequences = BTreeSet::new();
    for word in words {
        let bare = Some(word.trim_start_matches(' ')).filter(|bare| !bare.is_empty()).unwrap_or(word);
        for variant in [word, bare, &format!(" {bare}")] {
            sequences.insert(context.tokenizer.encode(variant, false).map_err(|error| FieldError::new(FIELD, error))?);
        }
    }
    Ok(sequences.into_iter().collect())
}
