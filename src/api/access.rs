//! Access control: API keys, CORS, and the checks of `Host` and `Origin` that keep other sites' pages away from a
//! server that a browser can reach.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::Response;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::access_log::{ANTHROPIC_REQUEST_ID, OWN_REQUEST_ID, REQUEST_ID};
use super::keys::Keys;
use super::{ApiError, playground, unknown_fields};

const ANY: &str = "*";
/// Public DNS has no names in these domains.
const PRIVATE_DOMAINS: [&str; 5] = [".internal", ".local", ".localhost", ".sock", ".svc"];

/// The key that a route requires, if the server has such a key.
#[derive(Clone, Copy, PartialEq)]
pub enum AuthLevel {
    None,
    Key,
    Admin,
    /// The key of decode servers.
    Transfer,
}

/// The index of the API key that authenticated a request. It is a request extension, and is absent if the server has no
/// keys.
#[derive(Clone, Copy, Default)]
pub struct ApiKeyIndex(pub usize);

#[derive(Clone, Default)]
pub struct Access {
    pub keys: Keys,
    /// Whether the control routes are enabled.
    pub has_admin: bool,
    /// This set holds at most one key.
    pub admin_key: Keys,
    pub admin_without_key: bool,
    /// This set holds `--kv-transfer-key`, if there is one.
    pub transfer_key: Keys,
    pub origins: Vec<String>,
    pub hosts: Vec<String>,
    /// The value of `--host`.
    pub own_host: String,
    pub is_loopback: bool,
}

impl Access {
    pub fn check(&self) -> Result<()> {
        if self.has_admin {
            self.check_admin()?;
        }
        ensure!(!self.keys.overlaps(&self.transfer_key), "--kv-transfer-key must differ from every API key");
        for origin in self.origins.iter().filter(|origin| *origin != ANY) {
            let rebuilt =
                origin.parse::<Uri>().ok().and_then(|uri| Some(format!("{}://{}", uri.scheme()?, uri.authority()?)));
            ensure!(
                rebuilt.is_some_and(|rebuilt| rebuilt.eq_ignore_ascii_case(origin)) && !origin.contains(ANY),
                "--allowed-origins takes * or origins like https://app.example:8443, with no path, not {origin:?}"
            );
        }
        for host in self.hosts.iter().filter(|host| *host != ANY) {
            ensure!(
                host.parse::<Authority>().is_ok_and(|name| name.host() == host) && !host.contains(ANY),
                "--allowed-hosts takes * or names like llm.example, with no port, not {host:?}"
            );
        }
        Ok(())
    }

    fn check_admin(&self) -> Result<()> {
        if self.admin_key.is_empty() {
            // Behind a proxy every client is local, so listening on loopback does not keep the holders of API keys out.
            ensure!(
                self.admin_without_key || (self.is_loopback && self.keys.is_empty()),
                "with an API key, or off loopback, --enable-admin needs --admin-api-key; \
                 --admin-without-key opens the control routes to anyone who can reach the server"
            );
        } else {
            ensure!(!self.admin_without_key, "give either --admin-api-key or --admin-without-key, not both");
            ensure!(!self.keys.overlaps(&self.admin_key), "--admin-api-key must differ from every API key");
        }
        Ok(())
    }

    fn has_open_admin(&self) -> bool {
        self.has_admin && self.admin_key.is_empty()
    }

    /// Logs which keys are required.
    pub fn log(&self) {
        match self.keys.len() {
            0 if self.is_loopback => tracing::info!("no API key is needed; see --api-key"),
            0 => tracing::warn!("no API key is needed, so anyone who can reach this address can use it; see --api-key"),
            count => tracing::info!("an API key is needed ({count} accepted)"),
        }
        if self.has_admin && self.admin_without_key {
            tracing::warn!("the control routes need no key, so anyone who can reach the server can pause or change it");
        } else if self.has_admin {
            tracing::info!(
                "the control routes need {}",
                if self.has_open_admin() { "no key" } else { "the admin key" }
            );
        }
    }

    pub(super) fn cors(&self) -> CorsLayer {
        let origins = self.origins.clone();
        let is_allowed = move |origin: &HeaderValue, _: &_| origin.to_str().is_ok_and(|origin| lists(&origins, origin));
        CorsLayer::new()
            .allow_origin(AllowOrigin::predicate(is_allowed))
            .allow_methods([Method::GET, Method::POST, Method::DELETE])
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers([
                header::RETRY_AFTER,
                REQUEST_ID,
                OWN_REQUEST_ID,
                ANTHROPIC_REQUEST_ID,
                unknown_fields::HEADER,
            ])
    }

    /// Guards against DNS rebinding, in which a page points its own domain name at the server and so becomes
    /// same-origin. That attack cannot use an IP address or a name outside public DNS, and it gains nothing if a key is
    /// required.
    fn allows_host(&self, host: &str) -> bool {
        if !self.is_loopback && self.hosts.is_empty() && !self.keys.is_empty() && !self.has_open_admin() {
            return true;
        }
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = canonical_name(authority.host());
        // A name without a dot is local. With a trailing dot, a single label would be a top-level domain.
        !authority.host().contains('.')
            || name == "localhost"
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || PRIVATE_DOMAINS.iter().any(|domain| name.ends_with(domain))
            || canonical_name(&self.own_host) == name
            || self.hosts.iter().any(|known| known == ANY || canonical_name(known) == name)
    }
}

fn canonical_name(host: &str) -> String {
    host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase()
}

fn lists(allowed: &[String], name: &str) -> bool {
    allowed.iter().any(|known| known == ANY || known.eq_ignore_ascii_case(name))
}

pub(super) async fn check_origin(
    State(access): State<Arc<Access>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let refusal = |reason: String| Err(ApiError::new(StatusCode::FORBIDDEN, reason));
    let [host, origin, site] = ["host", "origin", "sec-fetch-site"]
        .map(|name| request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned()));
    if let Some(host) = host.as_ref().filter(|host| !access.allows_host(host)) {
        return refusal(format!("this server does not answer to the host {host:?}; see --allowed-hosts"));
    }
    // `Sec-Fetch-Site` is reliable behind a proxy too. Older browsers, and all browsers over plain HTTP, send only
    // `Origin`.
    let is_foreign = match site.as_deref() {
        Some(site) => site != "same-origin" && site != "none",
        None => origin
            .as_ref()
            .is_some_and(|origin| origin.split_once("://").map(|(_, authority)| authority) != host.as_deref()),
    };
    let is_allowed = origin.as_ref().is_some_and(|origin| lists(&access.origins, origin));
    if is_foreign && !is_allowed && !playground::serves(request.uri().path()) {
        let origin = origin.map_or("another site".into(), |origin| format!("{origin:?}"));
        return refusal(format!("this server takes no requests from the pages of {origin}; see --allowed-origins"));
    }
    Ok(next.run(request).await)
}

pub(super) async fn check_key(
    State((access, auth)): State<(Arc<Access>, AuthLevel)>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let [authorization, api_key] =
        ["authorization", "x-api-key"].map(|name| request.headers().get(name).and_then(|value| value.to_str().ok()));
    let bearer = authorization.and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, given)| given);
    // Anthropic's clients may send both headers, one of them with a placeholder. Both are always looked up.
    let find = |keys: &Keys| keys.find(bearer.unwrap_or_default()).or(keys.find(api_key.unwrap_or_default()));
    match auth {
        AuthLevel::Key if !access.keys.is_empty() => {
            let index = find(&access.keys).ok_or_else(|| ApiError::unauthorized("--api-key"))?;
            request.extensions_mut().insert(ApiKeyIndex(index));
        }
        AuthLevel::Admin if !access.admin_key.is_empty() => {
            find(&access.admin_key).ok_or_else(|| ApiError::unauthorized("--admin-api-key"))?;
        }
        AuthLevel::Transfer => {
            _ = find(&access.transfer_key).ok_or_else(|| ApiError::unauthorized("--kv-transfer-key"))?
        }
        _ => {}
    }
    Ok(next.run(request).await)
}
