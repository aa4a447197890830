//! The sampler, which runs the stages of the pipeline in order for one token at a time.

use std::sync::Arc;

use super::adaptive::Adaptation;
use super::constraints::token_mask;
use super::grammar::MaskTask;
use super::grammar_state::GrammarState;
use super::gumbel::GumbelMax;
use super::logprobs::Distribution;
use super::penalties::{LogitAdjustments, Penalties};
use super::phase_tracker::PhaseTracker;
use super::processed_logits::{MAX_SORTED, ProcessedLogits};
use super::settings::{MIN_TEMPERATURE, Settings};
use super::stage::Stage;
use super::token_mask::TokenMask;
use super::trace::{DecidedBy, Decision, Gate, GateName, Position, StageLog, TRACE_CANDIDATES};
use super::truncation::{Cut, Mirostat, Survivors, Truncated, Truncation};
use super::{LogprobsMode, Phase, Role, SamplingError, SamplingMask, SamplingParams, TokenLogprobs, Trace};
use crate::backend::{Candidate, LogitsHints, LogitsRow, MAX_REQUESTED_IDS, Noise, Summary};

/// How many top tokens the back end shortlists when the number that will matter is unknown.
const SHORTLIST_WIDTH: usize = 128;

/// Appends a token. A full list grows by an eighth instead of doubling, since it may hold a long prompt.
pub fn push_token(tokens: &mut Vec<u32>, id: u32) {
    if tokens.len() == tokens.capacity() {
        tokens.reserve_exact(tokens.len() / 8 + 32);
    }
    tokens.push(id);
}

/// The temperature at which a position will need the softmax denominator of its row. It is 1 for the logprobs of a
/// greedy position, and for a top-p that comes before the temperature.
fn hinted_temperature(settings: &Settings) -> f64 {
    let is_unscaled = settings.temperature < MIN_TEMPERATURE || (settings.temperature_last && settings.top_p < 1.0);
    if is_unscaled { 1.0 } else { settings.temperature }
}

/// A generated token, with the reports that its request asked for.
pub struct SampledToken {
    pub id: u32,
    pub role: Role,
    /// How many bytes at the end of the output may be the start of a thinking tag.
    pub partial_thinking_tag: usize,
    pub logprobs: Option<TokenLogprobs>,
    pub trace: Option<Box<Trace>>,
    pub mask: Option<SamplingMask>,
    /// Whether the grammar accepts no further token after this one.
    pub completes_grammar: bool,
}

/// Samples the tokens of one choice. Its state advances only when a token is emitted, so a rejected draft token needs
/// no rollback.
pub struct Sampler {
    params: Arc<SamplingParams>,
    /// The choice's index in the response.
    choice: usize,
    /// The prompt and the output. The choices of a prompt share this list until they generate their first token.
    pub(super) tokens: Arc<Vec<u32>>,
    prompt_length: usize,
    phase: PhaseTracker,
    grammar: GrammarState,
    /// How many consecutive positions, up to the latest, had low entropy. Adaptive sampling uses this.
    low_entropy_run: usize,
    mirostat: Mirostat,
    /// Tests set the shortlist's width here, to check that no result depends on it.
    pub(super) forced_width: Option<usize>,
}

impl Sampler {
    pub fn new(params: Arc<SamplingParams>, choice: usize, prompt: Arc<Vec<u32>>) -> Self {
        Self {
            phase: params.starting_phase(&prompt),
            grammar: GrammarState::default(),
            prompt_length: prompt.len(),
            tokens: prompt,
            low_entropy_run: 0,
            mirostat: Mirostat::default(),
            forced_width: None,
            params,
            choice,
        }
    }

    /// Returns the sampler for another choice of the same prompt. `self` must not have sampled a token yet.
    pub fn fork(&self, choice: usize) -> Self {
        Self {
            params: Arc::clone(&self.params),
            tokens: Arc::clone(&self.tokens),
            grammar: GrammarState::default(),
            choice,
            ..*self
        }
    }

    /// Whether sampling may have to compute a grammar's token mask, which can take arbitrarily long.
    pub fn has_grammar(&self) -> bool {
        self.params.grammar.is_some()
    }

    /// The prompt and the output.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn output(&self) -> &[u32] {
        &self.tokens[self.prompt_length..]
    }

    /// Appends a token that was given, and not sampled. No token may be sampled afterwards.
    pub fn push_given(&mut self, id: u32) {
        push_token(Arc::make_mut(&mut self.tokens), id);
    }

    /// Predicts which reductions of its logits the position `ahead` tokens after the next will need, so that a GPU can
    /// compute them. The prediction is wrong if a token before it changes the phase; see [`Sampler::can_use`].
    pub fn hints(&self, ahead: usize) -> LogitsHints {
        let params = &self.params;
        let settings = params.schedule.resolve(self.output().len(), &self.phase, ahead);
        let raises_logits =
            settings.repetition_penalty < 1.0 || settings.presence_penalty < 0.0 || settings.frequency_penalty < 0.0;
        let short_allow_list = params.allowed_tokens.as_ref().filter(|allowed| allowed.num_set() <= MAX_REQUESTED_IDS);
        let mut requested_ids: Vec<u32> = match short_allow_list {
            Some(allowed) => allowed.to_list(),
            None if params.logit_bias.len() > 8 * MAX_REQUESTED_IDS => Vec::new(),
            None if raises_logits => self.penalties(&settings).all().raised().collect(),
            None => params.logit_bias.iter().filter(|(_, bias)| *bias > 0.0).map(|(id, _)| *id).collect(),
        };
        requested_ids.extend(&*params.logprob_token_ids);
        requested_ids.retain(|&id| (id as usize) < params.context.num_valid_ids());
        LogitsHints {
            num_valid_ids: params.context.num_valid_ids(),
            temperature: hinted_temperature(&settings),
            needs_mass: self.needs_mass(&settings),
            noise: settings.is_untruncated().then(|| self.noise(ahead)),
            requested_ids: if requested_ids.len() <= MAX_REQUESTED_IDS { requested_ids } else { Vec::new() },
        }
    }

    fn needs_mass(&self, settings: &Settings) -> bool {
        let needs_full_softmax =
            settings.temperature >= MIN_TEMPERATURE && settings.top_k().is_none() && settings.top_n_sigma == 0.0;
        self.params.returns_logprobs(LogprobsMode::Tempered)
            || (needs_full_softmax && (settings.top_p < 1.0 || self.params.returns_logprobs(LogprobsMode::Processed)))
    }

    /// Whether a row that was prepared from an earlier prediction gives the next token the bits that it would get from
    /// its own hints. Of those, only the mass can change a result. The others only save a download.
    pub fn can_use(&self, row: LogitsRow) -> bool {
        row.has_sums_for(|| {
            let settings = self.params.schedule.resolve(self.output().len(), &self.phase, 0);
            self.needs_mass(&settings).then(|| hinted_temperature(&settings))
        })
    }

    /// The work of computing the next position's grammar mask ahead of [`Sampler::sample`], if it will need one.
    pub fn mask_task(&self) -> Option<MaskTask> {
        self.grammar.mask_task(&self.params, &self.phase)
    }

    /// The Gumbel noise of the position `ahead` tokens after the next.
    pub fn noise(&self, ahead: usize) -> Noise {
        Noise::new(self.params.seed, self.choice, self.tokens.len() + ahead)
    }

    fn penalties<'a>(&'a self, settings: &'a Settings) -> Penalties<'a> {
        Penalties {
            settings,
            bias: &self.params.logit_bias,
            tokens: &self.tokens,
            output: self.output(),
            is_structured: self.in_grammar() || self.phase.phase() == Phase::ToolCall,
            tokenizer: &self.params.context.tokenizer,
        }
    }

    fn in_grammar(&self) -> bool {
        self.grammar.shapes_output(&self.params, &self.phase)
    }

    /// Samples a draft token from a drafter's logits, for the position `ahead` tokens after the next. It uses the same
    /// Gumbel noise as the target model's draw, so similar logits give the same token. Constraints are ignored.
    pub fn sample_draft(&self, row: LogitsRow, width: usize, ahead: usize) -> Option<u32> {
        let settings = self.params.schedule.resolve(self.output().len(), &self.phase, ahead);
        let (mask, adjustments) = (TokenMask::below(&self.params.context, width), self.penalties(&settings).all());
        let shortlist = row.shortlist(1, self.shortlist_width(&settings, &mask, &adjustments))?;
        let processed = ProcessedLogits::new(row, &shortlist, &mask, &adjustments);
        let (best, temperature) = (*processed.top_k(1).first()?, settings.temperature);
        if temperature < MIN_TEMPERATURE {
            return Some(best.id);
        }
        let (noise, mirostat) = (self.noise(ahead), self.mirostat);
        let truncation = Truncation { processed: &processed, settings: &settings, temperature, best, noise, mirostat };
        Some(GumbelMax::draw(noise, &truncation.run(None), &processed).id)
    }

    /// Samples and emits the next token, or returns `None` if the grammar is complete without another.
    ///
    /// `forced_token` replaces the sampled token, for synthetic acceptance or a reranker's verdict. It must not be
    /// used with a grammar.
    pub fn sample(&mut self, row: LogitsRow, forced_token: Option<u32>) -> Result<Option<SampledToken>, SamplingError> {
        let params = Arc::clone(&self.params);
        let position = self.output().len();
        let settings = params.schedule.resolve(position, &self.phase, 0);
        let mut log = params.trace.then(StageLog::default);
        let masks = log.as_mut().map(|log| &mut log.masks);
        let Some(mask) = token_mask(&params, &mut self.grammar, &self.phase, &self.tokens, position, masks)? else {
            return Ok(None);
        };
        let adjustments = self.penalties(&settings).all();

        let width = self.forced_width.unwrap_or_else(|| self.shortlist_width(&settings, &mask, &adjustments));
        let num_top = params.logprobs.unwrap_or(0).max(if params.trace { TRACE_CANDIDATES } else { 1 });
        let shortlist = row.shortlist(num_top, width).ok_or(SamplingError::NotFinite)?;
        let processed = ProcessedLogits::new(row, &shortlist, &mask, &adjustments);
        let shortlist = &shortlist.candidates;
        let best = *processed.top_k(1).first().ok_or(SamplingError::NotFinite)?;
        let prefix_token = params.output_prefix.get(position).copied();
        if let Some(id) = prefix_token.filter(|&id| !processed.candidate(id).logit.is_finite()) {
            return Err(SamplingError::PrefixExcluded { position, id });
        }
        let summary = params.needs_summary().then(|| row.summary(shortlist[0].logit));

        let mut decision = self.decide(settings.temperature, &processed, summary.zip(Some(shortlist[0])), best);
        let (noise, mirostat, temperature) = (self.noise(0), self.mirostat, decision.temperature);
        let truncation = Truncation { processed: &processed, settings: &settings, temperature, best, noise, mirostat };
        let mut cuts = log.as_mut().map(|log| &mut log.cuts);
        let mut truncated = match decision.by {
            DecidedBy::Sample => truncation.run(cuts.as_deref_mut()),
            DecidedBy::Forced => Truncated::only(best, temperature),
            DecidedBy::Greedy | DecidedBy::Gate => {
                cuts.iter_mut().for_each(|cuts| cuts.push(Cut::only(Stage::Greedy, best)));
                Truncated::only(best, temperature)
            }
        };
        let mut chosen = GumbelMax::draw(noise, &truncated, &processed);
        self.mirostat.update(&settings, &truncated, chosen);
        // Mirostat learns from the draw, and not from a token that replaces it. So if `output_prefix_ids` repeats an
        // output of the same seed, μ is the same as it was there.
        if let Some(id) = forced_token.or(prefix_token) {
            chosen = Candidate { id, logit: adjustments.adjust(id, row.logit(id)) };
            (truncated, decision.by, decision.gate) = (Truncated::only(chosen, temperature), DecidedBy::Forced, None);
            cuts.into_iter().for_each(|cuts| *cuts = vec![Cut::only(Stage::Given, chosen)]);
        } else if decision.by == DecidedBy::Sample && truncated.temperature < MIN_TEMPERATURE {
            decision.by = DecidedBy::Greedy;
        }
        let draw_temperature = if decision.by == DecidedBy::Sample { truncated.temperature } else { 1.0 };

        let raw = summary.map(|summary| Distribution::raw(shortlist, summary));
        let softmax = |survivors, best| Distribution::processed(survivors, &processed, best, draw_temperature, num_top);
        let reports_truncated = params.trace || params.returns_logprobs(LogprobsMode::Processed);
        let drawn_from = reports_truncated.then(|| softmax(&truncated.survivors, truncated.best));
        let with_raw_logit = |id| Candidate { id, logit: row.logit(id) };
        let named_ids = params.logprob_token_ids.iter().copied();
        let named = named_ids.clone().map(|id| processed.candidate(id));
        let logprobs = params.logprobs.and_then(|count| match params.logprobs_mode.unwrap_or(LogprobsMode::Raw) {
            LogprobsMode::Raw => {
                Some(raw.as_ref()?.logprobs(with_raw_logit(chosen.id), count, named_ids.map(with_raw_logit)))
            }
            LogprobsMode::Processed => {
                Some(drawn_from.as_ref()?.logprobs(chosen, count, truncated.survivors.truncate(named)))
            }
            LogprobsMode::Tempered => Some(softmax(&Survivors::All, best).logprobs(chosen, count, named)),
        });
        let trace = log.and_then(|log| {
            let position = Position {
                params: &params,
                phase: &self.phase,
                penalties: self.penalties(&settings),
                processed: &processed,
                summary: summary?,
                raw: raw.as_ref()?,
                decision,
                truncated: &truncated,
                drawn_from: drawn_from.as_ref()?,
                mirostat_mu: mirostat.mu(&settings),
                noise,
                chosen,
            };
            Some(position.explain(&log))
        });

        let reading = self.grammar.advance(&params, &self.phase, chosen.id)?;
        let role = self.phase.advance(&params.context, chosen.id, reading);
        push_token(Arc::make_mut(&mut self.tokens), chosen.id);
        let mask =
            params.masks.map(|_| SamplingMask::new(&params, truncated.survivors, &processed, chosen, draw_temperature));
        Ok(Some(SampledToken {
            id: chosen.id,
            role,
            partial_thinking_tag: self.phase.partial_thinking_tag,
            logprobs,
            trace: trace.map(|trace| Box::new(Trace { phase: role.phase(), ..trace })),
            mask: mask.transpose()?,
            completes_grammar: self.grammar.is_complete,
        }))
    }

    /// A shortlist width that is likely to decide the token without reading the full row.
    fn shortlist_width(&self, settings: &Settings, mask: &TokenMask, adjustments: &LogitAdjustments) -> usize {
        let num_candidates = match settings.top_k() {
            _ if settings.temperature < MIN_TEMPERATURE => 1,
            Some(top_k) => top_k.min(MAX_SORTED),
            None if settings.cuts_by_probability() => SHORTLIST_WIDTH,
            None => 1,
        };
        if mask.is_unconstrained() && adjustments.is_empty() {
            num_candidates
        } else {
            num_candidates + SHORTLIST_WIDTH
        }
    }

    /// Applies adaptive sampling and tests the greedy gates. `raw` has the raw row's summary and top token, and `best`
    /// is the top token of `processed`.
    fn decide(
        &mut self,
        temperature: f64,
        processed: &ProcessedLogits,
        raw: Option<(Summary, Candidate)>,
        best: Candidate,
    ) -> Decision {
        let adapted = raw.filter(|_| self.params.adaptive).and_then(|raw| self.adapt(temperature, raw, best));
        let (adaptation, adaptive_gate) =
            (adapted.map(|(adaptation, _)| adaptation), adapted.and_then(|(_, gate)| gate));
        let temperature = adaptation.map_or(temperature, |adaptation| adaptation.temperature());
        let below_threshold = || {
            let threshold = Some(self.params.greedy_threshold).filter(|&threshold| threshold > 0.0)?;
            let top = processed.mass(best, 1.0, f32::MIN).recip();
            (top < threshold).then_some(Gate {
                name: GateName::GreedyThreshold,
                top_probability: top as f32,
                threshold,
            })
        };
        let (by, gate) = match () {
            () if processed.mask.num_allowed == 1 => (DecidedBy::Forced, None),
            () if temperature < MIN_TEMPERATURE => (DecidedBy::Greedy, None),
            () if let Some(gate) = adaptive_gate.or_else(below_threshold) => (DecidedBy::Gate, Some(gate)),
            () => (DecidedBy::Sample, None),
        };
        Decision { by, gate, adaptation, temperature }
    }

    /// Returns what adaptive sampling does at this position, with its gate if that fires. At temperature 0 it only
    /// counts the run of low entropy.
    fn adapt(
        &mut self,
        temperature: f64,
        (summary, raw_best): (Summary, Candidate),
        best: Candidate,
    ) -> Option<(Adaptation, Option<Gate>)> {
        let config = &self.params.context.adaptive;
        self.low_entropy_run = if summary.entropy < config.low_entropy { self.low_entropy_run + 1 } else { 0 };
        if temperature < MIN_TEMPERATURE {
            return None;
        }
        let adaptation =
            config.adapt(temperature, self.phase.phase(), self.in_grammar(), self.low_entropy_run, self.output());
        let (top, threshold) = (libm::exp(f64::from(raw_best.logit) - summary.log_sum_exp), adaptation.threshold);
        let gate = Gate { name: GateName::AdaptiveSampling, top_probability: top as f32, threshold };
        Some((adaptation, (raw_best.id == best.id && top >= threshold).then_some(gate)))
    }
}
