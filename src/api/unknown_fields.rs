//! Request fields that nothing read. Routers add fields of their own, so these are accepted, and named in a header of
//! the response. Each is also logged once, in case it is a typo.

use std::collections::HashSet;

use axum::http::{HeaderName, HeaderValue};
use parking_lot::Mutex;

use crate::fields::Fields;

pub const HEADER: HeaderName = HeaderName::from_static("x-sconce-ignored");
/// The log names no more fields than this.
const MAX_LOGGED: usize = 100;
const MAX_NAME_BYTES: usize = 80;
/// Proxies refuse headers of more than 4 KiB together.
const MAX_HEADER_BYTES: usize = 2048;

#[derive(Default)]
pub struct UnknownFields(Mutex<HashSet<String>>);

impl UnknownFields {
    /// Logs the new names, and returns the header's value if there are any fields.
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

/// Percent-encodes all that could end a name or a header.
fn escape(name: &str) -> String {
    let escape = |byte: u8| match byte {
        _ if byte.is_ascii_alphanumeric() || b"_-.".contains(&byte) => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    name.bytes().take(MAX_NAME_BYTES).map(escape).collect()
}
