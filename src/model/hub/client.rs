//! An HTTP client for one repository on the Hub. Every request has a timeout, and is retried after a transient failure.

use std::cell::{Cell, OnceCell};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use reqwest::header::{ACCEPT_ENCODING, CONTENT_LENGTH, ETAG, LINK, LOCATION, RANGE};
use reqwest::{Method, Response, StatusCode, Url, redirect};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::runtime::Runtime;
use tokio::time::timeout;

use super::checksum::is_commit_hash;
use super::environment::{self, DEFAULT_TIMEOUT};
use crate::model::files::stays_inside;

pub const MAX_ATTEMPTS: u32 = 5;
const MAX_REDIRECTS: usize = 10;
/// A wait that lasts longer than this is logged.
pub const STALL_WARNING_AFTER: Duration = Duration::from_secs(20);

/// A failure of the Hub or the network, as opposed to one of the model or the disk.
#[derive(Debug, thiserror::Error)]
pub enum HubError {
    #[error("{0}")]
    Transient(String),
    #[error("the Hub answers {0}; check the id and --revision, and set HF_TOKEN for a gated or private model")]
    Refused(String),
}

pub fn transient(cause: impl Into<String>) -> anyhow::Error {
    HubError::Transient(cause.into()).into()
}

pub struct RemoteFile {
    pub name: String,
    pub url: Url,
    pub etag: String,
    pub size: Option<u64>,
}

pub struct Client {
    id: String,
    endpoint: Url,
    token: Option<String>,
    metadata_timeout: Duration,
    pub download_timeout: Duration,
    http: reqwest::Client,
    /// This is `None` only while the client is being dropped.
    runtime: Option<Runtime>,
    listing: OnceCell<Vec<String>>,
}

impl Client {
    pub fn new(id: &str) -> Result<Self> {
        let http = reqwest::Client::builder().user_agent(concat!("sconce/", env!("CARGO_PKG_VERSION")));
        Ok(Self {
            id: id.into(),
            endpoint: environment::endpoint()?,
            token: environment::token(),
            metadata_timeout: environment::timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: environment::timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
            http: http.redirect(redirect::Policy::none()).build().map_err(network_error)?,
            runtime: Some(tokio::runtime::Builder::new_current_thread().enable_all().build()?),
            listing: OnceCell::new(),
        })
    }

    /// Returns the commit that `revision` names now.
    pub fn resolve(&self, revision: &str, attempts: u32) -> Result<String> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let attempt = |_: &Cell<bool>| {
            let response =
                self.send(Method::HEAD, self.file_url(revision, "config.json"), None, self.metadata_timeout)?;
            let commit = match header(&response, "x-repo-commit") {
                Some(commit) => commit.into(),
                // A mirror may not name the commit of a file that is missing.
                None if response.status() == StatusCode::NOT_FOUND => {
                    self.get_json::<Revision>(self.api_url("revision", revision))?.0.sha
                }
                None => check_status(response).map(|_| String::new())?,
            };
            is_commit_hash(&commit).then_some(commit).ok_or_else(|| transient("the answer names no commit"))
        };
        let task = format!("find revision {revision} of {}", self.id);
        self.retry(&task, attempts, self.metadata_timeout, attempt)
    }

    pub fn list(&self, commit: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Entry {
            r#type: String,
            path: String,
        }
        if let Some(files) = self.listing.get() {
            return Ok(files.clone());
        }
        let (task, mut first) = (format!("list the files of {}", self.id), self.api_url("tree", commit));
        first.set_query(Some("recursive=true"));
        let (mut files, mut page) = (Vec::new(), Some(first));
        while let Some(url) = page {
            let entries: Vec<Entry>;
            (entries, page) = self.retry(&task, MAX_ATTEMPTS, self.metadata_timeout, |_| self.get_json(url.clone()))?;
            let paths = entries.into_iter().filter(|entry| entry.r#type == "file").map(|entry| entry.path);
            files.extend(paths.filter(|path| stays_inside(path)));
        }
        Ok(self.listing.get_or_init(|| files).clone())
    }

    /// Returns the file's ETag and size, or `None` if the commit has no such file.
    pub fn head(&self, commit: &str, file: &str) -> Result<Option<RemoteFile>> {
        let url = self.file_url(commit, file);
        self.retry(&format!("find {file} of {}", self.id), MAX_ATTEMPTS, self.metadata_timeout, |_| {
            let response = self.send(Method::HEAD, url.clone(), None, self.metadata_timeout)?;
            if response.status() == StatusCode::NOT_FOUND {
                let is_missing = match header(&response, "x-error-code") {
                    Some(code) => code == "EntryNotFound",
                    None => header(&response, "x-repo-commit").is_some() || self.confirms_missing(commit, file)?,
                };
                if is_missing {
                    return Ok(None);
                }
            }
            let response = check_status(response)?;
            let etag = header(&response, "x-linked-etag").or(header(&response, ETAG.as_str())).unwrap_or_default();
            let etag = etag.trim_start_matches("W/").trim_matches('"');
            if etag.is_empty() || etag.contains('/') || !stays_inside(etag) {
                return Err(transient("the answer has no usable ETag"));
            }
            let length = header(&response, CONTENT_LENGTH.as_str()).filter(|_| response.status().is_success());
            let size = header(&response, "x-linked-size").or(length).and_then(|size| size.parse().ok());
            Ok(Some(RemoteFile { name: file.into(), url: url.clone(), etag: etag.into(), size }))
        })
    }

    /// A 404 without the Hub's headers may come from a broken proxy, so this checks the commit's file list. If a mirror
    /// gives no file lists, it must at least still know the commit.
    fn confirms_missing(&self, commit: &str, file: &str) -> Result<bool> {
        match self.list(commit) {
            Ok(files) => Ok(files.iter().all(|name| name != file)),
            Err(error) if matches!(error.downcast_ref(), Some(HubError::Refused(_))) => {
                self.resolve(commit, 1).map(|_| true)
            }
            Err(error) => Err(error),
        }
    }

    pub fn get(&self, url: &Url, range: Option<&str>) -> Result<Response> {
        check_status(self.send(Method::GET, url.clone(), range, self.download_timeout)?)
    }

    /// Calls `attempt` until it succeeds or has failed [`MAX_ATTEMPTS`] times in a row. An attempt that sets its flag
    /// has made progress, which restarts the count.
    pub fn retry_download<T>(&self, file: &str, attempt: impl FnMut(&Cell<bool>) -> Result<T>) -> Result<T> {
        self.retry(&format!("download {file} of {}", self.id), MAX_ATTEMPTS, self.download_timeout, attempt)
    }

    fn retry<T>(
        &self,
        task: &str,
        attempts: u32,
        timeout: Duration,
        mut attempt: impl FnMut(&Cell<bool>) -> Result<T>,
    ) -> Result<T> {
        let (mut failures, has_progressed) = (0, Cell::new(false));
        loop {
            let error = match attempt(&has_progressed) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            failures = if has_progressed.take() { 1 } else { failures + 1 };
            // An error with a source comes from a nested call of `retry`, which has used up its own attempts.
            let is_retryable = matches!(error.downcast_ref(), Some(HubError::Transient(_))) && error.source().is_none();
            if !is_retryable || failures == attempts {
                let hub = self.endpoint.origin().ascii_serialization();
                let tries = if failures > 1 { format!(" in {failures} attempts") } else { String::new() };
                return Err(error.context(format!("cannot {task} at {hub}{tries}")));
            }
            let backoff = timeout.min(DEFAULT_TIMEOUT) / 10 * (1 << (failures - 1));
            tracing::warn!("cannot {task}: {error}; trying again in {backoff:?}");
            std::thread::sleep(backoff);
        }
    }

    pub fn block_on<T>(&self, limit: Duration, future: impl Future<Output = reqwest::Result<T>>) -> Result<T> {
        self.runtime.as_ref().context("the client is closed")?.block_on(async {
            let mut future = pin!(timeout(limit, future));
            let outcome = match timeout(STALL_WARNING_AFTER, &mut future).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    tracing::warn!("the Hub has sent nothing for {STALL_WARNING_AFTER:?}; waiting for up to {limit:?}");
                    future.await
                }
            };
            outcome.map_err(|_| transient(format!("nothing came for {limit:?}")))?.map_err(network_error)
        })
    }

    /// Returns the parsed body, and the URL of the next page if there is one.
    fn get_json<T: DeserializeOwned>(&self, url: Url) -> Result<(T, Option<Url>)> {
        let mut response = check_status(self.send(Method::GET, url, None, self.metadata_timeout)?)?;
        let mut links = header(&response, LINK.as_str()).unwrap_or_default().split('<');
        let next = links.find_map(|link| link.split_once('>').filter(|link| link.1.contains("rel=\"next\"")));
        let next = next.and_then(|(url, _)| response.url().join(url).ok());
        let mut body = Vec::new();
        while let Some(bytes) = self.block_on(self.metadata_timeout, response.chunk())? {
            body.extend(bytes);
        }
        Ok((serde_json::from_slice(&body).map_err(|error| transient(format!("its JSON is wrong: {error}")))?, next))
    }

    /// Follows redirects, except when a HEAD request is redirected to a file's storage, because only the Hub's own
    /// response has the checksum.
    fn send(&self, method: Method, mut url: Url, range: Option<&str>, limit: Duration) -> Result<Response> {
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.http.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(token) = self.token.as_ref().filter(|_| url.origin() == self.endpoint.origin()) {
                request = request.bearer_auth(token);
            }
            if let Some(range) = range {
                request = request.header(RANGE, range);
            }
            let response = self.block_on(limit, async { request.send().await })?;
            let location = header(&response, LOCATION.as_str()).filter(|_| response.status().is_redirection());
            let Some(next) = location.and_then(|location| url.join(location).ok()) else { return Ok(response) };
            let is_storage = header(&response, "x-linked-size").is_some()
                || header(&response, "x-linked-etag").is_some() && next.origin() != url.origin();
            if method == Method::HEAD && is_storage {
                return Ok(response);
            }
            url = next;
        }
        Err(transient("there are too many redirects"))
    }

    fn file_url(&self, revision: &str, file: &str) -> Url {
        self.url(self.id.split('/').chain(["resolve", revision]).chain(file.split('/')))
    }

    fn api_url(&self, route: &str, revision: &str) -> Url {
        self.url(["api", "models"].into_iter().chain(self.id.split('/')).chain([route, revision]))
    }

    fn url<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an http address has a path").pop_if_empty().extend(segments);
        url
    }
}

impl Drop for Client {
    /// Dropping the runtime normally would wait for a DNS lookup that hangs.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn check_status(response: Response) -> Result<Response> {
    let status = response.status();
    match status.as_u16() {
        ..400 => Ok(response),
        408 | 429 | 500.. => Err(transient(format!("the Hub answers {status}"))),
        _ => {
            let code = header(&response, "x-error-code").map(|code| format!(" ({code})")).unwrap_or_default();
            Err(HubError::Refused(format!("{status}{code}")).into())
        }
    }
}

/// Leaves the URL out of the error, because it may contain a signature.
fn network_error(error: reqwest::Error) -> anyhow::Error {
    transient(format!("{:#}", anyhow!(error.without_url())))
}
