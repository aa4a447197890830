//! Reads the settings of the rotary position embedding (RoPE), and computes its frequencies.

use std::f64::consts::TAU;

use crate::backend::Rotary;
use crate::fields::{FieldError, Fields};

#[derive(Clone, Debug, PartialEq)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_length: usize,
    },
    Yarn(Yarn),
    /// A divisor for each frequency, from a GGUF file's `rope_freqs` tensor.
    FreqFactors(Vec<f32>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Yarn {
    factor: f64,
    original_length: usize,
    attention_factor: f64,
    beta_fast: f64,
    beta_slow: f64,
    truncate: bool,
}

#[derive(Clone, Debug)]
pub struct Rope {
    pub theta: f64,
    pub scaling: RopeScaling,
    /// The number of leading dimensions of each head that are rotated.
    pub rotary_dim: usize,
}

fn take_positive(fields: &mut Fields, name: &str) -> Result<Option<f64>, FieldError> {
    fields.take_if(name, "above 0", |&value| value > 0.0)
}

fn require_positive(fields: &mut Fields, name: &str) -> Result<f64, FieldError> {
    take_positive(fields, name)?.ok_or_else(|| FieldError::missing(name))
}

impl Rope {
    /// Reads both the older keys (`rope_theta` and `rope_scaling`) and the newer `rope_parameters`. With `is_partial`,
    /// only a fraction of each head is rotated, which is a quarter by default.
    pub fn read(
        config: &mut Fields,
        max_positions: usize,
        head_size: usize,
        is_partial: bool,
    ) -> Result<Self, FieldError> {
        let legacy = config.take::<Fields>("rope_scaling")?.filter(|fields| fields.names().next().is_some());
        let section = if legacy.is_some() { "rope_scaling" } else { "rope_parameters" };
        let fields = legacy.or(config.take("rope_parameters")?).unwrap_or_default();
        Self::read_section(config, (section, fields), "rope_theta", max_positions, head_size, is_partial)
    }

    /// Reads the rotary embedding of the full layers, and that of the sliding ones. `rope_parameters` has a section for
    /// each. The older `rope_scaling` and `rope_theta` apply only to the first.
    pub fn read_global_and_local(
        config: &mut Fields,
        max_positions: usize,
        head_size: usize,
    ) -> Result<Vec<Self>, FieldError> {
        let mut sections: Fields = config.take_or("rope_parameters", Fields::default())?;
        let mut global: Fields = config.take_or("rope_scaling", Fields::default())?;
        let name = if global == Fields::default() { "rope_parameters.full_attention" } else { "rope_scaling" };
        global.inherit(&sections.take_or("full_attention", Fields::default())?);
        let local = ("rope_parameters.sliding_attention", sections.take_or("sliding_attention", Fields::default())?);
        sections.finish().map_err(|error| error.within("rope_parameters"))?;
        let mut read =
            |section, theta_key| Self::read_section(config, section, theta_key, max_positions, head_size, false);
        Ok(vec![read((name, global), "rope_theta")?, read(local, "rope_local_base_freq")?])
    }

    /// What the section lacks is looked for in `config`, where the base is under `theta_key`.
    fn read_section(
        config: &mut Fields,
        (section, mut fields): (&str, Fields),
        theta_key: &str,
        max_positions: usize,
        head_size: usize,
        is_partial: bool,
    ) -> Result<Self, FieldError> {
        let rotary_dim_for = |fraction: f64| (head_size as f64 * fraction) as usize;
        let take_fraction = |fields: &mut Fields| match is_partial {
            true => fields.take_if("partial_rotary_factor", "a share that turns whole pairs", |&fraction| {
                (2..=head_size).contains(&rotary_dim_for(fraction)) && rotary_dim_for(fraction) % 2 == 0
            }),
            false => fields.refuse("partial_rotary_factor", &[1.into()]).map(|()| Some(1.0)),
        };
        let outer_fraction = take_fraction(config)?;
        let outer_theta = take_positive(config, theta_key)?;
        let outer_length = config.take_in("original_max_position_embeddings", 1..=1 << 30)?;
        let mut read = || {
            // Ministral 3 scales its queries by their position.
            fields.refuse("llama_4_scaling_beta", &[0.into()])?;
            ["full_attention", "sliding_attention"].into_iter().try_for_each(|nested| fields.refuse(nested, &[]))?;
            let rotary_dim = rotary_dim_for(take_fraction(&mut fields)?.or(outer_fraction).unwrap_or(0.25));
            let theta = take_positive(&mut fields, "rope_theta")?.or(outer_theta).unwrap_or(10_000.0);
            let length = fields.take_in("original_max_position_embeddings", 1..=1 << 30)?;
            let original_length = outer_length.or(length).unwrap_or(max_positions);
            Ok(Self { theta, rotary_dim, scaling: RopeScaling::read(&mut fields, original_length, max_positions)? })
        };
        read().map_err(|error: FieldError| error.within(section))
    }

    pub fn max_context_len(&self, max_positions: usize) -> usize {
        match self.scaling {
            RopeScaling::Yarn(yarn) => max_positions.max((yarn.original_length as f64 * yarn.factor) as usize),
            _ => max_positions,
        }
    }

    pub fn num_frequencies(&self) -> usize {
        self.rotary_dim / 2
    }

    pub fn rotary(&self) -> Rotary {
        let frequency = |pair: usize| {
            // Each step is rounded to f32, as it was in training.
            let (theta, exponent) = (self.theta as f32, (2 * pair) as f32 / self.rotary_dim as f32);
            let inv_freq = f64::from((libm::pow(theta.into(), exponent.into()) as f32).recip());
            // An `interpolation` of 0 keeps the frequency, and one of 1 divides it by `factor`.
            let (factor, interpolation) = match self.scaling {
                RopeScaling::None => (1.0, 0.0),
                RopeScaling::Linear { factor } => (factor, 1.0),
                RopeScaling::Llama3 { factor, low_freq_factor: low, high_freq_factor: high, original_length } => {
                    (factor, (high - original_length as f64 * inv_freq / TAU) / (high - low))
                }
                RopeScaling::Yarn(yarn) => (yarn.factor, yarn.ramp(pair, self.rotary_dim, self.theta)),
                RopeScaling::FreqFactors(ref freq_factors) => (freq_factors[pair].into(), 1.0),
            };
            (inv_freq + (inv_freq / factor - inv_freq) * interpolation.clamp(0.0, 1.0)) as f32
        };
        let scale = if let RopeScaling::Yarn(yarn) = self.scaling { yarn.attention_factor as f32 } else { 1.0 };
        Rotary { frequencies: (0..self.num_frequencies()).map(frequency).collect(), scale }
    }
}

impl RopeScaling {
    fn read(fields: &mut Fields, original_length: usize, max_positions: usize) -> Result<Self, FieldError> {
        let kind: Option<String> = fields.take("rope_type")?.or(fields.take("type")?);
        match kind.as_deref().unwrap_or("default") {
            "default" => Ok(Self::None),
            "linear" => Ok(Self::Linear { factor: require_positive(fields, "factor")? }),
            "llama3" => Ok(Self::Llama3 {
                factor: require_positive(fields, "factor")?,
                low_freq_factor: require_positive(fields, "low_freq_factor")?,
                high_freq_factor: require_positive(fields, "high_freq_factor")?,
                original_length,
            }),
            "yarn" => Yarn::read(fields, original_length, max_positions).map(Self::Yarn),
            other => {
                let reason = format!("{other:?} is not supported; use default, linear, llama3 or yarn");
                Err(FieldError::new("rope_type", reason))
            }
        }
    }
}

impl Yarn {
    fn read(fields: &mut Fields, original_length: usize, max_positions: usize) -> Result<Self, FieldError> {
        let factor = take_positive(fields, "factor")?.unwrap_or(max_positions as f64 / original_length as f64);
        let mut nonzero = |name| fields.take::<f64>(name).map(|value| value.filter(|&value| value != 0.0));
        let get_mscale = |mscale: f64| 1.0 + 0.1 * mscale * libm::log(factor.max(1.0));
        let derived = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
            (Some(mscale), Some(mscale_all_dim)) => get_mscale(mscale) / get_mscale(mscale_all_dim),
            _ => get_mscale(1.0),
        };
        Ok(Self {
            factor,
            original_length,
            beta_fast: nonzero("beta_fast")?.unwrap_or(32.0),
            beta_slow: nonzero("beta_slow")?.unwrap_or(1.0),
            attention_factor: take_positive(fields, "attention_factor")?.unwrap_or(derived),
            truncate: fields.take_or("truncate", true)?,
        })
    }

    /// YaRN's linear ramp, before clamping. It is 0 at the pair of dimensions that makes `beta_fast` rotations over the
    /// original context length, and 1 at the pair that makes `beta_slow` rotations.
    fn ramp(&self, pair: usize, rotary_dim: usize, theta: f64) -> f64 {
        let correction_dim = |rotations: f64| {
            rotary_dim as f64 * libm::log(self.original_length as f64 / (rotations * TAU)) / (2.0 * libm::log(theta))
        };
        let (low, high) = (correction_dim(self.beta_fast), correction_dim(self.beta_slow));
        let (low, high) = if self.truncate { (low.floor(), high.ceil()) } else { (low, high) };
        let (low, high) = (low.max(0.0), high.min(rotary_dim as f64 - 1.0));
        (pair as f64 - low) / if high == low { 0.001 } else { high - low }
    }
}
