//! The request fields that say how an output's tokens become text.

use crate::engine::TextOptions;
use crate::fields::{FieldError, Fields, Limits, OneOrMany, wire};

wire! {
    pub struct TextFields {
        /// Strings that end the output. In chat they apply only to the answer.
        optional stop: OneOrMany<String>;
        /// Keep the stop string or token in the text.
        optional include_stop_str_in_output: bool = false;
        /// Leave special tokens out of the text.
        optional skip_special_tokens: bool = true;
    }
}

pub fn take_text_options(fields: &mut Fields, limits: &Limits) -> Result<TextOptions, FieldError> {
    let requested = TextFields::take(fields)?;
    let stops = requested.stop.map(OneOrMany::into_vec).unwrap_or_default();
    limits.stop_strings.check("stop", stops.len())?;
    stops.iter().try_for_each(|stop| limits.stop_bytes.check("stop", stop.len()))?;
    if stops.iter().any(String::is_empty) {
        return Err(FieldError::new("stop", "a stop string must not be empty"));
    }
    Ok(TextOptions {
        stops: stops.into(),
        include_stop: requested.include_stop_str_in_output,
        skip_special_tokens: requested.skip_special_tokens,
        split_reasoning: false,
    })
}
