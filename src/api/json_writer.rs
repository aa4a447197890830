//! Writes JSON with bounded memory. A large body is serialised on a thread of its own, as fast as the client reads it.

use std::cell::Cell;
use std::io::{self, Write};
use std::sync::Arc;

use axum::body::Bytes;
use futures_util::{Stream, StreamExt, stream};
use schemars::JsonSchema;
use serde::{Serialize, Serializer};
use tokio::sync::mpsc;

use super::ApiError;
use crate::backend::priority::lower_thread_priority;
use crate::budget::{Account, Reservation};

/// A body up to this size is written at once, and a larger one in chunks of this size.
const CHUNK_BYTES: usize = 128 << 10;
const STACK_BYTES: usize = 256 << 10;
/// The thread's stack, plus the chunks in the channel and in the connection's buffer.
const THREAD_BYTES: usize = STACK_BYTES + 6 * CHUNK_BYTES;

// A JSON array that is serialised from an iterator, so it can be serialised only once.
#[derive(JsonSchema)]
#[schemars(transparent, inline)]
pub struct List<'a, T>(#[schemars(with = "Vec<T>")] Cell<Option<Box<dyn Iterator<Item = T> + 'a>>>);

impl<'a, T> List<'a, T> {
    pub fn of(items: impl IntoIterator<Item = T> + 'a) -> Self {
        Self(Cell::new(Some(Box::new(items.into_iter()))))
    }
}

impl<T: Serialize> Serialize for List<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.take().expect("a list is written once"))
    }
}

pub struct Writer {
    chunk: Vec<u8>,
    /// Without a sender, output beyond one chunk is an error.
    sender: Option<mpsc::Sender<Bytes>>,
}

impl Writer {
    pub fn json(&mut self, value: &impl Serialize) -> io::Result<()> {
        Ok(serde_json::to_writer(self, value)?)
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.chunk.len() == CHUNK_BYTES {
            self.flush()?;
        }
        self.chunk.write(&bytes[..bytes.len().min(CHUNK_BYTES - self.chunk.len())])
    }

    fn flush(&mut self) -> io::Result<()> {
        let sender = self.sender.as_ref().ok_or(io::ErrorKind::FileTooLarge)?;
        let chunk = std::mem::replace(&mut self.chunk, Vec::with_capacity(CHUNK_BYTES));
        sender.blocking_send(chunk.into()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

/// Bytes that count against their request's budget until the connection has sent them.
struct Reserved(Vec<u8>, #[expect(dead_code, reason = "it is only dropped")] Reservation);

impl AsRef<[u8]> for Reserved {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub enum JsonBody {
    Whole(Bytes),
    Chunked(mpsc::Receiver<Bytes>, Reservation),
}

impl JsonBody {
    /// `write` runs a second time if the body turns out to be larger than one chunk.
    pub fn new(
        account: &Arc<Account>,
        write: impl Fn(&mut Writer) -> io::Result<()> + Send + 'static,
    ) -> Result<Self, ApiError> {
        let mut writer = Writer { chunk: Vec::with_capacity(512), sender: None };
        if write(&mut writer).is_ok() {
            let reservation = account.reserve(writer.chunk.capacity())?;
            return Ok(Self::Whole(Bytes::from_owner(Reserved(writer.chunk, reservation))));
        }
        let (reservation, (sender, chunks)) = (account.reserve(THREAD_BYTES)?, mpsc::channel(1));
        let mut writer = Writer { chunk: Vec::with_capacity(CHUNK_BYTES), sender: Some(sender) };
        let work = move || {
            lower_thread_priority();
            // Writing fails only if the client has disconnected.
            let _ = write(&mut writer).and_then(|()| writer.flush());
            // `write` must be dropped before the channel closes, because the receiver then expects to be the only owner
            // of the data that `write` captured.
            drop(write);
            drop(writer);
        };
        std::thread::Builder::new()
            .name("json".into())
            .stack_size(STACK_BYTES)
            .spawn(work)
            .map_err(ApiError::internal)?;
        Ok(Self::Chunked(chunks, reservation))
    }

    pub fn into_stream(self) -> impl Stream<Item = Bytes> + Send {
        match self {
            Self::Whole(bytes) => stream::iter([bytes]).left_stream(),
            Self::Chunked(mut chunks, reservation) => stream::poll_fn(move |context| {
                let _held = &reservation;
                chunks.poll_recv(context)
            })
            .right_stream(),
        }
    }
}
