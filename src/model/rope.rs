//! The rotary frequencies that a config asks for.

use std::f64::consts::TAU;

use crate::backend::Rotary;
use crate::fields::{FieldError, Fields};

#[derive(Clone, Debug, PartialEq)]
pub enum Scaling {
    None,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        low_frequency_factor: f64,
        high_frequency_factor: f64,
        trained_length: usize,
    },
    Yarn(Yarn),
    /// One for each frequency.
    Divisors(Vec<f32>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Yarn {
    factor: f64,
    trained_length: usize,
    attention_factor: f64,
    beta_fast: f64,
    beta_slow: f64,
    truncate: bool,
}

#[derive(Clone, Debug)]
pub struct Rope {
    pub theta: f64,
    pub scaling: Scaling,
    /// How many of a head's first dimensions turn.
    pub width: usize,
}

fn positive(fields: &mut Fields, name: &str) -> Result<Option<f64>, FieldError> {
    fields.take_if(name, "above 0", |&value| value > 0.0)
}

fn required(fields: &mut Fields, name: &str) -> Result<f64, FieldError> {
    positive(fields, name)?.ok_or_else(|| FieldError::missing(name))
}

impl Rope {
    /// Reads the older spelling, at the top of the config, and the newer one, inside `rope_parameters`.
    /// With `is_partial`, only a part of a head turns, by default a quarter.
    pub fn read(
        config: &mut Fields,
        max_positions: usize,
        head_size: usize,
        is_partial: bool,
    ) -> Result<Self, FieldError> {
        let older = config.take::<Fields>("rope_scaling")?.filter(|fields| fields.names().next().is_some());
        let section = if older.is_some() { "rope_scaling" } else { "rope_parameters" };
        let mut fields = older.or(config.take("rope_parameters")?).unwrap_or_default();
        let turning = |share: f64| (head_size as f64 * share) as usize;
        let take_share = |fields: &mut Fields| match is_partial {
            true => fields.take_if("partial_rotary_factor", "a share that turns whole pairs", |&share| {
                (2..=head_size).contains(&turning(share)) && turning(share) % 2 == 0
            }),
            false => fields.refuse("partial_rotary_factor", &[1.into()]).map(|()| Some(1.0)),
        };
        let outer_share = take_share(config)?;
        let outer_theta = positive(config, "rope_theta")?;
        let outer_length = config.take_in("original_max_position_embeddings", 1..=1 << 30)?;
        let mut read = || {
            let width = turning(take_share(&mut fields)?.or(outer_share).unwrap_or(0.25));
            let theta = positive(&mut fields, "rope_theta")?.or(outer_theta).unwrap_or(10_000.0);
            let length = fields.take_in("original_max_position_embeddings", 1..=1 << 30)?;
            let trained_length = outer_length.or(length).unwrap_or(max_positions);
            Ok(Self { theta, width, scaling: Scaling::read(&mut fields, trained_length, max_positions)? })
        };
        read().map_err(|error: FieldError| error.within(section))
    }

    pub fn longest_context(&self, max_positions: usize) -> usize {
        match self.scaling {
            Scaling::Yarn(yarn) => max_positions.max((yarn.trained_length as f64 * yarn.factor) as usize),
            _ => max_positions,
        }
    }

    /// The number of frequencies.
    pub fn pairs(&self) -> usize {
        self.width / 2
    }

    pub fn rotary(&self) -> Rotary {
        let frequency = |pair: usize| {
            // In f32, as in training.
            let plain = f64::from((self.theta as f32).powf((2 * pair) as f32 / self.width as f32).recip());
            let (factor, slowed_share) = match self.scaling {
                Scaling::None => (1.0, 0.0),
                Scaling::Linear { factor } => (factor, 1.0),
                Scaling::Llama3 { factor, low_frequency_factor: low, high_frequency_factor: high, trained_length } => {
                    (factor, (high - trained_length as f64 * plain / TAU) / (high - low))
                }
                Scaling::Yarn(yarn) => (yarn.factor, yarn.ramp(pair, self.width, self.theta)),
                Scaling::Divisors(ref divisors) => (divisors[pair].into(), 1.0),
            };
            (plain + (plain / factor - plain) * slowed_share.clamp(0.0, 1.0)) as f32
        };
        let scale = if let Scaling::Yarn(yarn) = self.scaling { yarn.attention_factor as f32 } else { 1.0 };
        Rotary { frequencies: (0..self.pairs()).map(frequency).collect(), scale }
    }
}

impl Scaling {
    fn read(fields: &mut Fields, trained_length: usize, max_positions: usize) -> Result<Self, FieldError> {
        let kind: Option<String> = fields.take("rope_type")?.or(fields.take("type")?);
        match kind.as_deref().unwrap_or("default") {
            "default" => Ok(Self::None),
            "linear" => Ok(Self::Linear { factor: required(fields, "factor")? }),
            "llama3" => Ok(Self::Llama3 {
                factor: required(fields, "factor")?,
                low_frequency_factor: required(fields, "low_freq_factor")?,
                high_frequency_factor: required(fields, "high_freq_factor")?,
                trained_length,
            }),
            "yarn" => Yarn::read(fields, trained_length, max_positions).map(Self::Yarn),
            other => {
                let reason = format!("{other:?} is not supported; use default, linear, llama3 or yarn");
                Err(FieldError::new("rope_type", reason))
            }
        }
    }
}

impl Yarn {
    fn read(fields: &mut Fields, trained_length: usize, max_positions: usize) -> Result<Self, FieldError> {
        let factor = positive(fields, "factor")?.unwrap_or(max_positions as f64 / trained_length as f64);
        let mut nonzero = |name| fields.take::<f64>(name).map(|value| value.filter(|&value| value != 0.0));
        let magnitude = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let derived = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
            (Some(weight), Some(all_dimensions)) => magnitude(weight) / magnitude(all_dimensions),
            _ => magnitude(1.0),
        };
        Ok(Self {
            factor,
            trained_length,
            beta_fast: nonzero("beta_fast")?.unwrap_or(32.0),
            beta_slow: nonzero("beta_slow")?.unwrap_or(1.0),
            attention_factor: positive(fields, "attention_factor")?.unwrap_or(derived),
            truncate: fields.take_or("truncate", true)?,
        })
    }

    /// Runs from 0 at the pair that turns `beta_fast` times in the trained length, to 1 at the one that turns
    /// `beta_slow` times.
    fn ramp(&self, pair: usize, head_size: usize, theta: f64) -> f64 {
        let pair_with =
            |turns: f64| head_size as f64 * (self.trained_length as f64 / (turns * TAU)).ln() / (2.0 * theta.ln());
        let (low, high) = (pair_with(self.beta_fast), pair_with(self.beta_slow));
        let (low, high) = if self.truncate { (low.floor(), high.ceil()) } else { (low, high) };
        let (low, high) = (low.max(0.0), high.min(head_size as f64 - 1.0));
        (pair as f64 - low) / if high == low { 0.001 } else { high - low }
    }
}
