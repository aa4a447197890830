//! Reads the settings that Anthropic nests in objects.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::fields::{FieldError, Fields, wire};

wire! {
    pub struct MessagesSettings {
        /// Without it, the model thinks if it does so in chat completions.
        optional thinking: Fields as ThinkingConfig;
        optional output_config: Fields as OutputConfig = Fields::default();
        /// The older spelling of `output_config.format`.
        optional output_format: Fields as OutputFormat;
        /// Strings that end the answer.
        optional stop_sequences: Vec<String>;
    }
}

wire! {
    struct ThinkingConfig {
        required r#type: ThinkingMode;
        optional budget_tokens: i64;
    }
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ThinkingMode {
    Enabled,
    Adaptive,
    BetweenTools,
    Disabled,
}

wire! {
    struct OutputConfig {
        /// A level of `reasoning_effort`.
        optional effort: String;
        optional format: Fields as OutputFormat;
    }
}

wire! {
    struct OutputFormat {
        required r#type: OutputFormatType;
        /// A JSON schema. A keyword that cannot be enforced is an error.
        required schema: Map<String, Value>;
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum OutputFormatType {
    JsonSchema,
}

/// Moves each setting to the top level, under its path, where the aliases of `compat` find it.
pub fn flatten_settings(fields: &mut Fields, can_think: bool) -> Result<(), FieldError> {
    let MessagesSettings { thinking, mut output_config, output_format, stop_sequences } =
        MessagesSettings::take(fields)?;
    fields.fill("stop_sequences", stop_sequences);
    if let Some(thinking) = thinking {
        flatten_thinking(thinking, fields, can_think).map_err(|error| error.within("thinking"))?;
    }
    let OutputConfig { effort, format } =
        OutputConfig::take(&mut output_config).map_err(|error| error.within("output_config"))?;
    fields.fill("output_config.effort", effort);
    fields.add_unread("output_config", &output_config);
    for (path, format) in [("output_config.format", format), ("output_format", output_format)] {
        let Some(mut format) = format else { continue };
        let OutputFormat { r#type: OutputFormatType::JsonSchema, schema } =
            OutputFormat::take(&mut format).map_err(|error| error.within(path))?;
        fields.fill(&format!("{path}.schema"), schema);
        fields.add_unread(path, &format);
    }
    Ok(())
}

fn flatten_thinking(mut thinking: Fields, fields: &mut Fields, can_think: bool) -> Result<(), FieldError> {
    let ThinkingConfig { r#type: mode, budget_tokens } = ThinkingConfig::take(&mut thinking)?;
    fields.fill("thinking.type", mode != ThinkingMode::Disabled);
    if mode == ThinkingMode::BetweenTools {
        fields.add_ignored("thinking.between_tools");
    }
    // Agents send a budget to every model. One that never thinks keeps to it anyway.
    fields.fill("thinking.budget_tokens", budget_tokens.filter(|_| can_think));
    fields.add_unread("thinking", &thinking);
    Ok(())
}
