//! Measures this CPU's peak arithmetic and memory bandwidth: the roofline that the kernels are compared with.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use bytemuck::Zeroable;

use super::memory::MappedLines;
use crate::backend::simd::{
    CacheLine, Dot, HalfType, Int8Dot, IntVector, IntegerKernel, Isa, Kernel, LANES, Target, Vector, prefetch_l1,
    prefetch_l2,
};
use crate::backend::thread_pool::ThreadPool;

const ROUNDS: usize = 7;

/// Returns the shortest time of several runs, in seconds.
fn best_time(work: impl Fn()) -> f64 {
    let time = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..ROUNDS).map(time).fold(f64::INFINITY, f64::min)
}

/// Measures the floating-point operations per second of all threads, with all operands in registers.
pub fn peak_flops(isa: Isa, pool: &ThreadPool) -> f64 {
    const STEPS: usize = 10_000_000;
    let target = Target { isa, format: HalfType::Bf16 };
    let seconds = best_time(|| pool.run(pool.threads(), |_| _ = black_box(target.run(FloatOps(STEPS)))));
    (pool.threads() * target.run(FloatOps(1)).0 * STEPS) as f64 / seconds
}

/// Measures the int8 operations per second of all threads. `IS_LOW_BIT` selects the instructions for weights of at most
/// 6 bits.
pub fn peak_int8_ops<const IS_LOW_BIT: bool>(isa: Isa, pool: &ThreadPool) -> f64 {
    const PRODUCTS: usize = 60_000_000;
    let seconds = best_time(|| pool.run(pool.threads(), |_| isa.run_integers(Int8Ops::<IS_LOW_BIT>(PRODUCTS))));
    (pool.threads() * PRODUCTS * LANES * 8) as f64 / seconds
}

struct Int8Ops<const IS_LOW_BIT: bool>(usize);

impl<const IS_LOW_BIT: bool> Int8Ops<IS_LOW_BIT> {
    #[inline(always)]
    fn with_sums<I: Int8Dot, const SUMS: usize>(self) {
        let (weights, mut sums) = (IntVector::load(&black_box(CacheLine::zeroed())), [I::init_sums(0); SUMS]);
        let prepared = I::prepare(weights);
        let activations = black_box([1; 32]);
        for step in 0..self.0 / SUMS {
            for at in 0..SUMS {
                let quad = activations[step % 8 + at];
                sums[at] =
                    if IS_LOW_BIT { I::dot_low_bit(sums[at], weights, quad) } else { I::dot(sums[at], prepared, quad) };
            }
        }
        for sum in sums {
            black_box(sum.line());
        }
    }
}

impl<const IS_LOW_BIT: bool> IntegerKernel for Int8Ops<IS_LOW_BIT> {
    /// Uses enough accumulators to hide an instruction's latency, but no more than fit in the registers.
    #[inline(always)]
    fn run<I: Int8Dot>(self) {
        if I::Vector::REGISTERS > 16 { self.with_sums::<I, 20>() } else { self.with_sums::<I, 6>() }
    }
}

/// Measures the bytes per second that all threads read from memory, with the best stream count and prefetch level.
pub fn bandwidth(isa: Isa, pool: &ThreadPool) -> Result<f64> {
    let mut lines = MappedLines::zeroed(1 << 24)?;
    lines.fill(CacheLine([1; 2 * LANES]));
    let parts: Vec<_> = lines.chunks(lines.len().div_ceil(pool.threads())).collect();
    let time = |streams, to_l1| {
        let sum = |part| ReadMemory { lines: parts[part], streams, to_l1 };
        best_time(|| pool.run(parts.len(), |part| _ = black_box(isa.run(sum(part)))))
    };
    let times = [1, 2, 4, 8].map(|streams| time(streams, false).min(time(streams, true)));
    Ok(size_of_val(&lines[..]) as f64 / times.into_iter().fold(f64::INFINITY, f64::min))
}

struct FloatOps(usize);

impl FloatOps {
    /// Returns the operations per step, and a result that keeps the compiler from removing the work.
    #[inline(always)]
    fn tile<D: Dot, const R: usize, const P: usize>(self) -> (usize, f32) {
        let (pair, line) = black_box((D::Pair::zeroed(), CacheLine::zeroed()));
        let mut sums = [[D::Vector::splat(0.0); P]; R];
        for sum in sums.as_flattened_mut() {
            *sum = D::Vector::splat(black_box(0.0));
        }
        for _ in 0..self.0 {
            D::fma(&mut sums, [&pair; R], [&line; P]);
        }
        let mut total = D::Vector::splat(0.0);
        for sum in sums.as_flattened() {
            total = total.add(*sum);
        }
        (R * P * LANES * 4, total.reduce_sum())
    }
}

impl Kernel for FloatOps {
    type Output = (usize, f32);

    #[inline(always)]
    fn run<D: Dot>(self) -> (usize, f32) {
        if D::Vector::REGISTERS > 16 { self.tile::<D, 5, 4>() } else { self.tile::<D, 5, 1>() }
    }
}

struct ReadMemory<'a> {
    lines: &'a [CacheLine],
    streams: usize,
    to_l1: bool,
}

impl Kernel for ReadMemory<'_> {
    type Output = f32;

    #[inline(always)]
    fn run<D: Dot>(self) -> f32 {
        let length = self.lines.len() / self.streams;
        let mut largest = D::Vector::splat(0.0);
        for at in 0..length {
            for stream in 0..self.streams {
                let line = &self.lines[stream * length + at];
                let ahead = std::ptr::from_ref(line).wrapping_add(32).cast();
                if self.to_l1 {
                    prefetch_l1(ahead)
                } else {
                    prefetch_l2(ahead)
                }
                largest = largest.max(D::Vector::widen_bf16(line, 1));
            }
        }
        largest.reduce_sum()
    }
}
