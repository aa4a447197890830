//! Reads the TOML file of `--config`.

use std::path::Path;

use anyhow::{Context, Result, anyhow};

use super::JsonObject;
use crate::fields::{FieldError, Fields, read_text};

/// Passes the file's keys to `take`, and names the file in that function's errors.
pub fn read<T>(path: &Path, take: impl FnOnce(Fields) -> Result<T, FieldError>) -> Result<T> {
    let text = read_text(path).with_context(|| format!("cannot read {}; check --config", path.display()))?;
    let mut table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let line =
            text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|&byte| byte == b'\n').count() + 1;
        anyhow!("{} is not valid TOML; mend line {line}: {}", path.display(), error.message())
    })?;
    // These keys take a single value as well as a list.
    for key in ["api_key", "served_model_name", "lora_modules", "prefill_urls"] {
        if let Some(value) = table.get_mut(key).filter(|value| !value.is_array()) {
            *value = vec![value.clone()].into();
        }
    }
    table_to_json(&table).and_then(|file| take(file.into())).map_err(|error| {
        anyhow!("{}: {error}; see `sconce serve --help`, whose flags are the keys, with _ for -", path.display())
    })
}

fn table_to_json(table: &toml::Table) -> Result<JsonObject, FieldError> {
    table.iter().map(|(key, value)| Ok((key.clone(), to_json(value, key)?))).collect()
}

/// Converts a TOML value to JSON. It refuses `nan` and `inf`, which serde would turn into null and thus into the
/// default.
fn to_json(value: &toml::Value, key: &str) -> Result<serde_json::Value, FieldError> {
    match value {
        toml::Value::Float(number) if !number.is_finite() => Err(FieldError::new(key, "must be a finite number")),
        toml::Value::Array(items) => items.iter().map(|item| to_json(item, key)).collect(),
        toml::Value::Table(table) => table_to_json(table).map(Into::into),
        other => serde_json::to_value(other).map_err(|error| FieldError::new(key, error)),
    }
}
