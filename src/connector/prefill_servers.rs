//! A decode server's client for the prefill servers that its operator has listed.
//!
//! A request names a prefill server only by its engine id, and never by an address. The decode server asks for blocks
//! by the keys of its own sequence, so a forged claim cannot get it the pages of another prompt or API key.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytemuck::Zeroable;
use futures_util::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;
use reqwest::{Client, Response, StatusCode, redirect};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use url::Url;

use super::block_format::Header;
use crate::engine::{BlockKey, BlockName, Namespace, RemotePrefill};

pub const TRANSFER_PATH: &str = "/kv_transfer";
/// The transfers from one prefill server at a time. Each has its own, so that one that hangs delays no other.
pub const MAX_STREAMS: usize = 2;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Asks a prefill server for blocks, and ends its lease on a prompt.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Claim {
    pub engine_id: String,
    pub request_id: String,
    /// The prompt's index in that request.
    pub prompt: usize,
    /// A hash of the weights and the arithmetic. It is absent if no block is wanted.
    pub namespace: Option<String>,
    pub keys: Vec<String>,
}

struct PrefillServer {
    url: Url,
    /// The engine id that it last answered to.
    engine_id: Mutex<Option<Arc<str>>>,
    streams: Arc<Semaphore>,
}

pub struct PrefillServers {
    servers: Vec<PrefillServer>,
    key: String,
    client: Client,
    timeout: Duration,
}

impl PrefillServers {
    pub fn new(urls: Vec<Url>, key: String, timeout: Duration) -> Result<Self> {
        // A proxy or a redirect would take the key to a host that is not listed.
        let client = Client::builder().no_proxy().redirect(redirect::Policy::none()).connect_timeout(CONNECT_TIMEOUT);
        let servers = urls
            .into_iter()
            .map(|url| PrefillServer { url, engine_id: Mutex::default(), streams: Semaphore::new(MAX_STREAMS).into() })
            .collect();
        Ok(Self { servers, key, client: client.build()?, timeout })
    }

    pub fn count(&self) -> usize {
        self.servers.len()
    }

    /// Sends a claim to the server with the engine id. If none is known to have it, all are asked.
    pub async fn claim(&self, remote: &RemotePrefill, wanted: Option<(Namespace, &[BlockKey])>) -> Result<BlockReader> {
        let claim = Claim {
            engine_id: remote.engine_id.to_string(),
            request_id: remote.lease.0.to_string(),
            prompt: remote.lease.1,
            namespace: wanted.map(|(namespace, _)| hex::encode(namespace.0)),
            keys: wanted.iter().flat_map(|(_, keys)| *keys).map(BlockKey::to_string).collect(),
        };
        let known = self.servers.iter().find(|server| server.engine_id.lock().as_ref() == Some(&remote.engine_id));
        let servers = known.map_or(&self.servers[..], std::slice::from_ref);
        let mut answers: FuturesUnordered<_> = servers.iter().map(|server| self.ask(server, &claim)).collect();
        let mut failure = None;
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(Some(reader)) => return Ok(reader),
                Ok(None) => {}
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.unwrap_or_else(|| anyhow!("no server of --prefill-urls made this request's kv_transfer_params")))
    }

    /// Returns `None` if the server has another engine id.
    async fn ask(&self, server: &PrefillServer, claim: &Claim) -> Result<Option<BlockReader>> {
        let url = format!("{}{TRANSFER_PATH}", server.url.as_str().trim_end_matches('/'));
        let answer = tokio::time::timeout(self.timeout, async {
            let permit = Arc::clone(&server.streams).acquire_many_owned(claim.namespace.is_some().into()).await?;
            anyhow::Ok((self.client.post(&url).bearer_auth(&self.key).json(claim).send().await?, permit))
        });
        let (response, _permit) =
            answer.await.with_context(|| format!("{url} took longer than --kv-transfer-timeout"))??;
        match response.status() {
            StatusCode::OK => *server.engine_id.lock() = Some(claim.engine_id.as_str().into()),
            StatusCode::GONE => return Ok(None),
            StatusCode::UNAUTHORIZED => bail!("{url} has another --kv-transfer-key"),
            StatusCode::CONFLICT => {
                bail!("{url} has other weights, another system_fingerprint or another cache layout")
            }
            StatusCode::NOT_FOUND => bail!("{url} needs --disaggregation-mode prefill"),
            other => bail!("{url} answered {other}"),
        }
        Ok(Some(BlockReader { response, unread: Default::default(), _permit }))
    }
}

/// Reads the blocks of a response, one after the other.
pub struct BlockReader {
    response: Response,
    unread: bytes::Bytes,
    _permit: OwnedSemaphorePermit,
}

impl BlockReader {
    pub async fn read(&mut self, name: &BlockName, max_length: usize) -> Result<Vec<u8>> {
        let mut header = Header::zeroed();
        self.fill(bytemuck::bytes_of_mut(&mut header)).await?;
        let mut bytes = vec![0; header.length(name, max_length).context("a block is wrong")?];
        self.fill(&mut bytes).await?;
        header.check(&bytes).context("a block is damaged").map(|()| bytes)
    }

    async fn fill(&mut self, mut target: &mut [u8]) -> Result<()> {
        while !target.is_empty() {
            if self.unread.is_empty() {
                let chunk = self.response.chunk().await?;
                self.unread =
                    chunk.context("the prefill server has evicted a block, or had another prompt or API key")?;
            }
            let part = self.unread.split_to(self.unread.len().min(target.len()));
            target.split_off_mut(..part.len()).unwrap_or_default().copy_from_slice(&part);
        }
        Ok(())
    }
}
