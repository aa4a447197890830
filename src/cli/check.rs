//! `sconce check`: tests whether independent implementations give the same logprobs for a checkpoint on this machine.

use std::io::{Write, stdout};

use anyhow::{Result, ensure};
use clap::Args;

use super::options::{DEFAULT_MODEL, MODEL_HELP};
use super::reference_model::ReferenceModel;
use crate::backend::device::DeviceChoice;
use crate::backend::{Capacity, DType, PAGE_TOKENS, Plan, Query};
use crate::model::{BackendChoice, Checkpoint, DTypeChoice, Hardware, LoadOptions, ModelRunner, Quantization};

const PROMPTS: [&str; 3] = [
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick and wrote the weather in his log. \
     In forty years he had missed only one night, and nobody in the village had ever dared to ask him why.",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    return ordered[middle]\n",
    "Water boils at 100 °C. Wasser kocht bei 100 °C. 水在一百度沸腾。 12 × 12 = 144",
];
/// This many of each prompt's last tokens are fed one at a time, so that decoding from the KV cache is checked too.
const DECODE_TOKENS: usize = 8;
/// The tolerances bound the mean logprob difference, as a fraction of the logits' standard deviation.
const F32_TOLERANCE: f64 = 0.001;
const LOW_PRECISION_TOLERANCE: f64 = 0.06;

#[derive(Args)]
pub struct CheckOptions {
    #[arg(long, value_name = "MODEL", help = MODEL_HELP, default_value = DEFAULT_MODEL)]
    model: String,
    /// The branch, tag or commit of a model on the Hub [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// auto, cpu, cuda[:N], metal or vulkan[:N]
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The type of the cache and of float weights on that device
    #[arg(long, default_value = "auto")]
    dtype: DTypeChoice,
    /// Quantise the weights on that device
    #[arg(long, default_value = "none")]
    quantize: Quantization,
}

/// One row of logprobs over the vocabulary for each checked position of each prompt.
type LogprobRows = Vec<Vec<f64>>;

pub fn run(options: CheckOptions) -> Result<()> {
    let hardware = Hardware::open(options.device, None)?;
    let checkpoint = Checkpoint::open_revision(&options.model, options.revision.as_deref())?;
    anyhow::ensure!(checkpoint.generates(), "this model has no LM head, so it has no logprobs to check");
    let mut prompts = Vec::new();
    for text in PROMPTS {
        let mut ids = checkpoint.tokenizer.encode(text, true)?;
        ids.retain(|&id| (id as usize) < checkpoint.config.vocab_size);
        ids.truncate(checkpoint.config.max_context_len);
        prompts.push(ids);
    }
    let max_length = prompts.iter().map(Vec::len).max().unwrap_or(0);
    let pages = max_length.div_ceil(PAGE_TOKENS);
    let capacity = Capacity { pages, states: 1, tokens: max_length, sequences: 1, context: max_length };
    // Each model is dropped before the next one loads, to save memory.
    let run_model = |hardware: &Hardware, backend, dtype, quantization| -> Result<_> {
        let options = LoadOptions { backend, dtype, quantization, ..LoadOptions::default() };
        let (mut model, placement) = hardware.load(&checkpoint.config, checkpoint.weight_map(false)?, options)?;
        model.allocate_cache(capacity)?;
        Ok((compute_logprobs(&prompts, |tokens, position| forward(model.as_mut(), tokens, position))?, placement))
    };
    let host = Hardware::open(DeviceChoice::Cpu, Some(1))?;
    let run_reference = |quantization| run_model(&host, BackendChoice::Portable, DTypeChoice::F32, quantization);
    let (reference, placement) = run_reference(Quantization::None)?;
    writeln!(stdout(), "reference: {placement}; {} positions of {} prompts", reference.len(), prompts.len())?;

    let (served, placement) = hardware
        .run_or_fall_back(|hardware| run_model(hardware, BackendChoice::Auto, options.dtype, options.quantize))?;
    let tolerance = if placement.dtype == DType::F32 && placement.encodings.is_empty() {
        F32_TOLERANCE
    } else {
        LOW_PRECISION_TOLERANCE
    };
    // 4-bit quantisation moves the logprobs more than a bug might, so its reference uses the same quantised weights.
    let quantized_reference =
        (options.quantize == Quantization::Q4KM).then(|| run_reference(options.quantize)).transpose()?;
    let expected = quantized_reference.as_ref().map_or(&reference, |(rows, _)| rows);
    let mut agrees = compare(&placement.to_string(), &served, expected, tolerance)?;
    if let Some(feature) = ReferenceModel::missing_feature(&checkpoint.config) {
        writeln!(stdout(), "candle-transformers: skipped, since it lacks this model's {feature}")?;
    } else {
        let mut model = ReferenceModel::load(&checkpoint, max_length)?;
        let rows = compute_logprobs(&prompts, |tokens, position| model.forward(tokens, position))?;
        agrees &= compare("candle-transformers", &rows, &reference, F32_TOLERANCE)?;
    }
    ensure!(agrees, "the implementations differ too much; try another --dtype, or serve with --backend portable");
    Ok(())
}

fn forward(model: &mut dyn ModelRunner, tokens: &[u32], position: usize) -> Result<Vec<f32>> {
    let plan = Plan::single_sequence(tokens, position, 1, model.windows().len());
    model.submit(&plan)?;
    Ok(model.compute_logits(vec![Query::plain(0)])?[0].logits().to_vec())
}

/// Prefills the start of each prompt, decodes the rest, and returns the log-softmax of the logits after each call.
fn compute_logprobs(
    prompts: &[Vec<u32>],
    mut forward: impl FnMut(&[u32], usize) -> Result<Vec<f32>>,
) -> Result<LogprobRows> {
    let mut rows = Vec::new();
    for prompt in prompts {
        let mut start = 0;
        for end in prompt.len().saturating_sub(DECODE_TOKENS).max(1)..=prompt.len() {
            let logits = forward(&prompt[start..end], start)?;
            let best = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
            let log_sum_exp = best + libm::log(logits.iter().map(|&logit| libm::exp(f64::from(logit) - best)).sum());
            rows.push(logits.iter().map(|&logit| f64::from(logit) - log_sum_exp).collect());
            start = end;
        }
    }
    Ok(rows)
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

/// Prints the differences, and returns whether they are within the tolerance. A NaN counts as a failure.
fn compare(name: &str, rows: &LogprobRows, reference: &LogprobRows, tolerance: f64) -> Result<bool> {
    let std_dev = mean(reference.iter().map(|row| {
        let row_mean = mean(row.iter().copied());
        mean(row.iter().map(|logprob| libm::pow(logprob - row_mean, 2.0))).sqrt()
    }));
    let differences = || rows.iter().flatten().zip(reference.iter().flatten()).map(|(a, b)| (a - b).abs());
    let (average, max, limit) = (mean(differences()), differences().fold(0.0, f64::max), tolerance * std_dev);
    let best = |row: &[f64]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
    let top1_matches = rows.iter().zip(reference).filter(|(a, b)| best(a) == best(b)).count();
    let agrees = average <= limit;
    writeln!(
        stdout(),
        "{name}: mean logprob difference {average:.6} (limit {limit:.6}), largest {max:.6}, same best token {top1_matches}/{}: {}",
        rows.len(),
        if agrees { "ok" } else { "FAILED" }
    )?;
    Ok(agrees)
}
