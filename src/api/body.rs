//! Receives a request's body, parses it as JSON whatever its content type, and has its route validate the fields.

use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use futures_util::future::OptionFuture;
use tokio::sync::Semaphore;

use super::access::ApiKeyIndex;
use super::adapters::NamedAdapter;
use super::drain_body::Deadline;
use super::request_context::{FallbackSeed, RequestContext};
use super::{ApiError, Server};
use crate::backend::priority::lower_thread_priority;
use crate::budget::{self, Account, Reservation};
use crate::engine::RemotePrefill;
use crate::fields::{FieldError, Fields, TokenIds, decode, in_plain_words, parse_body, wire};
use crate::sampling::grammar::{Lane, RequestCompiler};

/// Parsing a large body takes much time and memory, so each size class has a limit on how many are parsed at once.
/// Small bodies never wait.
static LARGE_BODIES: [(usize, Semaphore); 2] =
    [(2 << 20, Semaphore::const_new(2)), (64 << 10, Semaphore::const_new(4))];

wire! {
    pub struct ModelField {
        /// One of the served model's names, or that of an adapter. It may be left out or empty.
        optional model: String;
    }
}

pub struct Body {
    pub context: RequestContext,
    bytes: Vec<u8>,
    reservation: Reservation,
}

impl FromRequest<Arc<Server>> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self, ApiError> {
        let context = RequestContext::open(server, &request)?;
        let mut body = Self { reservation: context.account.empty_reservation(), bytes: Vec::new(), context };
        let Deadline(deadline) = *request.extensions().get().expect("every request has a deadline");
        let limit = server.limits().request_seconds;
        let too_slow = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body took longer than {limit}"));
        tokio::time::timeout_at(deadline, body.receive(request)).await.map_err(too_slow)??;
        body.context.log.body_bytes.get_or_init(|| body.bytes.len());
        Ok(body)
    }
}

/// Closes the account when the request's task is dropped, which happens when the client disconnects. That stops the
/// work on the blocking thread.
struct CloseOnDrop(Option<Arc<Account>>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(|account| account.close());
    }
}

/// What a route needs, beside the fields, to validate a request.
pub struct CheckContext<'a> {
    pub server: &'a Server,
    pub api_key: Option<ApiKeyIndex>,
    pub is_openai_sdk: bool,
    pub fallback_seed: Option<FallbackSeed>,
    /// The adapter that the field `model` names.
    pub adapter: Option<NamedAdapter>,
    /// The token ids of the route's `ids_field`, which are parsed separately from the other fields.
    pub ids: Option<TokenIds>,
    pub grammars: RequestCompiler<'a>,
    /// On a decode server, what the field `kv_transfer_params` names.
    pub remote_prefill: Option<RemotePrefill>,
}

/// A route's function that validates its fields. It runs a second time if it had to wait for the grammar compiler.
pub type Check<T> = fn(&mut CheckContext, &mut Fields) -> Result<T, ApiError>;

impl Body {
    /// Memory is reserved as the bytes arrive, so that a client cannot hold memory with `Content-Length` alone.
    async fn receive(&mut self, request: Request) -> Result<(), ApiError> {
        let limit = self.context.server.limits().body_bytes;
        let too_large = || ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is past {limit}"));
        let announced =
            request.headers().get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
        let max_bytes =
            Some(announced.unwrap_or(limit.max)).filter(|&max_bytes| max_bytes <= limit.max).ok_or_else(too_large)?;
        let mut chunks = request.into_body().into_data_stream();
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk
                .map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, format!("cannot read the body: {error}")))?;
            let length =
                Some(self.bytes.len() + chunk.len()).filter(|&length| length <= max_bytes).ok_or_else(too_large)?;
            if length > self.bytes.capacity() {
                let capacity = (2 * length).min(max_bytes);
                self.reservation.grow_to(capacity)?;
                self.bytes.reserve_exact(capacity - self.bytes.len());
            }
            self.bytes.extend_from_slice(&chunk);
        }
        Ok(())
    }

    /// Treats an empty body as `{}`, for routes without required fields.
    pub fn or_empty(self) -> Self {
        if self.bytes.is_empty() { Self { bytes: b"{}".into(), ..self } } else { self }
    }

    /// Like [`Self::read`], for a route that generates. A server whose queue is full refuses before it parses the body.
    pub async fn admit<T: Send + 'static>(
        self,
        ids_field: Option<&'static str>,
        check: Check<T>,
    ) -> Result<(RequestContext, T), ApiError> {
        self.context.check_admission()?;
        self.read(ids_field, check).await
    }

    /// Parses the body and runs `check` on a blocking thread, because parsing, tokenizing and compiling would delay
    /// other clients' streams. The request is charged for the memory that the result holds. All waiting happens here,
    /// in async code, where it occupies no thread.
    pub async fn read<T: Send + 'static>(
        self,
        ids_field: Option<&'static str>,
        check: Check<T>,
    ) -> Result<(RequestContext, T), ApiError> {
        let (body, mut lane) = (Arc::new(self), None);
        let mut disconnect_guard = CloseOnDrop(Some(Arc::clone(&body.context.account)));
        loop {
            let readers = LARGE_BODIES.iter().find(|(least, _)| lane.is_none() && body.bytes.len() >= *least);
            let permit = OptionFuture::from(readers.map(|(_, readers)| readers.acquire())).await;
            let _permit = OptionFuture::from(lane.map(|lane| body.context.server.grammars.wait_for(lane))).await;
            let shared = Arc::clone(&body);
            let work = tokio::task::spawn_blocking(move || {
                let Self { context, bytes, .. } = &*shared;
                let work = move || context.account.track(|| parse(context, bytes, ids_field, lane, check))?;
                if permit.is_some() || lane.is_some() { at_low_priority(work)? } else { work() }
            });
            match work.await.map_err(ApiError::internal)? {
                Err(error) if error.awaited_lane.is_some() => lane = error.awaited_lane,
                outcome => {
                    disconnect_guard.0 = None;
                    return Ok((body.context.clone(), outcome?));
                }
            }
        }
    }
}

/// Runs `work` on a new thread, because a thread's priority cannot be raised again once it is lowered.
fn at_low_priority<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, ApiError> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("reader".into()).spawn_scoped(scope, || {
            lower_thread_priority();
            work()
        });
        let busy = |error| ApiError::new(StatusCode::TOO_MANY_REQUESTS, format!("cannot start a thread: {error}"));
        Ok(thread.map_err(busy)?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

fn parse<T>(
    context @ RequestContext { server, log, api_key, is_openai_sdk, .. }: &RequestContext,
    bytes: &[u8],
    ids_field: Option<&str>,
    lane: Option<Lane>,
    check: Check<T>,
) -> Result<T, ApiError> {
    // Decoding to UTF-8 may copy the body.
    budget::reserve_ahead(bytes.len() * 3 / 2)?;
    let parsed = decode(bytes).and_then(|text| parse_body(&text, server.limits().json_depth, ids_field));
    let (mut fields, ids) = parsed.map_err(|error| {
        let cause: String = in_plain_words(error).chars().take(200).collect();
        ApiError::new(StatusCode::BAD_REQUEST, format!("the body must be a JSON object: {cause}"))
    })?;
    let model = ModelField::take(&mut fields)?.model.filter(|name| !name.is_empty());
    let adapter = model.map_or(Ok(None), |requested| context.set_model(&requested))?;
    let grammars = server.grammars.for_request(lane);
    let remote_prefill = if server.is_decode_server() { take_remote_prefill(&mut fields)? } else { None };
    let checked = check(
        &mut CheckContext {
            server,
            api_key: *api_key,
            is_openai_sdk: *is_openai_sdk,
            fallback_seed: context.fallback_seed,
            adapter,
            ids,
            grammars,
            remote_prefill,
        },
        &mut fields,
    )?;
    log.ignored.get_or_init(|| server.unknown_fields.report(&fields));
    Ok(checked)
}

fn take_remote_prefill(fields: &mut Fields) -> Result<Option<RemotePrefill>, FieldError> {
    const NAME: &str = "kv_transfer_params";
    let Some(mut params) = fields.take::<Fields>(NAME)? else { return Ok(None) };
    let mut take_id = |name| params.take_if::<Arc<str>>(name, "at most 256 bytes", |id| id.len() <= 256);
    let (engine_id, request_id) = (take_id("remote_engine_id"), take_id("remote_request_id"));
    let ids = engine_id.and_then(|engine_id| Ok(engine_id.zip(request_id?))).map_err(|error| error.within(NAME))?;
    fields.add_unread(NAME, &params);
    Ok(ids.map(|(engine_id, request_id)| RemotePrefill { engine_id, lease: (request_id, 0) }))
}
