//! Quantises float weights to a scheme with integer codes, for `--quantize`.
//!
//! Below 8 bits, a search finds the scales and offsets with the lowest squared error. It runs on 16 rows at once, one
//! in each SIMD lane. It uses only correctly rounded operations, so every instruction set finds the same codes.

// Indexed loops over lanes are the form that the compiler vectorises.
#![allow(clippy::needless_range_loop)]

use std::array::from_fn;

use half::f16;

use super::{MAX_BLOCK, Offset, QuantizedRows, Scheme, Values};
use crate::backend::DType;
use crate::backend::simd::{Dot, Isa, Kernel, LANES, Lanes};

/// Quantises `values`, which are rows of `columns` weights. The scheme must have f16 scales, and either no offset or
/// one for each group.
pub fn quantize(scheme: Scheme, values: &[f32], columns: usize) -> QuantizedRows {
    let mut rows = QuantizedRows::zeroed(scheme, values.len() / columns, columns);
    Isa::best().run(Quantize { values, rows: &mut rows });
    rows
}

pub const Q8_BLOCK: usize = 32;

/// Quantises one q8_0 block, and returns its scale and its bytes. If any value is not finite, neither is the scale.
/// Fewer than 32 values are padded with zeros.
#[inline(always)]
pub fn quantize_q8_block(values: &[f32]) -> (f32, [i8; Q8_BLOCK]) {
    let block = <[f32; Q8_BLOCK]>::try_from(values).unwrap_or_else(|_| {
        let mut padded = [0.0; Q8_BLOCK];
        padded[..values.len()].copy_from_slice(values);
        padded
    });
    // Absolute values compare like their bit patterns, and NaN is then the largest.
    let mut max_bits = 0;
    for value in block {
        max_bits = max_bits.max(value.abs().to_bits() as i32);
    }
    let scale = f32::from_bits(max_bits as u32) / 127.0;
    let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
    let mut bytes = [0; Q8_BLOCK];
    for (byte, value) in bytes.iter_mut().zip(block) {
        *byte = (value * inverse + ROUNDING_BIAS).to_bits() as i8;
    }
    (scale, bytes)
}

struct Quantize<'a> {
    values: &'a [f32],
    rows: &'a mut QuantizedRows,
}

impl Kernel for Quantize<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        let Self { values, rows } = self;
        let (scheme, columns, padded) = (rows.scheme, rows.columns, rows.padded_columns());
        if scheme == Scheme::Q8_0 {
            let blocks = values.chunks(columns).flat_map(|row| row.chunks(Q8_BLOCK));
            for (block, values) in rows.blocks_mut().zip(blocks) {
                let (scale, bytes) = quantize_q8_block(values);
                block.floats[0] = f16::from_f32_const(scale).to_f32_const();
                block.codes.copy_from_slice(&bytes.map(|byte| byte as u8 ^ 128));
            }
            return;
        }
        let search = ScaleSearch::new(scheme);
        for (band, values) in values.chunks(LANES * columns).enumerate() {
            for start in (0..columns).step_by(scheme.block) {
                let mut weights = [[0.0; LANES]; MAX_BLOCK];
                for (lane, row) in values.chunks(columns).enumerate() {
                    for (weights, &value) in weights[..scheme.block].iter_mut().zip(&row[start..]) {
                        weights[lane] = value;
                    }
                }
                let (floats, integers) = search.replace_with_codes(&mut weights[..scheme.block]);
                for lane in 0..values.len() / columns {
                    let first = (band * LANES + lane) * padded + start;
                    // The search ignores NaN, so a block with a value that is not finite is marked by a NaN scale.
                    let block = &values[lane * columns..][..columns][start..columns.min(start + scheme.block)];
                    let is_finite = block.iter().fold(true, |all, value| all & value.is_finite());
                    let scale = if is_finite { floats.scale[lane] } else { f32::NAN };
                    rows.floats[first / scheme.block] = [scale, floats.offset[lane]];
                    for group in 0..scheme.block / scheme.group {
                        let Affine { scale, offset } = &integers[group];
                        rows.integers[first / scheme.group + group] = [scale[lane] as u8, offset[lane] as u8];
                    }
                    for (code, weights) in rows.codes[first..][..scheme.block].iter_mut().zip(&weights) {
                        *code = (weights[lane] + ROUNDING_BIAS).to_bits() as u8;
                    }
                }
            }
        }
    }
}

/// 1.5 × 2^23. Adding it to an f32 rounds that to an integer, which ends up in the lowest bits of the sum.
const ROUNDING_BIAS: f32 = 12_582_912.0;
const MAX_GROUPS: usize = MAX_BLOCK / 16;

#[inline(always)]
fn round_clamp(value: f32, [low, high]: [f32; 2]) -> f32 {
    let value = if value > low { value } else { low };
    (if value < high { value } else { high }) + ROUNDING_BIAS - ROUNDING_BIAS
}

/// Divides, but returns 0 if the divisor is 0.
#[inline(always)]
fn safe_div(value: f32, divisor: f32) -> f32 {
    if divisor == 0.0 { 0.0 } else { value / divisor }
}

/// Returns the value with the largest magnitude in each lane, and keeps its sign.
#[inline(always)]
fn absmax<'a>(values: impl Iterator<Item = &'a Lanes>) -> Lanes {
    let mut absmax = [0f32; LANES];
    for values in values {
        absmax = from_fn(|lane| if values[lane].abs() > absmax[lane].abs() { values[lane] } else { absmax[lane] });
    }
    absmax
}

/// The map `scale * integer + offset` in each lane.
#[derive(Clone, Copy, Default)]
struct Affine {
    scale: Lanes,
    offset: Lanes,
}

/// In each lane, the candidate with the lowest error so far.
struct BestFit {
    fit: Affine,
    error: Lanes,
}

impl BestFit {
    #[inline(always)]
    fn new() -> Self {
        Self { fit: Affine::default(), error: [f32::INFINITY; LANES] }
    }

    #[inline(always)]
    fn consider(&mut self, candidate: &Affine, error: Lanes) {
        let pick = |new: &Lanes, old: &Lanes| from_fn(|l| if error[l] < self.error[l] { new[l] } else { old[l] });
        let (scale, offset) = (pick(&candidate.scale, &self.fit.scale), pick(&candidate.offset, &self.fit.offset));
        *self = Self { fit: Affine { scale, offset }, error: pick(&error, &self.error) };
    }
}

struct ScaleSearch {
    scheme: Scheme,
    has_offset: bool,
    /// The minimum and the maximum value of a code.
    range: [f32; 2],
}

impl ScaleSearch {
    #[inline(always)]
    fn new(scheme: Scheme) -> Self {
        let (Values::Integer { .. }, Offset::None | Offset::Group { .. }, DType::F16) =
            (scheme.values, scheme.offset, scheme.float)
        else {
            unreachable!("nothing is quantised to {}", scheme.name)
        };
        let range = [0, (1 << scheme.bits) - 1].map(|code| scheme.values.of(code));
        Self { scheme, has_offset: scheme.offset != Offset::None, range }
    }

    /// Quantises one block in place. Returns the block's float scale and offset, and each group's integer ones.
    #[inline(always)]
    fn replace_with_codes(&self, weights: &mut [Lanes]) -> (Affine, [Affine; MAX_GROUPS]) {
        let Scheme { group, group_scale, .. } = self.scheme;
        let mut groups = [Affine::default(); MAX_GROUPS];
        for (fit, weights) in groups.iter_mut().zip(weights.chunks(group)) {
            *fit = self.fit(weights);
        }
        // In a scheme without group scales, every group scale is 1.
        let (zero, scale_range) = group_scale.map_or((0.0, [1.0; 2]), |spec| {
            (f32::from(spec.zero), [0, (1 << spec.bits) - 1].map(|code| code as f32 - f32::from(spec.zero)))
        });
        let offset_range = [0.0, ((1 << self.scheme.group_bits()[1]) - 1) as f32];
        let step = |absmax: Lanes, [low, high]: [f32; 2]| {
            absmax.map(|value| f16::from_f32_const(safe_div(value, if low < 0.0 { low } else { high })).to_f32_const())
        };
        let floats = Affine {
            scale: step(absmax(groups.iter().map(|fit| &fit.scale)), scale_range),
            offset: step(absmax(groups.iter().map(|fit| &fit.offset)), offset_range),
        };
        let times_floats = |integers: &Affine| Affine {
            scale: from_fn(|lane| floats.scale[lane] * integers.scale[lane]),
            offset: from_fn(|lane| floats.offset[lane] * integers.offset[lane]),
        };
        let deltas = |is_free: bool| if is_free { &[0.0, -1.0, 1.0][..] } else { &[0.0] };
        for (fit, weights) in groups.iter_mut().zip(weights.chunks_mut(group)) {
            // Rounding to the nearest integers is not always best, because the codes change with the scale and the
            // offset. So the neighbouring integers are tried too.
            let mut best = BestFit::new();
            for scale_delta in deltas(group_scale.is_some()) {
                for offset_delta in deltas(self.has_offset) {
                    let candidate = Affine {
                        scale: from_fn(|l| {
                            round_clamp(safe_div(fit.scale[l], floats.scale[l]) + scale_delta, scale_range)
                        }),
                        offset: from_fn(|l| {
                            round_clamp(safe_div(fit.offset[l], floats.offset[l]) + offset_delta, offset_range)
                        }),
                    };
                    best.consider(&candidate, self.error(weights, &times_floats(&candidate)));
                }
            }
            let Affine { scale, offset } = times_floats(&best.fit);
            let inverse = scale.map(|scale| safe_div(1.0, scale));
            for weight in weights {
                *weight = from_fn(|l| round_clamp((weight[l] - offset[l]) * inverse[l], self.range) - self.range[0]);
            }
            *fit = Affine { scale: best.fit.scale.map(|scale| scale + zero), ..best.fit };
        }
        (floats, groups)
    }

    /// Finds the scale and the offset of one group. It tries several grids that span the weights, refines each by least
    /// squares, and returns the best. The offset is never positive.
    #[inline(always)]
    fn fit(&self, weights: &[Lanes]) -> Affine {
        let mut best = BestFit::new();
        if self.has_offset {
            let (mut low, mut high) = ([0f32; LANES], weights[0]);
            for weight in weights {
                low = from_fn(|lane| if weight[lane] < low[lane] { weight[lane] } else { low[lane] });
                high = from_fn(|lane| if weight[lane] > high[lane] { weight[lane] } else { high[lane] });
            }
            // How far the minimum and the maximum weight lie outside the grid, in grid steps.
            const OVERHANGS: [f32; 4] = [-0.3, 0.0, 0.3, 0.6];
            for below in OVERHANGS {
                for above in OVERHANGS {
                    let scale: Lanes = from_fn(|lane| (high[lane] - low[lane]) / (self.range[1] + below + above));
                    let offset = from_fn(|lane| low[lane] + below * scale[lane]);
                    self.refit(weights, &Affine { scale, offset }, &mut best);
                }
            }
        } else {
            let absmax = absmax(weights.iter());
            for overhang in -12..=4 {
                let scale = absmax.map(|value| value / (self.range[0] - 0.2 * overhang as f32));
                self.refit(weights, &Affine { scale, offset: [0.0; LANES] }, &mut best);
            }
        }
        best.fit
    }

    /// Rounds the weights to `grid`, fits a scale and an offset to the resulting codes by least squares, and keeps the
    /// fit in `best` if its error is lower.
    #[inline(always)]
    fn refit(&self, weights: &[Lanes], grid: &Affine, best: &mut BestFit) {
        let inverse = grid.scale.map(|scale| safe_div(1.0, scale));
        let [mut codes, mut squares, mut products, mut total] = [[0f32; LANES]; 4];
        for weight in weights {
            for lane in 0..LANES {
                let code = round_clamp((weight[lane] - grid.offset[lane]) * inverse[lane], self.range);
                codes[lane] += code;
                squares[lane] += code * code;
                products[lane] += code * weight[lane];
                total[lane] += weight[lane];
            }
        }
        let (count, mut fit, mut error) = (weights.len() as f32, Affine::default(), [0.0; LANES]);
        for l in 0..LANES {
            let offset =
                safe_div(squares[l] * total[l] - codes[l] * products[l], count * squares[l] - codes[l] * codes[l]);
            // If all codes are 0, only the offset can represent the weights, so it is their mean.
            let offset = if squares[l] == 0.0 { total[l] / count } else { offset };
            fit.offset[l] = if self.has_offset & (offset < 0.0) { offset } else { 0.0 };
            fit.scale[l] = safe_div(products[l] - fit.offset[l] * codes[l], squares[l]);
            // This is the squared error minus the sum of the squared weights, which is the same for all fits.
            error[l] = -(fit.scale[l] * products[l] + fit.offset[l] * total[l]);
        }
        best.consider(&fit, error);
    }

    /// The squared error of rounding the weights to `grid`.
    #[inline(always)]
    fn error(&self, weights: &[Lanes], grid: &Affine) -> Lanes {
        let (inverse, mut error) = (grid.scale.map(|scale| safe_div(1.0, scale)), [0.0; LANES]);
        for weight in weights {
            for lane in 0..LANES {
                let shifted = weight[lane] - grid.offset[lane];
                let residual = shifted - grid.scale[lane] * round_clamp(shifted * inverse[lane], self.range);
                error[lane] += residual * residual;
            }
        }
        error
    }
}
