//! The request fields that say whether routes are returned, from which position, and in which form.

use crate::engine::RoutesOptions;
use crate::fields::{AtLeast, FieldError, Fields, wire};

const PROMPT_START: &str = "routed_experts_prompt_start";
pub const START_LEN: AtLeast<i64> = AtLeast(-1);

wire! {
    pub struct RoutesFields {
        /// True returns the first choice's routed experts in `sglext`, as SGLang does, and false returns none. If it is
        /// absent, a server with `--enable-return-routed-experts` puts them in each unstreamed choice, as vLLM does.
        optional return_routed_experts: bool;
        /// With `return_routed_experts`, leave out this many tokens. -1 starts at the prompt's last token.
        optional routed_experts_start_len: i64, START_LEN;
        /// Put the routed experts in each choice, in a stream too, and leave out this many tokens.
        optional routed_experts_prompt_start: usize;
    }
}

/// The sizes of the routes of a model that records them.
#[derive(Clone, Copy)]
pub struct RoutesShape {
    /// All layers count, including the dense ones.
    pub layers: usize,
    pub top_k: usize,
    pub num_experts: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum RoutesForm {
    /// A `.npy` file with the narrowest unsigned type that holds every expert of the model.
    Vllm,
    /// Little-endian int32 without a header.
    Sglang,
}

#[derive(Clone, Copy)]
pub struct RoutesRequest {
    pub form: RoutesForm,
    pub(super) shape: RoutesShape,
    /// `None` is each prompt's last token.
    start: Option<usize>,
}

impl RoutesRequest {
    /// A request with `return_routed_experts`. `shape` is the server's.
    pub fn sglang(shape: Option<RoutesShape>, start_len: i64) -> Result<Self, FieldError> {
        let reason = "needs a server that was started with --enable-return-routed-experts";
        let shape = shape.ok_or_else(|| FieldError::new("return_routed_experts", reason))?;
        Ok(Self { form: RoutesForm::Sglang, shape, start: start_len.try_into().ok() })
    }

    /// Reads the fields of the OpenAI routes. vLLM's clients have no field to ask with, so their form is the default.
    pub fn take(shape: Option<RoutesShape>, fields: &mut Fields, is_stream: bool) -> Result<Option<Self>, FieldError> {
        let RoutesFields {
            return_routed_experts: is_wanted,
            routed_experts_start_len: start_len,
            routed_experts_prompt_start: prompt_start,
        } = RoutesFields::take(fields)?;
        let vllm = |shape| Self { form: RoutesForm::Vllm, shape, start: Some(prompt_start.unwrap_or(0)) };
        let request = match is_wanted {
            Some(false) => None,
            Some(true) => {
                let sglang = Self::sglang(shape, start_len.unwrap_or(0))?;
                Some(if prompt_start.is_some() { vllm(sglang.shape) } else { sglang })
            }
            None => shape.filter(|_| !is_stream || prompt_start.is_some()).map(vllm),
        };
        // Some trainers send a start even to a server that returns no routes. One that is not used is named as ignored.
        let form = request.map(|request| request.form);
        fields.fill(PROMPT_START, prompt_start.filter(|_| form != Some(RoutesForm::Vllm)));
        fields.fill(RoutesOptions::START_FIELD, start_len.filter(|_| form != Some(RoutesForm::Sglang)));
        Ok(request)
    }

    /// The position of the first row, for a prompt of this length.
    pub(super) fn start(&self, prompt_tokens: usize) -> usize {
        self.start.unwrap_or(prompt_tokens.saturating_sub(1))
    }

    /// What the engine must report, if the request's shortest prompt has this length.
    pub fn options(&self, prompt_tokens: usize) -> RoutesOptions {
        RoutesOptions { start: self.start(prompt_tokens), layers: self.shape.layers, top_k: self.shape.top_k }
    }

    /// The client's name for a field in the engine's errors.
    pub fn client_name(&self, field: String) -> String {
        if self.form == RoutesForm::Vllm && field == RoutesOptions::START_FIELD { PROMPT_START.into() } else { field }
    }
}
