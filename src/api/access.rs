//! Who may call the server.

use axum::http::{HeaderMap, StatusCode, header};
use subtle::ConstantTimeEq;

use super::ApiError;

/// Passes if there is no `key`, or if the request bears it. `flag` is where it was set.
pub fn check_key(headers: &HeaderMap, key: Option<&str>, flag: &str) -> Result<(), ApiError> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let given = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, given)| given);
    match key.is_none_or(|key| key.as_bytes().ct_eq(given.as_bytes()).into()) {
        true => Ok(()),
        false => Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            format!("this route needs the header `Authorization: Bearer KEY`, with the key of {flag}"),
        )),
    }
}
