//! Runs every kernel on a small input at start-up, against the portable back end on the CPU.

use anyhow::{Context, Result, ensure};

use crate::backend::conformance::{self, assert_agree};
use crate::backend::encoding::{Encoding, Scheme};
use crate::backend::{AttentionShape, Backend, DeltaShape, HalfType, Isa, LogitsHints, Noise, Query};

/// `candidates` has a back end for cuBLAS and one for our matmul.
pub fn run(
    mut candidates: [impl Backend; 2],
    shape: &AttentionShape,
    delta: Option<&DeltaShape>,
    format: HalfType,
    isa: Isa,
) -> Result<()> {
    let mut portable = conformance::portable(isa);
    let (float, q8_0) = (Encoding::Float(format.dtype()), Encoding::Quantized(Scheme::Q8_0));
    // One size for each tile of our matmul.
    for rows in [260, 40, 3] {
        let tokens: Vec<u32> = (0..rows).map(|row| row % 40).collect();
        let expected = conformance::mlp(&mut portable, 0, [70, 50, 9], &tokens, &[float])?;
        // q8_0 is about as coarse as bf16.
        for (candidate, encoding, tolerance) in [(0, float, format), (1, float, format), (1, q8_0, HalfType::Bf16)] {
            let rows = conformance::mlp(&mut candidates[candidate], 0, [70, 50, 9], &tokens, &[encoding])?;
            assert_agree(tolerance, &rows, &expected).context("the linear layers disagree")?;
        }
    }
    let ([cuda, ..], shape) = (&mut candidates, AttentionShape { layers: 2, ..*shape });
    let expected = conformance::attend(&mut portable, 0, shape, &[131, 5], 130)?;
    assert_agree(format, &conformance::attend(cuda, 0, shape, &[131, 5], 130)?, &expected)
        .context("the attention disagrees")?;
    if let Some(shape) = delta.map(|delta| DeltaShape { layers: 2, ..*delta }) {
        let expected = conformance::recur(&mut portable, 0, shape, &[21, 2], 19)?;
        assert_agree(format, &conformance::recur(cuda, 0, shape, &[21, 2], 19)?, &expected)
            .context("the gated delta layers disagree")?;
    }
    check_reports(cuda, 0, 3000).context("the shortlists disagree")
}

/// Holds what the device reports of random rows against the same rows on the host.
pub fn check_reports<B: Backend>(cuda: &mut B, seed: u64, width: usize) -> Result<()> {
    let mut random = conformance::Random::new(seed);
    let table = cuda.load_embedding(&random.tensor(&[4, 16]))?;
    let (norm, head) = (cuda.load_norm(&random.tensor(&[16]), 1e-5)?, cuda.load_head(&random.tensor(&[width, 16]))?);
    let [mut residual, mut normed] = Default::default();
    let (known, temperature) = (width - 7, 1.5);
    let hints = LogitsHints { known, temperature, mass: true, noise: None, named: vec![1, 5] };
    let noise = |row| Some(Noise::new(seed.into(), row, 0));
    let queries = [0, 3].map(|row| Query { row, needs: LogitsHints { noise: noise(row), ..hints.clone() } });
    // The same buffers make the same launches, so the rows that are checked come from a graph.
    let mut prepare = |cuda: &B, tokens: [u32; 4], normed: &mut _| {
        cuda.embed(&table, &tokens, &mut residual)?;
        cuda.add_norm(&mut residual, None, &norm, normed)
    };
    prepare(cuda, [3, 2, 1, 0], &mut normed)?;
    let reversed = cuda.head(&normed, &head, &queries)?[1].whole().to_vec();
    prepare(cuda, [0, 1, 2, 3], &mut normed)?;
    let remotes = cuda.head(&normed, &head, &queries)?;
    ensure!(remotes[0].whole() == reversed, "in a graph");
    for (remote, query) in remotes.into_iter().zip(&queries) {
        let reported = remote.shortlist(1, 1).context("a logit is not finite")?.candidates;
        let (best, named) = (reported[0].logit, [1, 5].map(|id| remote.logit(id)));
        let host = remote.with_logits(remote.whole());
        let expected = host.shortlist(reported.len(), reported.len());
        ensure!(expected.is_some_and(|list| list.candidates == reported), "in the best tokens");
        ensure!(named == [1, 5].map(|id| host.logit(id)), "in the named logits");
        let (ours, theirs) = (remote.summary(best), host.summary(best));
        let mass = host.with_logits(&host.whole()[..known]).mass(best, temperature as f32, f32::MIN);
        let mass_ratio = remote.prepared_mass(best, temperature).unwrap_or(0.0) / mass;
        let errors = [ours.log_sum_exp - theirs.log_sum_exp, ours.entropy - theirs.entropy, mass_ratio - 1.0];
        ensure!(errors.iter().all(|error| error.abs() < 1e-4), "in the sums");

        let (contenders, noise) = remote.contenders(temperature).zip(query.needs.noise).context("in the draw")?;
        let others = (0..known as u32).filter(|&id| contenders.candidates.iter().all(|candidate| candidate.id != id));
        let bound =
            others.map(|id| f64::from(host.logit(id) - best) / temperature + noise.gumbel(id)).fold(f64::MIN, f64::max);
        ensure!((bound - f64::from(contenders.bound)).abs() < 1e-4, "in the noise");
    }
    Ok(())
}
