//! What the scanners of the JSON and XML dialects share.

/// The part of a tool call that has been scanned so far. Scanning more text only appends to `arguments`.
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

/// Skips leading whitespace and `expected`, and returns the rest. Text that ends within `expected` is unfinished.
pub fn strip_expected<'a>(text: &'a str, expected: &str) -> Result<&'a str, ScanError> {
    let text = text.trim_start();
    let error = if expected.starts_with(text) { ScanError::Unfinished } else { ScanError::Malformed };
    text.strip_prefix(expected).ok_or(error)
}
