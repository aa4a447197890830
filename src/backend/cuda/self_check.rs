//! The start-up check: runs every kernel on a small input, and compares it with the portable back end on the CPU.

use anyhow::{Context, Result, ensure};

use super::gpu::KernelConfig;
use crate::backend::conformance::{self, ensure_close};
use crate::backend::encoding::{Encoding, Scheme};
use crate::backend::{
    AttentionShape, Backend, DeltaShape, ExpertsShape, HalfType, Isa, LogitsHints, Noise, Query, Window,
};

/// `backends` are two CUDA back ends: the first uses cuBLAS, and the second the custom matmul.
pub fn run(mut backends: [impl Backend; 2], config: KernelConfig, isa: Isa) -> Result<()> {
    let KernelConfig { attention, delta, experts, half_type } = config;
    let mut portable = conformance::portable(isa);
    let (float, q8_0) = (Encoding::Float(half_type.dtype()), Encoding::Quantized(Scheme::Q8_0));
    // Each row count selects a different tile size of the custom matmul. Seed 0 has GeGLU, scales and a post-norm.
    for (seed, rows) in [(2, 260), (1, 40), (0, 3)] {
        let tokens: Vec<u32> = (0..rows).map(|row| row % 40).collect();
        let expected = conformance::mlp(&mut portable, seed, [70, 50, 9], &tokens, &[float])?;
        // q8_0 is about as precise as bf16, so it gets the same tolerance.
        for (index, encoding, tolerance) in [(0, float, half_type), (1, float, half_type), (1, q8_0, HalfType::Bf16)] {
            let rows = conformance::mlp(&mut backends[index], seed, [70, 50, 9], &tokens, &[encoding])?;
            ensure_close(tolerance, &rows, &expected).context("the linear layers disagree")?;
        }
    }
    let ([cuda, ..], shape) = (&mut backends, AttentionShape { layers: 2, ..attention });
    for (seed, window) in [(0, Window::Full), (1, Window::Sliding(40))] {
        let expected = conformance::attention(&mut portable, seed, shape, window, &[131, 5], 130)?;
        ensure_close(half_type, &conformance::attention(cuda, seed, shape, window, &[131, 5], 130)?, &expected)
            .context("the attention disagrees")?;
    }
    if let Some(shape) = experts {
        check_experts(cuda, shape, half_type, isa).context("the experts disagree")?;
    }
    if let Some(shape) = delta.map(|delta| DeltaShape { layers: 2, ..delta }) {
        let expected = conformance::gated_delta(&mut portable, 0, shape, &[21, 2], 19)?;
        ensure_close(half_type, &conformance::gated_delta(cuda, 0, shape, &[21, 2], 19)?, &expected)
            .context("the gated delta layers disagree")?;
    }
    check_logits_reduction(cuda, 0, 3000).context("the shortlists disagree")
}

/// Checks a small layer that routes as the model does. The kernels are the same for all sizes.
fn check_experts(cuda: &mut impl Backend, model: ExpertsShape, half_type: HalfType, isa: Isa) -> Result<()> {
    let shared_intermediate_size = model.shared_intermediate_size.map(|_| 20);
    let shape = ExpertsShape {
        num_experts: 4,
        top_k: 2,
        hidden_size: 64,
        intermediate_size: 32,
        shared_intermediate_size,
        ..model
    };
    // Both encodings occur in both projections. q8_0 is about as precise as bf16, and sets the tolerance.
    let (float, q8_0) = (Encoding::Float(half_type.dtype()), Encoding::Quantized(Scheme::Q8_0));
    let encodings = [q8_0, q8_0, float, float, float, q8_0];
    // Each row count selects a different tile size.
    for rows in [70, 20, 3] {
        let tokens: Vec<u32> = (0..rows).map(|row| row % 40).collect();
        let expected = conformance::experts(&mut conformance::portable(isa), 0, shape, &tokens, &encodings)?;
        let (rows, routes) = conformance::experts(cuda, 0, shape, &tokens, &encodings)?;
        ensure!(routes == expected.1, "in the routes");
        ensure_close(HalfType::Bf16, &rows, &expected.0)?;
    }
    Ok(())
}

/// Compares the GPU's reductions of random rows of logits with the host's reductions of the same rows.
pub fn check_logits_reduction<B: Backend>(cuda: &mut B, seed: u64, width: usize) -> Result<()> {
    let mut random = conformance::Random::new(seed);
    let table = cuda.load_embedding(&random.tensor(&[4, 16]))?;
    let (norm, head) = (cuda.load_norm(&random.tensor(&[16]), 1e-5)?, cuda.load_head(&random.tensor(&[width, 16]))?);
    let [mut residual, mut normed] = Default::default();
    let (num_valid_ids, temperature) = (width - 7, 1.5);
    let hints = LogitsHints { num_valid_ids, temperature, needs_mass: true, noise: None, requested_ids: vec![1, 5] };
    let noise = |row| Some(Noise::new(seed.into(), row, 0));
    let queries = [0, 3].map(|row| Query { row, hints: LogitsHints { noise: noise(row), ..hints.clone() } });
    // Reusing the buffers repeats the same launches, so the second run, which is checked, replays a CUDA graph.
    let mut prepare = |cuda: &B, tokens: [u32; 4], normed: &mut _| {
        cuda.embed(&table, &tokens, 1.0, &mut residual)?;
        cuda.add_norm(&mut residual, None, &norm, normed)
    };
    prepare(cuda, [3, 2, 1, 0], &mut normed)?;
    let reversed = cuda.head(&normed, &head, &queries)?[1].logits().to_vec();
    prepare(cuda, [0, 1, 2, 3], &mut normed)?;
    let device_logits = cuda.head(&normed, &head, &queries)?;
    ensure!(device_logits[0].logits() == reversed, "in a graph");
    for (device, query) in device_logits.into_iter().zip(&queries) {
        let shortlist = device.shortlist(1, 1).context("a logit is not finite")?.candidates;
        let (max_logit, requested) = (shortlist[0].logit, [1, 5].map(|id| device.logit(id)));
        let host = device.with_logits(device.logits());
        let expected = host.shortlist(shortlist.len(), shortlist.len());
        ensure!(expected.is_some_and(|list| list.candidates == shortlist), "in the best tokens");
        ensure!(requested == [1, 5].map(|id| host.logit(id)), "in the requested logits");
        let (ours, theirs) = (device.summary(max_logit), host.summary(max_logit));
        let mass = host.with_logits(&host.logits()[..num_valid_ids]).mass(max_logit, temperature as f32, f32::MIN);
        let mass_ratio = device.device_mass(max_logit, temperature).unwrap_or(0.0) / mass;
        let errors = [ours.log_sum_exp - theirs.log_sum_exp, ours.entropy - theirs.entropy, mass_ratio - 1.0];
        ensure!(errors.iter().all(|error| error.abs() < 1e-4), "in the sums");

        let (contenders, noise) = device.contenders(temperature).zip(query.hints.noise).context("in the draw")?;
        let others =
            (0..num_valid_ids as u32).filter(|&id| contenders.candidates.iter().all(|candidate| candidate.id != id));
        let bound = others
            .map(|id| f64::from(host.logit(id) - max_logit) / temperature + noise.gumbel(id))
            .fold(f64::MIN, f64::max);
        ensure!((bound - f64::from(contenders.bound)).abs() < 1e-4, "in the noise");
    }
    Ok(())
}
