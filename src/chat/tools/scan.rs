//! What the scanners of the JSON and XML dialects share.

/// How much of a call there is. Scanning more text only ever extends `arguments`.
#[derive(Default)]
pub struct PartialCall {
    pub name: Option<String>,
    pub arguments: String,
}

/// Why a scan stopped before the call's end.
pub enum ScanError {
    Unfinished,
    Malformed,
}

/// The text after `expected` and the whitespace before it.
pub fn strip_expected<'a>(text: &'a str, expected: &str) -> Result<&'a str, ScanError> {
    let text = text.trim_start();
    let error = if expected.starts_with(text) { ScanError::Unfinished } else { ScanError::Malformed };
    text.strip_prefix(expected).ok_or(error)
}
