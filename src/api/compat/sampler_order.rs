//! Other servers let a request reorder the sampling stages. Our order is fixed, so only equivalent orders are accepted.

use serde_json::Value;

use crate::fields::{FieldError, Fields, json_eq};

/// The stages in our order. Each entry lists the stage's names, its letter in llama-server and its number in KoboldCpp.
const STAGES: [&[&str]; 7] = [
    &["penalties", "repetition_penalty", "e", "6"],
    &["dry", "d"],
    &["top_n_sigma", "s"],
    &["top_k", "top-k", "k", "0"],
    &["temperature", "temp", "t", "5"],
    &["top_p", "top-p", "nucleus", "p", "2"],
    &["min_p", "min-p", "m"],
];
/// The index of the temperature in [`STAGES`].
const TEMPERATURE: usize = 4;

/// The fields that turn each of the [`STAGES`] off, with their values.
const OFF: [&[(&str, u8)]; 7] = [
    &[("repetition_penalty", 1), ("presence_penalty", 0), ("frequency_penalty", 0)],
    &[("dry_multiplier", 0)],
    &[("top_n_sigma", 0)],
    &[("top_k", 0)],
    &[("temperature", 1)],
    &[("top_p", 1)],
    &[("min_p", 0)],
];
/// llama.cpp's stage `infill` keeps the tokens whose probability is at least 0.2. This `min_p` keeps the same ones
/// where the top token has 0.5.
const INFILL_MIN_P: f64 = 0.4;

/// Editors list the few stages that they want. As in llama-server, any other is off, whatever its fields say. `min_p`
/// stands in for the stage `infill`.
///
/// Returns the names to report as ignored once the sampling fields have been read.
#[must_use]
pub fn follow_sampler_list(fields: &mut Fields) -> Vec<&'static str> {
    let mut ignored = Vec::new();
    let Some(Value::Array(mut names)) = fields.get("samplers").cloned() else { return ignored };
    if names.extract_if(.., |name| name == "infill").count() > 0 {
        names.extend((!names.contains(&"min_p".into())).then(|| "min_p".into()));
        fields.fill("min_p", INFILL_MIN_P);
        ignored.push("samplers.infill");
    }
    for (stage, off) in STAGES.iter().zip(OFF) {
        if !names.iter().any(|name| stage.iter().any(|known| name == known)) {
            for &(field, value) in off {
                if fields.take_value(field).is_some_and(|asked| !json_eq(&asked, &value.into())) {
                    ignored.push(field);
                }
                fields.fill(field, value);
            }
        }
    }
    fields.take_value("samplers");
    fields.fill("samplers", names);
    ignored
}

/// Refuses an order that, with the request's settings, would give a different distribution from ours.
pub fn check_sampler_order(fields: &mut Fields) -> Result<(), FieldError> {
    let is_on =
        |name: &str, off: &[f64]| fields.get(name).and_then(Value::as_f64).is_some_and(|value| !off.contains(&value));
    let has_penalties =
        is_on("repetition_penalty", &[1.0]) || is_on("presence_penalty", &[0.0]) || is_on("frequency_penalty", &[0.0]);
    let mut active = [
        has_penalties,
        is_on("dry_multiplier", &[0.0]),
        is_on("top_n_sigma", &[0.0]),
        is_on("top_k", &[0.0, -1.0]),
        is_on("temperature", &[1.0]),
        is_on("top_p", &[1.0]),
        is_on("min_p", &[0.0]),
    ];
    // Truncation never changes the greedy token, so those stages count as inactive.
    if fields.get("temperature").is_some_and(|temperature| *temperature == 0.0) {
        active[2..].fill(false);
        active[TEMPERATURE] = true;
    }
    let ours: Vec<usize> = (0..STAGES.len()).filter(|&stage| active[stage]).collect();
    let is_equivalent = |theirs: Vec<usize>| {
        let theirs: Vec<usize> = theirs.into_iter().filter(|&stage| active[stage]).collect();
        let Some(index) = theirs.iter().position(|&stage| stage == TEMPERATURE) else { return theirs == ours };
        // The temperature may swap places with top-n-sigma and top-k, whose results do not depend on it.
        let (before, after) = (&theirs[..index], &theirs[index + 1..]);
        before.iter().chain(after).eq(ours.iter().filter(|&&stage| stage != TEMPERATURE))
            && before.iter().all(|&stage| stage < TEMPERATURE)
            && after.iter().all(|&stage| stage >= 2)
    };
    for name in ["samplers", "sampler_priority", "sampler_order", "temperature_last"] {
        let names: Vec<String> = match fields.take_value(name) {
            Some(Value::Bool(true)) => "edskpmt".chars().map(String::from).collect(),
            Some(Value::String(letters)) if letters.len() <= 64 => letters.chars().map(String::from).collect(),
            Some(Value::Array(items)) if items.len() <= 64 => {
                items.iter().map(|item| item.as_str().map_or_else(|| item.to_string(), String::from)).collect()
            }
            None | Some(Value::Bool(false)) => continue,
            Some(_) => return Err(FieldError::new(name, "must be a list of stages")),
        };
        let stages = names.iter().filter_map(|name| STAGES.iter().position(|names| names.contains(&name.as_str())));
        if !is_equivalent(stages.collect()) {
            let reason = "is not supported where it changes the result: the order is always penalties, dry, top_n_sigma, \
                          top_k, temperature, top_p, min_p";
            return Err(FieldError::new(name, reason));
        }
    }
    Ok(())
}
