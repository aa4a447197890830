//! Decides whether the vendor's BLAS library multiplies the float matrices. It may sum in another order for another
//! number of rows, so it is first probed with each of the model's shapes.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::device::{Buffer, Device, Submission};
use super::disk_cache::sha256;
use super::ops::{Blas, Cost, Op};
use super::packing::STRIP;
use super::padding::{PADDED_ROWS, ROW_MULTIPLE, pad_width};

/// Maps the `(k, n)` of each float matrix to the maximum number of rows that it is multiplied with.
pub type Shapes = BTreeMap<(usize, usize), usize>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BlasUse {
    Never,
    /// If it works and is batch-invariant.
    Probed,
    /// Even if it is not batch-invariant. If it does not work, loading fails.
    Always,
}

impl BlasUse {
    /// If the library is to be used, returns a digest of the bits that it gave.
    pub fn decide(self, device: &Arc<dyn Device>, shapes: &Shapes) -> Result<Option<String>> {
        if self == Self::Never || shapes.is_empty() {
            return Ok(None);
        }
        let (mut random, mut seen) = (StdRng::seed_from_u64(0), Vec::<f32>::new());
        for (&shape, &max_rows) in shapes {
            // The arithmetic must not depend on the memory that happens to be free, so this error is not the library's.
            let probe = Probe::new(device, &mut random, shape, max_rows)
                .context("cannot probe the BLAS library; free some memory, or choose our own matmul")?;
            match probe.run(device, self == Self::Probed) {
                Ok(sums) => seen.extend(sums),
                Err(why) if self == Self::Always => {
                    return Err(why.context("the BLAS library was asked for, but fails"));
                }
                Err(why) => {
                    tracing::info!("our own matmul serves in place of the BLAS library: {why:#}");
                    return Ok(None);
                }
            }
        }
        Ok(Some(sha256(bytemuck::cast_slice::<_, u8>(&seen))[..8].into()))
    }
}

/// A product whose input rows are all equal, and whose weights repeat one strip.
struct Probe {
    k: usize,
    n: usize,
    max_rows: usize,
    input: Buffer,
    weights: Buffer,
    output: Buffer,
    /// The host's sums for the strip.
    expected: Vec<f64>,
}

impl Probe {
    fn new(device: &Arc<dyn Device>, random: &mut StdRng, (k, n): (usize, usize), max_rows: usize) -> Result<Self> {
        let half_type = device.properties().half_type;
        let [strip, row] = [STRIP * k, k].map(|count| {
            let mut bits = vec![0; count];
            half_type.narrow(&Vec::from_iter((0..count).map(|_| random.random_range(-1.0..1.0))), &mut bits);
            bits
        });
        let product = |(&a, &b): (&u16, &u16)| f64::from(half_type.widen(a)) * f64::from(half_type.widen(b));
        Ok(Self {
            k,
            n,
            max_rows,
            input: Buffer::from_slice(device, &row.repeat(max_rows))?,
            weights: Buffer::from_slice(device, &strip.repeat(n / STRIP))?,
            output: Buffer::zeroed(device, 4 * max_rows * pad_width(n))?,
            expected: strip.chunks(k).map(|weights| weights.iter().zip(&row).map(product).sum()).collect(),
        })
    }

    /// Checks the library's sums against the host's, and returns those of a row. With `needs_invariance`, a row must
    /// also get the same bits at every padded row count, and all over the batch.
    fn run(&self, device: &Arc<dyn Device>, needs_invariance: bool) -> Result<Vec<f32>> {
        let &Self { k, n, max_rows, .. } = self;
        let [input, weights, output] = [&self.input, &self.weights, &self.output].map(Buffer::start);
        let is_right = |(sum, exact): (&f32, &f64)| (f64::from(*sum) - exact).abs() < 1e-3 * (k as f64).sqrt();
        let (zeros, mut sums, mut first) = (vec![0f32; n], vec![0f32; n], None);
        let sizes = PADDED_ROWS.into_iter().filter(|m| (ROW_MULTIPLE..=max_rows).contains(m));
        // The first size runs twice, because a device may record work that it has seen before.
        for m in [ROW_MULTIPLE].into_iter().chain(sizes.take(if needs_invariance { usize::MAX } else { 1 })) {
            let op = Op::Blas(Blas { input, weights, output, m, k, n });
            // SAFETY: the three buffers have these sizes, and outlive the wait.
            unsafe { device.submit(Submission { ops: &[op], costs: &[Cost::default()], ..Submission::default() }) }?;
            device.wait(&mut [])?;
            // An odd step reaches every tile of rows, and in turn every place within a tile.
            for row in (0..m - 1).step_by(7).chain([m - 1]) {
                self.output.read(4 * row * pad_width(n), &mut sums)?;
                self.output.write(4 * row * pad_width(n), &zeros)?;
                ensure!(sums.iter().zip(self.expected.iter().cycle()).all(is_right), "its sums are wrong");
                let is_invariant = *first.get_or_insert_with(|| sums.clone()) == sums;
                ensure!(is_invariant || !needs_invariance, "its bits depend on the batch");
            }
        }
        Ok(first.unwrap_or_default())
    }
}
