//! Finds the family of a `config.json`, and flattens the file into the settings of its text model.

use serde_json::{Map, Value};

use super::family::{self, FAMILIES, Family};
use crate::fields::{FieldError, Fields};

/// The end of the name of a class that has a logit for each label, in place of an LM head.
pub const CLASSIFIER_SUFFIX: &str = "ForSequenceClassification";

/// The keys whose value at the top level wins over that in `text_config`.
const OUTER_KEYS: [&str; 6] =
    ["model_type", "architectures", "tie_word_embeddings", "eos_token_id", "quantization", "quantization_config"];

/// Returns the family, and the settings with those of `text_config` and the family's defaults among them. A key that is
/// null gets no default, because that is how a config turns off a feature such as Mistral's window.
pub fn flatten(mut json: Map<String, Value>) -> Result<(&'static Family, Fields), FieldError> {
    let mut outer = Fields::from(json.clone());
    let family = find_family(&outer.require::<String>("model_type")?)?;
    check_architectures(family, &outer.take_or("architectures", Vec::new())?)?;
    let text: Map<String, Value> = outer.take_or("text_config", Map::new())?;
    if let Some(model_type) = text.get("model_type").and_then(Value::as_str)
        && find_family(model_type).map_err(|error| error.within("text_config"))? != family
    {
        let reason = format!("{model_type:?} is not supported inside a {family:?} model");
        return Err(FieldError::new("text_config.model_type", reason));
    }
    for (key, value) in text {
        let outer = json.entry(&key).or_insert(Value::Null);
        if outer.is_null() || !value.is_null() && !OUTER_KEYS.contains(&key.as_str()) {
            *outer = value;
        }
    }
    for (key, value) in (family.defaults)().as_object().into_iter().flatten() {
        json.entry(key).or_insert_with(|| value.clone());
    }
    Ok((family, json.into()))
}

fn unknown(field: &str, name: &str) -> FieldError {
    FieldError::new(field, format!("the architecture {name:?} is not supported; {}", family::advice()))
}

fn find_family(model_type: &str) -> Result<&'static Family, FieldError> {
    let family = FAMILIES.iter().find(|family| family.model_types.contains(&model_type));
    family.ok_or_else(|| unknown("model_type", model_type))
}

/// Models with other heads, such as for question answering, have the same `model_type` as their family.
fn check_architectures(family: &Family, architectures: &[String]) -> Result<(), FieldError> {
    let is_supported = |name: &String| {
        let suffixes = ["ForCausalLM", "ForConditionalGeneration", "Model", CLASSIFIER_SUFFIX];
        let prefixes = family.class_prefixes.iter().flat_map(|prefix| [prefix.to_string(), format!("{prefix}Text")]);
        let mut classes = prefixes.flat_map(|prefix| suffixes.map(|suffix| format!("{prefix}{suffix}")));
        classes.any(|class| class.eq_ignore_ascii_case(name))
    };
    match architectures.first() {
        Some(first) if !architectures.iter().any(is_supported) => Err(unknown("architectures", first)),
        _ => Ok(()),
    }
}
