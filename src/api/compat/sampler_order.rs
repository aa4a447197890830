//! Other servers let a request list its sampling stages. Our order is fixed but for the temperature, which comes first
//! or last. So a list decides that, and any other difference that could change the result is reported as ignored.

use serde_json::Value;

use crate::fields::{FieldError, Fields, json_eq};

struct Stage {
    /// Its names, its letter in llama-server, and its number in KoboldCpp.
    names: &'static [&'static str],
    /// The fields that turn it on, each with its value for off.
    fields: &'static [(&'static str, u8)],
}

pub const PENALTIES_OFF: &[(&str, u8)] =
    &[("repetition_penalty", 1), ("presence_penalty", 0), ("frequency_penalty", 0)];
pub const DRY_OFF: &[(&str, u8)] = &[("dry_multiplier", 0)];

/// The stages in our order, with the temperature first.
const STAGES: [Stage; 10] = [
    Stage { names: &["penalties", "repetition_penalty", "e", "6"], fields: PENALTIES_OFF },
    Stage { names: &["dry", "d"], fields: DRY_OFF },
    Stage { names: &["top_n_sigma", "top-n-sigma", "s"], fields: &[("top_n_sigma", 0)] },
    Stage { names: &["temperature", "temp", "t", "5"], fields: &[("temperature", 1), ("dynatemp_range", 0)] },
    Stage { names: &["top_k", "top-k", "k", "0"], fields: &[("top_k", 0)] },
    Stage {
        names: &["typ_p", "typ-p", "typ", "typical_p", "typical-p", "typical", "y", "4"],
        fields: &[("typical_p", 1)],
    },
    Stage { names: &["top_p", "top-p", "nucleus", "p", "2"], fields: &[("top_p", 1)] },
    Stage { names: &["min_p", "min-p", "m"], fields: &[("min_p", 0)] },
    Stage { names: &["top_a", "top-a", "1"], fields: &[("top_a", 0)] },
    Stage { names: &["xtc", "x"], fields: &[("xtc_probability", 0)] },
];
/// Indexes into [`STAGES`].
const TOP_N_SIGMA: usize = 2;
const TEMPERATURE: usize = 3;
const TOP_K: usize = 4;
const MIN_P: usize = 7;
const TOP_A: usize = 8;

const LAST: &str = "temperature_last";
/// llama.cpp's stage `infill` keeps the tokens whose probability is at least 0.2. This `min_p` keeps the same ones
/// where the top token has 0.5.
const INFILL_MIN_P: f64 = 0.4;

/// Applies llama-server's `samplers`, text-generation-webui's `sampler_priority` and KoboldCpp's `sampler_order`.
/// `defaults` are the values of the fields that the request leaves out.
///
/// Returns the names to report as ignored once the sampling fields have been read.
pub fn follow_sampler_order(fields: &mut Fields, defaults: &Fields) -> Result<Vec<&'static str>, FieldError> {
    let mut ignored = Vec::new();
    for field in ["sampler_order", "sampler_priority", "samplers"] {
        let Some(names) = take_names(fields, field)? else { continue };
        let stage_of = |name: &String| STAGES.iter().position(|stage| stage.names.contains(&name.as_str()));
        let mut order = Vec::new();
        for stage in names.iter().filter_map(stage_of) {
            if !order.contains(&stage) {
                order.push(stage);
            }
        }
        if field == "samplers" {
            if names.iter().any(|name| name == "infill") {
                order.extend((!order.contains(&MIN_P)).then_some(MIN_P));
                fields.fill("min_p", INFILL_MIN_P);
                ignored.push("samplers.infill");
            }
            let is_legacy = names.iter().any(|name| name == "tfs_z" || name == "f");
            turn_off_omitted(fields, &order, is_legacy, &mut ignored);
        } else if fields.get(LAST).is_some_and(|is_last| *is_last == true) {
            // These servers have the switch too, and let it move the temperature to the end of the list.
            order.retain(|&stage| stage != TEMPERATURE);
            order.push(TEMPERATURE);
        }
        let value = |name: &str| fields.get(name).or(defaults.get(name)).and_then(Value::as_f64);
        let (is_last, is_same) = compare(&order, &value);
        ignored.extend((!is_same).then_some(field));
        if let Some(is_last) = is_last {
            let is_overruled = field == "samplers" && fields.get(LAST).is_some_and(|given| *given != is_last);
            ignored.extend(is_overruled.then_some(LAST));
            fields.set(LAST, is_last);
        }
    }
    Ok(ignored)
}

fn take_names(fields: &mut Fields, field: &str) -> Result<Option<Vec<String>>, FieldError> {
    let name = |item: &Value| item.as_str().map_or_else(|| item.to_string(), str::to_lowercase);
    Ok(Some(match fields.take_value(field) {
        None => return Ok(None),
        Some(Value::Array(items)) if items.len() <= 64 => items.iter().map(name).collect(),
        Some(Value::String(letters)) if field == "samplers" && letters.len() <= 64 => {
            letters.chars().map(String::from).collect()
        }
        Some(Value::String(list)) if field != "samplers" && list.len() <= 1024 => {
            list.split([',', '\n']).map(|name| name.trim().into()).collect()
        }
        Some(_) => return Err(FieldError::new(field, "must be a list of stages")),
    }))
}

/// As in llama-server, a stage that the list omits is off, whatever its fields say. That server has no top-a to list. A
/// legacy list is one with tail-free sampling. It dates from before the penalties, DRY, top-n-sigma and XTC could be
/// listed, so it leaves those on.
fn turn_off_omitted(fields: &mut Fields, order: &[usize], is_legacy: bool, ignored: &mut Vec<&'static str>) {
    let listable = (0..STAGES.len())
        .filter(|&stage| if is_legacy { (TEMPERATURE..=MIN_P).contains(&stage) } else { stage != TOP_A });
    let omitted = listable.filter(|stage| !order.contains(stage));
    for &(name, off) in omitted.flat_map(|stage| STAGES[stage].fields) {
        ignored.extend(fields.get(name).filter(|asked| !json_eq(asked, &off.into())).map(|_| name));
        fields.set(name, off);
    }
}

/// Returns whether `order` has the temperature last, if it lists that, and whether our pipeline then gives the same
/// distribution. `value` gives the settings in force.
fn compare(order: &[usize], value: &dyn Fn(&str) -> Option<f64>) -> (Option<bool>, bool) {
    let is_set = |&(name, off): &(&str, u8)| value(name).is_some_and(|value| value != f64::from(off) && value != -1.0);
    let is_greedy = value("temperature") == Some(0.0);
    // Truncation does not run at a greedy position, nor under Mirostat.
    let end = if is_greedy || is_set(&("mirostat", 0)) { TOP_N_SIGMA } else { STAGES.len() };
    let is_active = |stage: &usize| *stage < end && STAGES[*stage].fields.iter().any(is_set);
    // Top-n-sigma and top-k keep the same tokens at any fixed temperature.
    let first_affected = if is_set(&("dynatemp_range", 0)) { TOP_K } else { TOP_K + 1 };
    let position = order.iter().position(|&stage| stage == TEMPERATURE);
    let affected = |stages: &[usize]| stages.iter().filter(|stage| **stage >= first_affected).any(is_active);
    let is_last = position.map(|at| {
        let has_later_cut = order[at + 1..].iter().any(|&stage| stage > TOP_K);
        affected(&order[..at]) || !has_later_cut
    });
    let is_in_place = position.filter(|_| is_active(&TEMPERATURE)).is_none_or(|at| {
        let has_later_penalty = order[at + 1..].iter().any(|stage| *stage < TOP_N_SIGMA && is_active(stage));
        let is_between_cuts = affected(&order[..at]) && affected(&order[at + 1..]);
        !has_later_penalty && !is_between_cuts
    });
    (is_last, is_in_place && order.iter().filter(|stage| **stage != TEMPERATURE && is_active(stage)).is_sorted())
}
