//! The values of the sampling fields that a request leaves out.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::{Value, json};

use super::compat;
use super::text_fields::{TextFields, take_text_options};
use crate::engine::MaxTokens;
use crate::fields::{FieldError, Fields, Properties};
use crate::sampling::{SamplingContext, SamplingFields, SamplingParams};

/// These fields control what a response reports, which is not for the model to decide.
const REPORTING_FIELDS: [&str; 3] = ["trace", "logprobs_mode", "return_sampling_mask"];

pub struct SamplingDefaults {
    /// The config file's defaults, and for the other fields the model's.
    pub with_model: DefaultFields,
    /// Only the config file's defaults, for RL rollouts: a model's defaults must not truncate or penalise them without
    /// the trainer knowing.
    pub configured: DefaultFields,
    /// The same as `with_model` for llama-server's routes, where the temperature comes last by default.
    pub llama: DefaultFields,
    next_seed: Option<AtomicU64>,
}

#[derive(Clone)]
pub struct DefaultFields {
    pub fields: Fields,
    /// Unlike a request's own `max_tokens`, this one shrinks to the room that the prompt leaves.
    max_tokens: Option<usize>,
}

impl DefaultFields {
    /// A negative `requested` runs to the end of the context.
    pub fn max_tokens(&self, requested: Option<i64>, route_default: usize) -> MaxTokens {
        match requested {
            Some(count) => usize::try_from(count).map_or(MaxTokens::UpTo(usize::MAX), MaxTokens::Exact),
            None => MaxTokens::UpTo(self.max_tokens.unwrap_or(route_default)),
        }
    }
}

impl SamplingDefaults {
    /// The config file's `[sampling]` overrides the model's generation config. Both are validated as a request would
    /// be. A `first_seed` takes the place of their `seed`.
    pub fn new(
        mut configured: Fields,
        from_model: Fields,
        first_seed: Option<u64>,
        sampling_context: &Arc<SamplingContext>,
    ) -> anyhow::Result<Self> {
        let mut from_model = keep_sampling_fields(from_model);
        if first_seed.is_some() {
            configured.take_value("seed");
            from_model.take_value("seed");
        }
        let check = |fields: &Fields| {
            let mut fields = fields.clone();
            SamplingParams::take(&mut fields, sampling_context)?;
            take_text_options(&mut fields, &sampling_context.limits)?;
            fields.finish()
        };
        let config_error = |error: FieldError| {
            let flag = error.field.split(['.', '[']).next().unwrap_or_default().replace('_', "-");
            anyhow::anyhow!("--{flag} or the config file must be mended: {}", error.within("sampling"))
        };
        let model_error =
            |error| anyhow::anyhow!("the model's sampling defaults: {error}; use --generation-config none");
        let max_tokens = take_max_tokens(&mut configured).map_err(config_error)?;
        let mut with_model = DefaultFields {
            max_tokens: max_tokens.or(take_max_tokens(&mut from_model).map_err(model_error)?),
            fields: configured.clone(),
        };
        check(&configured).map_err(config_error)?;
        with_model.fields.inherit(&from_model);
        check(&with_model.fields).map_err(model_error)?;
        let mut llama = with_model.clone();
        llama.fields.fill("temperature_last", true);
        let configured = DefaultFields { fields: configured, max_tokens };
        Ok(Self { with_model, llama, configured, next_seed: first_seed.map(AtomicU64::new) })
    }

    /// With `--seed`, this returns the seed for a request that has none. Each call gives another, so that a run can be
    /// repeated and a repeated request still gets a new sample.
    pub fn next_seed(&self) -> Option<u64> {
        self.next_seed.as_ref().map(|seed| seed.fetch_add(1, Ordering::Relaxed))
    }

    /// Turns other servers' names for the fields, and llama-server's list of samplers, into our fields. Also returns the
    /// names of those that cannot take effect.
    pub fn translate(mut fields: Fields) -> anyhow::Result<(Fields, Vec<&'static str>)> {
        let follow_order = |fields: &mut Fields| Ok(compat::follow_sampler_order(fields, &Fields::default())?);
        let ignored = compat::translated(&mut fields, &[compat::SAMPLING], follow_order)
            .map_err(|error| anyhow::anyhow!("the sampling flags must be mended: {}", error.body().error.message))?;
        Ok((fields, ignored))
    }

    /// The defaults in force on OpenAI's routes.
    pub fn in_force(&self) -> Fields {
        let mut fields = self.with_model.fields.clone();
        fields.fill("max_tokens", self.with_model.max_tokens.map(|count| i64::try_from(count).unwrap_or(-1)));
        fields
    }

    /// The fields that can have a default, each with its schema.
    pub fn settable() -> Vec<(String, Value)> {
        let max_tokens = json!({ "type": "integer", "description": "The most tokens of an output. -1 is no limit." });
        let schemas = [schemars::schema_for!(SamplingFields), schemars::schema_for!(TextFields)];
        let fields = schemas.iter().flat_map(Properties::of).map(|(name, schema)| (name.clone(), schema.clone()));
        std::iter::once(("max_tokens".into(), max_tokens)).chain(fields).collect()
    }
}

/// As in a request, -1 runs to the end of the context.
fn take_max_tokens(fields: &mut Fields) -> Result<Option<usize>, FieldError> {
    let count = fields.take_if("max_tokens", "at least -1", |&count: &i64| count >= -1)?;
    Ok(count.map(|count| count.try_into().unwrap_or(usize::MAX)))
}

/// Drops the fields that are not sampling settings, and those that a model must not set.
fn keep_sampling_fields(mut fields: Fields) -> Fields {
    let (schema, mut kept) = (schemars::schema_for!(SamplingFields), Fields::default());
    let names = Properties::of(&schema).map(|(name, _)| name.as_str()).chain(["max_tokens", "stop"]);
    names.filter(|name| !REPORTING_FIELDS.contains(name)).for_each(|name| kept.fill(name, fields.take_value(name)));
    kept
}
