//! Collects one choice's routes, and encodes them while they are written, so the encoded text is never held.

use std::fmt;
use std::sync::Arc;

use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD;
use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use super::fields::{RoutesForm, RoutesRequest, RoutesShape};
use crate::backend::allocator::BLOCK_OVERHEAD;
use crate::budget::{BudgetError, Reservation};
use crate::engine::{ExpertId, PromptOutput, Request, TokenOutput, npy};

/// How many ids are encoded at a time.
const BLOCK_IDS: usize = 768;

pub struct RoutesBuffer {
    requested: RoutesRequest,
    prompt_tokens: usize,
    /// The position of the first row in `prompt`.
    reported_start: usize,
    /// The prompt's choices share its rows, and the engine's part of the budget counts them.
    prompt: Option<Arc<PromptOutput>>,
    has_token: bool,
    /// The rows of the generated tokens. They stay apart, because a single list might take twice their memory.
    rows: Vec<Vec<ExpertId>>,
    reservation: Reservation,
}

impl RoutesBuffer {
    /// Reserves the memory for the tokens that the choice is sure to have. A stream holds its routes to the end too.
    pub fn new(requested: RoutesRequest, request: &Request, choice: usize) -> Result<Box<Self>, BudgetError> {
        Ok(Box::new(Self {
            reservation: request.account.reserve(Self::bytes(requested.shape, request.guaranteed_tokens(choice)))?,
            prompt_tokens: request.prompts[choice / request.options.n].tokens.len(),
            reported_start: request.options.routes.map_or(0, |options| options.start),
            prompt: None,
            has_token: false,
            rows: Vec::new(),
            requested,
        }))
    }

    fn bytes(RoutesShape { layers, top_k, .. }: RoutesShape, rows: usize) -> usize {
        let row_bytes = layers * top_k * size_of::<ExpertId>() + BLOCK_OVERHEAD + 2 * size_of::<Vec<ExpertId>>();
        size_of::<Self>() + BLOCK_OVERHEAD + rows * row_bytes
    }

    pub fn form(&self) -> RoutesForm {
        self.requested.form
    }

    /// Moves the routes out of the output's token.
    pub fn push(&mut self, output: &mut TokenOutput) -> Result<(), BudgetError> {
        self.prompt = self.prompt.take().or_else(|| output.prompt.clone());
        let Some(token) = &mut output.token else { return Ok(()) };
        if std::mem::replace(&mut self.has_token, true) {
            self.reservation.grow_to(Self::bytes(self.requested.shape, self.rows.len() + 1))?;
            self.rows.push(std::mem::take(&mut token.routes));
        }
        Ok(())
    }

    /// A row for each token from the start on, except the last token. It is `None` if rows are missing, because the
    /// choice was aborted during its prefill.
    pub fn encoded(&self) -> Option<EncodedRoutes<'_>> {
        let RoutesRequest { form, shape, .. } = self.requested;
        let (start, row_ids) = (self.requested.start(self.prompt_tokens), shape.layers * shape.top_k);
        let offset = |position: usize| (position - self.reported_start) * row_ids;
        let prompt = match self.prompt_tokens - usize::from(!self.has_token) {
            end if end <= start => &[],
            end => self.prompt.as_ref()?.routes.get(offset(start)..offset(end))?,
        };
        let is_whole = self.rows.iter().all(|row| row.len() == row_ids);
        is_whole.then_some(EncodedRoutes(Array { form, shape, prompt, rows: &self.rows }))
    }
}

// Routes as a JSON string in base64.
#[derive(JsonSchema)]
#[schemars(transparent, inline)]
pub struct EncodedRoutes<'a>(#[schemars(with = "String")] Array<'a>);

impl Serialize for EncodedRoutes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

struct Array<'a> {
    form: RoutesForm,
    shape: RoutesShape,
    prompt: &'a [ExpertId],
    rows: &'a [Vec<ExpertId>],
}

impl Array<'_> {
    fn npy_header(&self, dtype: &str) -> Vec<u8> {
        let RoutesShape { layers, top_k, .. } = self.shape;
        let rows = self.prompt.len() / (layers * top_k) + self.rows.len();
        npy::header(dtype, &[rows, layers, top_k])
    }
}

impl fmt::Display for Array<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (mut bytes, id_bytes) = match self.form {
            RoutesForm::Sglang => (Vec::new(), 4),
            RoutesForm::Vllm if self.shape.num_experts <= 256 => (self.npy_header("|u1"), 1),
            RoutesForm::Vllm => (self.npy_header("<u2"), 2),
        };
        for ids in self.prompt.chunks(BLOCK_IDS).chain(self.rows.iter().map(Vec::as_slice)) {
            ids.iter().for_each(|&id| bytes.extend_from_slice(&u32::from(id).to_le_bytes()[..id_bytes]));
            // Groups of three bytes need no padding. The rest waits for the next ids.
            let whole = bytes.len() / 3 * 3;
            Base64Display::new(&bytes[..whole], &STANDARD).fmt(out)?;
            bytes.drain(..whole);
        }
        Base64Display::new(&bytes, &STANDARD).fmt(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No fixture has that many experts. The expected text is from `np.save` and Python's `b64encode`.
    #[test]
    fn ids_take_two_bytes_only_with_more_than_256_experts() {
        let encode = |form, num_experts| {
            let shape = RoutesShape { layers: 1, top_k: 2, num_experts };
            Array { form, shape, prompt: &[1, num_experts as ExpertId - 1], rows: &[vec![7, 0]] }.to_string()
        };
        assert_eq!(
            encode(RoutesForm::Vllm, 256),
            "k05VTVBZAQB2AHsnZGVzY3InOiAnfHUxJywgJ2ZvcnRyYW5fb3JkZXInOiBGYWxzZSwgJ3NoYXBlJzogKDIsIDEsIDIp\
             LCB9ICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgIAoB/wcA"
        );
        assert_eq!(
            encode(RoutesForm::Vllm, 257),
            "k05VTVBZAQB2AHsnZGVzY3InOiAnPHUyJywgJ2ZvcnRyYW5fb3JkZXInOiBGYWxzZSwgJ3NoYXBlJzogKDIsIDEsIDIp\
             LCB9ICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgIAoBAAABBwAAAA=="
        );
        assert_eq!(encode(RoutesForm::Sglang, 257), "AQAAAAABAAAHAAAAAAAAAA==");
    }
}
