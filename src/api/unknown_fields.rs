//! Reports request fields that no route reads. Gateways add fields of their own, so unknown fields are accepted, and
//! listed in a response header. Each is also logged once, in case it is a typo.

use std::collections::HashSet;

use axum::http::{HeaderName, HeaderValue};
use parking_lot::Mutex;

use crate::fields::Fields;

pub const HEADER: HeaderName = HeaderName::from_static("x-sconce-ignored");
/// At most this many distinct fields are logged.
const MAX_LOGGED: usize = 100;
const MAX_NAME_BYTES: usize = 80;
/// Proxies refuse responses whose headers exceed 4 KiB in total.
const MAX_HEADER_BYTES: usize = 2048;

#[derive(Default)]
pub struct UnknownFields(Mutex<HashSet<String>>);

impl UnknownFields {
    /// Logs the names that have not been seen before, and returns the header's value if there are any unknown fields.
    pub fn report(&self, fields: &Fields) -> Option<HeaderValue> {
        let mut seen = self.0.lock();
        let (mut names, mut bytes) = (Vec::new(), 0);
        for name in fields.names().map(escape) {
            bytes += name.len() + 2;
            if bytes > MAX_HEADER_BYTES {
                names.push("...".into());
                break;
            }
            if seen.len() < MAX_LOGGED && seen.insert(name.clone()) {
                tracing::warn!("ignoring the unknown request field {name:?}");
            }
            names.push(name);
        }
        HeaderValue::from_str(&names.join(", ")).ok().filter(|_| !names.is_empty())
    }
}

/// Percent-encodes every byte that could end a name or the header.
fn escape(name: &str) -> String {
    let escape = |byte: u8| match byte {
        _ if byte.is_ascii_alphanumeric() || b"_-.$".contains(&byte) => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    name.bytes().take(MAX_NAME_BYTES).map(escape).collect()
}
