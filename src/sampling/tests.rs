use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use strum::VariantArray;

use super::gumbel::GumbelMax;
use super::logprobs::Distribution;
use super::penalties::Penalties;
use super::processed_logits::ProcessedLogits;
use super::token_mask::TokenMask;
use super::truncation::{Mirostat, Truncation};
use super::*;
use crate::backend::{Candidate, Isa, LogitsRow, Noise, Reductions};
use crate::fields::Fields;
use crate::text::Tokenizer;

/// More tokens than the pipeline ever sorts.
const NUM_VALID_IDS: usize = 1500;
const VOCAB_SIZE: usize = NUM_VALID_IDS + 7;
/// The id of a colon, which is a DRY sequence breaker. The tests' histories consist of the first few ids.
const BREAKER: u32 = 3;

static CONTEXT: LazyLock<Arc<SamplingContext>> = LazyLock::new(|| {
    let vocab: serde_json::Map<_, _> = (0..NUM_VALID_IDS as u32)
        .map(|id| (if id == BREAKER { ":".into() } else { format!("t{id}") }, id.into()))
        .collect();
    let decoder = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
    let file = json!({ "decoder": decoder, "model": { "type": "BPE", "vocab": vocab, "merges": [] } });
    Arc::new(SamplingContext::new(
        Arc::new(Tokenizer::from_json(file.to_string().as_bytes()).unwrap()),
        VOCAB_SIZE,
        Vec::new(),
    ))
});

fn params(request: &Value, logprobs: Option<usize>) -> Arc<SamplingParams> {
    let mut fields: Fields = serde_json::from_value(request.clone()).unwrap();
    let mut params = SamplingParams::take(&mut fields, &CONTEXT).unwrap();
    params.logprobs = logprobs;
    fields.finish().unwrap();
    Arc::new(params)
}

/// Returns logits that are peaked or flat, with or without ties and minus infinities. The tokens that occur in
/// histories are among the most likely.
fn random_row(random: &mut StdRng) -> Vec<f32> {
    let (spread, step, masked_share) = (
        *[0.3, 3.0, 12.0].choose(random).unwrap(),
        *[0.0, 0.0, 1.0].choose(random).unwrap(),
        *[0.0, 0.0, 0.5, 0.97].choose(random).unwrap(),
    );
    let logit = |id: usize| {
        let value: f32 = spread
            * (random.random::<f32>() + random.random::<f32>() + random.random::<f32>()
                - if id < 6 { 0.5 } else { 1.5 });
        if random.random_bool(masked_share) {
            f32::NEG_INFINITY
        } else if step > 0.0 {
            value.round()
        } else {
            value
        }
    };
    (0..VOCAB_SIZE).map(logit).collect()
}

fn random_request(random: &mut StdRng, has_llama_stages: bool) -> Value {
    let options = json!({
        "temperature": [0, 0.05, 0.7, 2], "top_k": [1, 2, 20, 200, 1100, 9999], "top_p": [0, 0.31, 0.83, 0.9931],
        "min_p": [0.001, 0.2, 1], "top_n_sigma": [0.7, 3.1], "repetition_penalty": [0.5, 1.25],
        "presence_penalty": [-1.5, 0.5], "frequency_penalty": [-0.25, 0.25], "repetition_penalty_window": [1, 7],
        "lz_penalty": [0.125], "dry_multiplier": [0.5], "dry_base": [1, 1.5], "dry_allowed_length": [1, 3],
        "logit_bias": [{ "0": -100, "1400": 4 }, { "2": 0.5, "900": 100, "1503": 100 }],
        "allowed_token_ids": [
            [1], [0, 2, 700, 1503], Vec::from_iter((0..NUM_VALID_IDS).step_by(2)),
            Vec::from_iter(2..NUM_VALID_IDS - 99),
        ],
    });
    let llama_options = json!({
        "typical_p": [0.05, 0.53, 0.97], "top_a": [0.1, 0.9], "xtc_probability": [1], "xtc_threshold": [0.002, 0.03],
        "dynatemp_range": [0.4, 1.5], "dynatemp_exponent": [0.5, 2], "temperature_last": [true], "mirostat": [0, 0, 2],
        "mirostat_tau": [1, 3], "dry_window": [4, 9],
    });
    let mut request = json!({ "seed": random.random::<u32>(), "logprobs_mode": "processed" });
    for (name, values) in [options, llama_options]
        .iter()
        .take(1 + usize::from(has_llama_stages))
        .flat_map(|options| options.as_object().unwrap())
    {
        if random.random_bool(0.3) {
            request[name] = values.as_array().unwrap().choose(random).unwrap().clone();
        }
    }
    request
}

#[test]
fn survivors_probabilities_and_draws_match_the_reference_at_every_shortlist_width() {
    let mut random = StdRng::seed_from_u64(1);
    let isas: Vec<_> = Isa::present().collect();
    let (mut compared, mut wide) = (0, 0);
    for case in 0..5000 {
        let (row, request) = (random_row(&mut random), random_request(&mut random, case >= 2500));
        let (alphabet, prompt_length) = (random.random_range(2..6), random.random_range(1..12));
        let length = prompt_length + if case % 50 == 0 { 300 } else { random.random_range(0..25) };
        let tokens: Vec<u32> = (0..length).map(|_| random.random_range(0..alphabet)).collect();
        let (prompt, output) = tokens.split_at(prompt_length);
        let plain = LogitsRow::new(&row, isas[case % isas.len()]);
        let sample_row = |row, width, logprobs| {
            let mut sampler = Sampler::new(params(&request, logprobs), 0, prompt.to_vec().into());
            (sampler.tokens, sampler.forced_width) = (Arc::new(tokens.clone()), width);
            sampler.sample(row, None).ok().flatten().map(|token| (token.id, token.logprobs))
        };
        let sample = |width, logprobs| sample_row(plain, width, logprobs);
        let chosen = sample(None, Some(1));
        for width in [1, 8, 128, VOCAB_SIZE] {
            assert_eq!(sample(Some(width), Some(1)), chosen, "case {case}, width {width}: {request}");
        }
        let reductions = Reductions::of(plain, true);
        let reduced = plain.with_reductions(reductions.as_ref());
        assert_eq!(sample_row(reduced, None, Some(1)), chosen, "case {case}, reduced ahead: {request}");
        let bits = |row: LogitsRow| {
            let top = row.shortlist(case % 300, 1)?;
            let summary = row.summary(top.candidates.first()?.logit);
            Some((top.candidates, top.is_complete, summary.log_sum_exp.to_bits(), summary.entropy.to_bits()))
        };
        assert_eq!(bits(reduced), bits(plain), "case {case}");

        let Some(expected) = reference::distribution(&row, NUM_VALID_IDS, &request, prompt, output, |id| id == BREAKER)
        else {
            continue;
        };
        let Some((id, Some(logprobs))) = sample(None, Some(VOCAB_SIZE)) else {
            assert!(expected.is_empty(), "case {case}: {request}");
            continue;
        };
        assert_eq!(
            logprobs.top.iter().map(|entry| entry.id).collect::<Vec<_>>(),
            expected.iter().map(|entry| entry.0).collect::<Vec<_>>(),
            "case {case}: {request}"
        );
        // A dynamic temperature has the rounding of the entropy, which is summed in f32.
        let tolerance = if request.get("dynatemp_range").is_some() { 2e-5 } else { 2e-6 };
        assert!(
            logprobs
                .top
                .iter()
                .zip(&expected)
                .all(|(ours, reference)| (f64::from(ours.logprob).exp() - reference.1).abs() < tolerance),
            "case {case}"
        );
        let noise = Noise::new(request["seed"].as_i64().unwrap().into(), 0, tokens.len());
        let score = |&(id, probability): &(u32, f64)| probability.ln() + noise.gumbel(id);
        assert_eq!(
            Some(id),
            expected.iter().max_by(|a, b| score(a).total_cmp(&score(b))).map(|entry| entry.0),
            "case {case}"
        );
        assert_eq!(chosen.map(|(id, _)| id), Some(id));
        compared += 1;
        wide += usize::from(request.get("top_p").is_some() && expected.len() > processed_logits::MAX_SORTED);
    }
    assert!(compared > 4400 && wide > 10, "{compared} compared, {wide} wide nuclei");
}

#[test]
fn a_candidates_changes_add_up_to_its_final_logit_and_match_the_reference_stage_by_stage() {
    /// The field that turns each stage on. XTC and the temperature have others too.
    fn field(stage: Stage) -> &'static str {
        match stage {
            Stage::Dry => "dry_multiplier",
            Stage::Xtc => "xtc_probability",
            _ => stage.name(),
        }
    }
    let mut random = StdRng::seed_from_u64(2);
    let (mut changers, mut removers, mut unlisted) = (BTreeSet::new(), BTreeSet::new(), 0);
    for case in 0..1500 {
        let (row, request) = (random_row(&mut random), random_request(&mut random, case % 2 == 0));
        let tokens: Vec<u32> = (0..random.random_range(2..25)).map(|_| random.random_range(0..3)).collect();
        let (prompt, output) = tokens.split_at(1);
        let sample = |is_traced: bool, width| {
            let mut request = request.clone();
            request["trace"] = is_traced.into();
            let mut sampler = Sampler::new(params(&request, Some(1)), 0, prompt.to_vec().into());
            (sampler.tokens, sampler.forced_width) = (Arc::new(tokens.clone()), width);
            sampler.sample(LogitsRow::new(&row, Isa::best()), None).ok().flatten()
        };
        let Some(SampledToken { id, logprobs, trace: Some(trace), .. }) = sample(true, None) else { continue };
        let case = format!("case {case}: {request} {trace:?}");
        assert_eq!(sample(false, None).map(|token| (token.id, token.logprobs)), Some((id, logprobs.clone())), "{case}");
        assert_eq!(json!(sample(true, Some(VOCAB_SIZE)).unwrap().trace), json!(trace), "{case}");
        assert_eq!(trace.final_logprob, logprobs.unwrap().token.logprob, "{case}");
        unlisted += usize::from(trace.raw_rank > 5 && trace.final_rank > 5);

        let is_allowed = |&id: &u32| request["allowed_token_ids"].as_array().is_none_or(|ids| ids.contains(&id.into()));
        let allowed = (0..NUM_VALID_IDS as u32).filter(is_allowed).map(|id| Candidate { id, logit: row[id as usize] });
        let best_allowed = allowed.min_by(Candidate::rank).unwrap().id;
        assert!(trace.candidates.iter().any(|candidate| candidate.token.id == best_allowed), "{case}");

        let score = |id| trace.candidates.iter().find(|candidate| candidate.token.id == id).unwrap();
        let winning = score(id).final_logit + score(id).noise.unwrap_or(0.0);
        for candidate in &trace.candidates {
            let (raw, own_id) = (row[candidate.token.id as usize], candidate.token.id);
            let sum = candidate.changes.iter().fold(f64::from(raw), |sum, change| sum + f64::from(change.delta));
            let size = candidate.changes.iter().fold(raw.abs(), |size, change| size + change.delta.abs());
            assert!((sum - f64::from(candidate.final_logit)).abs() <= 1e-6 * f64::from(size), "{case}");
            let better = row.iter().zip(0..).filter(|&(&logit, id)| logit > raw || (logit == raw && id < own_id));
            assert_eq!((candidate.raw_logit, candidate.raw_rank), (raw, 1 + better.count() as u32), "{case}");
            assert!(candidate.noise.is_none_or(|noise| candidate.final_logit + noise <= winning + 1e-4), "{case}");
            changers.extend(candidate.changes.iter().map(|change| change.stage));
            removers.extend(candidate.removed_by);
        }

        // After each stage, the candidates must have the probabilities that the reference gives without the later ones.
        for (index, run) in trace.stages.iter().enumerate().filter(|(_, run)| run.stage != Stage::Tokenizer) {
            let so_far = Vec::from_iter(trace.stages[..=index].iter().map(|run| run.stage));
            let mut partial = request.clone();
            for &later in Stage::VARIANTS.iter().filter(|stage| !so_far.contains(stage)) {
                partial[field(later)] = Value::Null;
            }
            if so_far.contains(&Stage::Greedy) {
                partial["temperature"] = 0.into();
            } else if !so_far.contains(&Stage::Temperature) {
                partial["dynatemp_range"] = Value::Null;
            }
            let Some(expected) = reference::distribution(&row, NUM_VALID_IDS, &partial, prompt, output, |_| false)
            else {
                continue;
            };
            assert!(run.stage < Stage::Greedy || run.remaining as usize == expected.len(), "{run:?} in {case}");
            for candidate in &trace.candidates {
                let place = expected.iter().position(|(id, _)| *id == candidate.token.id);
                let is_removed = candidate.removed_by.is_some_and(|stage| so_far.contains(&stage));
                assert_eq!(place.is_none(), is_removed, "{run:?} in {case}");
                let Some(place) = place else { continue };
                let changes = candidate.changes.iter().filter(|change| so_far.contains(&change.stage));
                let logit = changes.fold(candidate.raw_logit, |logit, change| logit + change.delta);
                let probability = f64::from(logit - run.log_sum_exp).exp();
                assert!((probability - expected[place].1).abs() < 2e-4, "{probability} after {run:?} in {case}");
                if index + 1 == trace.stages.len() {
                    assert_eq!(candidate.final_rank, Some(place as u32 + 1), "{case}");
                    assert!(
                        (f64::from(candidate.final_logprob.unwrap()).exp() - expected[place].1).abs() < 2e-5,
                        "{case}"
                    );
                }
            }
        }
    }
    assert!(changers.len() == 7 && removers.len() >= 11 && unlisted > 50, "{changers:?} {removers:?} {unlisted}");
}

/// `scripts/make_sampler_fixtures.py` has recorded what llama.cpp's samplers leave of these rows.
#[test]
fn the_stages_leave_the_same_candidates_as_llama_cpps() {
    let cases: Vec<Value> = serde_json::from_slice(&std::fs::read("tests/fixtures/samplers.json").unwrap()).unwrap();
    assert!(cases.len() > 150);
    for case in &cases {
        let (params, mut mirostat) = (params(&case["fields"], None), Mirostat::default());
        let settings = &params.schedule.base;
        for expected in case["positions"].as_array().unwrap() {
            let mut state = expected["seed"].as_u64().unwrap() as u32;
            let mut next = || {
                state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                u64::from(state >> 14)
            };
            let spread = case["spread"].as_u64().unwrap();
            let logits =
                Vec::from_iter((0..NUM_VALID_IDS).map(|_| (spread * (next() + next() + next())) as f32 / 262_144.0));
            let (row, mask) = (LogitsRow::new(&logits, Isa::best()), TokenMask::unconstrained(&CONTEXT));
            let adjustments = Penalties {
                settings,
                bias: &[],
                tokens: &[],
                output: &[],
                is_structured: false,
                tokenizer: &CONTEXT.tokenizer,
            }
            .all();
            let processed = ProcessedLogits::new(row, &row.shortlist(1, 128).unwrap(), &mask, &adjustments);
            let (best, temperature, noise) = (processed.top_k(1)[0], settings.temperature, Noise::new(1, 0, 0));
            let truncated =
                Truncation { processed: &processed, settings, temperature, best, noise, mirostat }.run(None);
            let ids = Vec::from_iter(
                truncated
                    .survivors
                    .truncate(processed.candidates())
                    .filter(|kept| kept.logit.is_finite())
                    .map(|kept| kept.id),
            );
            assert_eq!(
                json!([ids.len(), ids.iter().sum::<u32>()]),
                json!([expected["count"], expected["id_sum"]]),
                "{case}"
            );
            let distribution =
                Distribution::processed(&truncated.survivors, &processed, truncated.best, truncated.temperature, 1);
            let top = f64::from(distribution.best(1)[0].logprob).exp();
            assert!((top - expected["top"].as_f64().unwrap()).abs() < 1e-4, "{top} in {case}");
            if let Some(id) = expected["drawn"].as_u64() {
                mirostat.update(settings, &truncated, processed.candidate(id as u32));
            }
        }
    }
}

#[test]
fn a_nucleus_that_ends_exactly_at_a_tie_takes_the_lower_ids() {
    let mut row = vec![f32::NEG_INFINITY; VOCAB_SIZE];
    row[100..110].fill(1.5);
    for (top_p, top_k) in [(0.3, 0), (0.7, 0), (0.3, 10), (0.7, 10)] {
        let params = params(&json!({ "top_p": top_p, "top_k": top_k, "logprobs_mode": "processed" }), Some(20));
        let best = Sampler::new(params, 0, vec![0].into())
            .sample(LogitsRow::new(&row, Isa::detect().unwrap()), None)
            .unwrap()
            .unwrap()
            .logprobs
            .unwrap()
            .top;
        assert!(best.iter().map(|entry| entry.id).eq(100..100 + (top_p * 10.0) as u32));
    }
}

#[test]
fn a_logit_that_is_not_finite_is_found_anywhere_in_the_row() {
    for (isa, bad) in Isa::present().flat_map(|isa| [(isa, f32::NAN), (isa, f32::INFINITY)]) {
        for at in [0, 17, 800, VOCAB_SIZE - 1] {
            let mut row = vec![0.0; VOCAB_SIZE];
            row[at] = bad;
            let outcome = Sampler::new(params(&json!({ "allowed_token_ids": [5] }), None), 0, vec![0].into())
                .sample(LogitsRow::new(&row, isa), None);
            assert!(matches!(outcome, Err(SamplingError::NotFinite)));
        }
    }
}

/// A chi-square test, which fails if the statistic is more than four standard deviations from its mean on either side.
#[track_caller]
fn assert_fits(counts: &[usize], probabilities: &[f64]) {
    let draws = counts.iter().sum::<usize>() as f64;
    let statistic: f64 =
        counts.iter().zip(probabilities).map(|(&count, p)| (count as f64 - draws * p).powi(2) / (draws * p)).sum();
    // The cube root of a chi-square over its degrees of freedom is close to normal (Wilson and Hilferty).
    let freedom = (counts.len() - 1) as f64;
    let variance = 2.0 / (9.0 * freedom);
    let deviations = ((statistic / freedom).cbrt() - 1.0 + variance) / variance.sqrt();
    assert!(deviations.abs() < 4.0, "chi-square {statistic} with {freedom} degrees of freedom");
}

#[test]
fn draws_follow_the_probabilities() {
    let row: Vec<f32> =
        (0..VOCAB_SIZE).map(|id| if id < 12 { 7.0 - 0.3 * id as f32 } else { (id % 5) as f32 / 4.0 }).collect();
    for request in [
        json!({ "seed": 1 }),
        json!({ "seed": 2, "temperature": 1.5, "top_p": 0.9 }),
        json!({ "seed": 3, "temperature": 0.7, "top_k": 9, "min_p": 0.05 }),
    ] {
        let expected = reference::distribution(&row, NUM_VALID_IDS, &request, &[0], &[], |_| false).unwrap();
        // The unlikely tokens are pooled by id, so that every cell has a large enough expected count.
        let cell = |id: u32| if id < 12 { id as usize } else { 12 + id as usize % 20 };
        let mut probabilities = vec![0.0; expected.iter().map(|(id, _)| cell(*id) + 1).max().unwrap()];
        expected.iter().for_each(|(id, probability)| probabilities[cell(*id)] += probability);
        let (mut sampler, mut counts) =
            (Sampler::new(params(&request, None), 0, vec![0].into()), vec![0; probabilities.len()]);
        (0..20_000).for_each(|_| {
            counts[cell(sampler.sample(LogitsRow::new(&row, Isa::detect().unwrap()), None).unwrap().unwrap().id)] += 1
        });
        assert_fits(&counts, &probabilities);
    }
}

#[test]
fn neighbouring_seeds_choices_and_positions_are_independent() {
    let candidates = [0, 1, 2, 3, 4, 5].map(|id| Candidate { id, logit: 0.0 });
    let draw = |[seed, choice, position]: [i64; 3]| {
        GumbelMax {
            noise: Noise::new(seed.into(), choice as usize, position as usize),
            temperature: 1.0,
            best: candidates[0],
        }
        .argmax(candidates.into_iter())
        .id as usize
    };
    for step in [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, -1, 0], [1, 0, -1], [0, 1, -1]] {
        let mut counts = [0; 36];
        for trial in 0..27_000 {
            let here = [trial % 30, trial / 30 % 30, trial / 900].map(|coordinate| 1 + 3 * coordinate);
            counts[6 * draw(here) + draw([0, 1, 2].map(|axis| here[axis] + step[axis]))] += 1;
        }
        assert_fits(&counts, &[1.0 / 36.0; 36]);
    }
}

#[test]
fn a_mask_task_changes_no_token_whether_it_is_in_time_late_or_never_runs() {
    let sample = |timing: usize| {
        let mut fields: Fields =
            serde_json::from_value(json!({ "seed": 1, "guided_regex": "(t[0-9]{1,3}:){6}" })).unwrap();
        let mut params = SamplingParams::take(&mut fields, &CONTEXT).unwrap();
        let source = grammar::Source::take(&mut fields, &CONTEXT.limits).unwrap().unwrap();
        params.grammar =
            Some(grammar::Compiler::without_sandbox(CONTEXT.clone()).for_request(None).compile(&source).unwrap());
        let (mut sampler, mut tasks) = (Sampler::new(Arc::new(params), 0, Arc::new(vec![0])), 0);
        for _ in 0..12 {
            let mut task = sampler.mask_task();
            tasks += task.iter().len();
            task.take_if(|_| timing == 0).into_iter().for_each(grammar::MaskTask::run);
            sampler.sample(LogitsRow::new(&[0.0; VOCAB_SIZE], Isa::best()), None).unwrap().unwrap();
            task.take_if(|_| timing == 1).into_iter().for_each(grammar::MaskTask::run);
        }
        assert_eq!(tasks, 11);
        sampler.output().to_vec()
    };
    let [in_time, late, never] = [0, 1, 2].map(sample);
    let fits = |ids: &[u32]| ids[0] < 1000 && ids[0] != BREAKER && ids[1] == BREAKER;
    assert!(never.chunks(2).all(fits) && in_time == never && late == never, "{in_time:?} {late:?} {never:?}");
}
