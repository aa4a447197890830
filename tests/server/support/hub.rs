//! A stand-in for the Hugging Face Hub on loopback, with one repository.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

pub struct Hub {
    pub endpoint: String,
    downloads: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    pub fn start(id: &'static str, files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), downloads: Arc::default() };
        let downloads = Arc::clone(&hub.downloads);
        let entry = |path: &String| json!({ "type": "file", "oid": "0", "size": files[path].len(), "path": path });
        let listing = files.keys().map(entry).collect::<Value>().to_string();
        std::thread::spawn(move || {
            for mut connection in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&connection).lines().map(Result::unwrap);
                let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
                let [method, path, _] = head[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{head:?}") };
                let name = path
                    .strip_prefix(&format!("/{id}/resolve/"))
                    .and_then(|rest| rest.split_once('/'))
                    .map(|rest| rest.1);
                let (status, body) = match name.and_then(|name| files.get(name)) {
                    Some(bytes) => ("200 OK", &bytes[..]),
                    None if path.starts_with(&format!("/api/models/{id}/tree/main")) => ("200 OK", listing.as_bytes()),
                    None if name.is_some() => ("404 Not Found\r\nX-Error-Code: EntryNotFound", &[][..]),
                    None => ("404 Not Found\r\nX-Error-Code: RepoNotFound", &[][..]),
                };
                downloads.lock().unwrap().extend(name.filter(|_| method == "GET").map(String::from));
                let (commit, tag) = ("c".repeat(40), files.keys().position(|own| Some(&own[..]) == name).unwrap_or(99));
                let headers =
                    format!("X-Repo-Commit: {commit}\r\nETag: \"{tag:040}\"\r\nContent-Length: {}", body.len());
                write!(connection, "HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n").unwrap();
                connection.write_all(if method == "GET" { body } else { &[] }).unwrap();
            }
        });
        hub
    }

    /// The files that were downloaded since the last call.
    pub fn take_downloads(&self) -> Vec<String> {
        std::mem::take(&mut self.downloads.lock().unwrap())
    }
}
