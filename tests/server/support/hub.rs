//! A mock Hugging Face Hub on loopback, with one repository and fault injection.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

type Files = BTreeMap<String, Vec<u8>>;
/// A hook that sees each request and may change the response.
type Fault = Arc<dyn Fn(&Request, &mut Answer) + Send + Sync>;

/// The number of files on each page of a repository listing.
const PAGE: usize = 3;

pub struct Request {
    pub method: String,
    pub path: String,
    /// Names and values are in lower case.
    pub headers: BTreeMap<String, String>,
}

impl Request {
    /// Whether this request downloads the contents of `file`.
    pub fn downloads(&self, file: &str) -> bool {
        let place = if is_in_lfs(file) { "/storage/" } else { "/resolve/" };
        self.method == "GET" && self.path.contains(place) && self.path.ends_with(&format!("/{file}"))
    }
}

#[derive(Default)]
pub struct Answer {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// If set, only this many bytes of the body are sent, and then the connection stalls.
    pub stalls_after: Option<usize>,
    pub is_silent: bool,
}

impl Answer {
    pub fn replace(&mut self, status: u16, body: &str) {
        *self = Self { status, body: body.into(), ..Self::default() };
    }

    fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, body: body.into(), ..Self::default() }
    }

    fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }
}

#[derive(Default)]
struct State {
    id: &'static str,
    /// The URL of the LFS storage, which is a separate origin, as on the real Hub.
    storage: String,
    commits: BTreeMap<String, Files>,
    /// The commit of each revision, keyed by the revision's URL-encoded name.
    revisions: BTreeMap<String, String>,
    downloads: Vec<String>,
    fault: Option<Fault>,
}

pub struct Hub {
    endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn start(id: &'static str, files: Files) -> Self {
        let state = Arc::new(Mutex::new(State { id, ..State::default() }));
        let [endpoint, storage] = [(); 2].map(|()| {
            let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::clone(&state));
            let address = format!("http://{}", listener.local_addr().unwrap());
            std::thread::spawn(move || {
                for connection in listener.incoming().map(Result::unwrap) {
                    let state = Arc::clone(&state);
                    std::thread::spawn(move || serve(connection, &state));
                }
            });
            address
        });
        state.lock().unwrap().storage = storage;
        let hub = Self { endpoint, state };
        hub.push("main", files);
        hub
    }

    /// Makes a commit, and returns its hash.
    pub fn push(&self, revision: &str, files: Files) -> String {
        let mut state = self.state.lock().unwrap();
        let commit = format!("c{:039}", state.commits.len());
        state.commits.insert(commit.clone(), files);
        state.revisions.insert(revision.replace('/', "%2F"), commit.clone());
        commit
    }

    pub fn set_fault(&self, fault: impl Fn(&Request, &mut Answer) + Send + Sync + 'static) {
        self.state.lock().unwrap().fault = Some(Arc::new(fault));
    }

    pub fn clear_fault(&self) {
        self.state.lock().unwrap().fault = None;
    }

    /// The files that were downloaded since the last call.
    pub fn take_downloads(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().downloads)
    }

    /// Points a command at this Hub, with `home` as its `HF_HOME`.
    pub fn attach(&self, mut command: Command, home: &Path) -> Command {
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("HF_")) {
            command.env_remove(name);
        }
        command.env("HF_ENDPOINT", &self.endpoint).env("HF_HUB_OFFLINE", "0").env("NO_PROXY", "127.0.0.1");
        command.env("HF_HOME", home).env_remove("HUGGINGFACE_HUB_CACHE");
        command
    }
}

fn is_in_lfs(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

fn etag(name: &str, bytes: &[u8]) -> String {
    let hash = match is_in_lfs(name) {
        true => Sha256::digest(bytes).to_vec(),
        false => Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()).to_vec(),
    };
    format!("\"{}\"", hex::encode(hash))
}

fn serve(mut connection: TcpStream, state: &Mutex<State>) -> Option<()> {
    let mut lines = BufReader::new(&connection).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let [method, path, _] = first.split(' ').collect::<Vec<_>>()[..] else { panic!("{first}") };
    let headers = lines.filter_map(|line| line.to_lowercase().split_once(": ").map(|(a, b)| (a.into(), b.into())));
    let request = Request { method: method.into(), path: path.into(), headers: headers.collect() };
    let mut answer = state.lock().unwrap().answer(&request);
    let fault = state.lock().unwrap().fault.clone();
    fault.inspect(|fault| fault(&request, &mut answer));
    let Answer { status, headers, body, stalls_after, is_silent } = answer;
    if !is_silent {
        let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head =
            format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n", body.len());
        let length = if method == "GET" { stalls_after.unwrap_or(usize::MAX).min(body.len()) } else { 0 };
        connection.write_all(&[head.as_bytes(), &body[..length]].concat()).ok()?;
    }
    // Keep the connection open until the client closes it.
    connection.read(&mut [0]).ok().map(drop)
}

impl State {
    fn answer(&mut self, request: &Request) -> Answer {
        let missing = |code| Answer::new(404, "").with("X-Error-Code", code);
        let (id, (path, query)) = (self.id, request.path.split_once('?').unwrap_or((&request.path, "")));
        let routes = [format!("/api/models/{id}/"), format!("/{id}/")];
        let Some(rest) = routes.iter().find_map(|start| path.strip_prefix(start)) else {
            return missing("RepoNotFound");
        };
        let mut parts = rest.splitn(3, '/');
        let [route, revision, name] = [(); 3].map(|()| parts.next().unwrap_or_default());
        let commit = self.revisions.get(revision).map_or(revision, String::as_str);
        let Some(files) = self.commits.get(commit) else { return missing("RevisionNotFound") };
        match (route, files.get(name)) {
            ("revision", _) => Answer::new(200, json!({ "sha": commit }).to_string()),
            ("tree", _) => {
                let start = query.split_once("cursor=").map_or(0, |(_, start)| start.parse().unwrap());
                let entry =
                    |path: &String| json!({ "type": "file", "oid": "0", "size": files[path].len(), "path": path });
                let page =
                    Answer::new(200, files.keys().skip(start).take(PAGE).map(entry).collect::<Value>().to_string());
                let next = format!("<http://{}{path}?cursor={}>; rel=\"next\"", request.headers["host"], start + PAGE);
                if start + PAGE < files.len() { page.with("Link", next) } else { page }
            }
            (_, None) => missing("EntryNotFound").with("X-Repo-Commit", commit),
            ("resolve", Some(bytes)) if is_in_lfs(name) => Answer::new(302, "Found")
                .with("Location", format!("{}/{id}/storage/{commit}/{name}", self.storage))
                .with("X-Repo-Commit", commit)
                .with("X-Linked-ETag", etag(name, bytes))
                .with("X-Linked-Size", bytes.len()),
            (_, Some(bytes)) => {
                self.downloads.extend((request.method == "GET").then(|| name.into()));
                let range =
                    request.headers.get("range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-'));
                let answer = match range.map(|(first, last)| [first, last].map(|at| at.parse::<usize>().unwrap())) {
                    Some([first, last]) => Answer::new(206, &bytes[first..=last])
                        .with("Content-Range", format!("bytes {first}-{last}/{}", bytes.len())),
                    None => Answer::new(200, &bytes[..]),
                };
                match route {
                    "resolve" => answer.with("X-Repo-Commit", commit).with("ETag", etag(name, bytes)),
                    _ => answer.with("ETag", "\"the storage's own\""),
                }
            }
        }
    }
}
