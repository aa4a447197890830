//! Who may call the server: keys, and the checks that keep other sites' pages out of a server that a browser can reach.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::{ApiError, Server, playground, record};

const ANY: &str = "*";

/// The key that a route needs, where the server has one.
#[derive(Clone, Copy, PartialEq)]
pub enum Guard {
    None,
    Key,
    /// The admin key, or else the usual one.
    Admin,
}

pub struct Access {
    pub key: Option<String>,
    /// The routes that change state exist.
    pub has_admin: bool,
    pub admin_key: Option<String>,
    pub origins: Vec<String>,
    pub hosts: Vec<String>,
    /// As `--host` names it.
    pub own_host: String,
    pub is_loopback: bool,
}

impl Access {
    pub fn check(&self) -> Result<()> {
        for (flag, key) in [("--api-key", &self.key), ("--admin-api-key", &self.admin_key)] {
            let Some(key) = key else { continue };
            ensure!(!key.is_empty(), "{flag} must not be empty");
            ensure!(
                key.trim() == key && key.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()),
                "{flag} must fit a header: ASCII, with no line end and no space around it"
            );
        }
        ensure!(
            self.is_loopback || !self.has_admin || self.admin_key.is_some(),
            "--enable-admin needs --admin-api-key, unless --host is loopback"
        );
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

    pub(super) fn cors(&self) -> CorsLayer {
        let origins = self.origins.clone();
        let is_allowed = move |origin: &HeaderValue, _: &_| origin.to_str().is_ok_and(|origin| lists(&origins, origin));
        CorsLayer::new()
            .allow_origin(AllowOrigin::predicate(is_allowed))
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers([header::RETRY_AFTER, record::REQUEST_ID])
    }

    /// A page can point its own name at loopback, and is then of the same origin. It cannot do so with an address.
    fn knows_host(&self, host: &str) -> bool {
        let is_own = |name: &str| {
            ["localhost", &self.own_host].iter().any(|own| own.eq_ignore_ascii_case(name))
                || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        };
        (!self.is_loopback && self.hosts.is_empty())
            || host.parse::<Authority>().is_ok_and(|host| is_own(host.host()) || lists(&self.hosts, host.host()))
    }
}

fn lists(allowed: &[String], name: &str) -> bool {
    allowed.iter().any(|known| known == ANY || known.eq_ignore_ascii_case(name))
}

pub(super) async fn check_site(
    State(server): State<Arc<Server>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let refusal = |reason: String| Err(ApiError::new(StatusCode::FORBIDDEN, reason));
    let [host, origin, site] = ["host", "origin", "sec-fetch-site"]
        .map(|name| request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned()));
    if let Some(host) = host.as_ref().filter(|host| !server.access.knows_host(host)) {
        return refusal(format!("this server does not answer to the host {host:?}; see --allowed-hosts"));
    }
    // A browser tells where a request comes from, also behind a proxy. Older ones, and plain HTTP, send only `Origin`.
    let is_foreign = match site.as_deref() {
        Some(site) => site != "same-origin" && site != "none",
        None => origin
            .as_ref()
            .is_some_and(|origin| origin.split_once("://").map(|(_, authority)| authority) != host.as_deref()),
    };
    let is_allowed = origin.as_ref().is_some_and(|origin| lists(&server.access.origins, origin));
    if is_foreign && !is_allowed && !playground::serves(request.uri().path()) {
        let origin = origin.map_or("another site".into(), |origin| format!("{origin:?}"));
        return refusal(format!("this server takes no requests from the pages of {origin}; see --allowed-origins"));
    }
    Ok(next.run(request).await)
}

pub(super) async fn check_key(
    State((server, guard)): State<(Arc<Server>, Guard)>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (key, flag) = match (guard, &server.access.admin_key, &server.access.key) {
        (Guard::Admin, Some(key), _) => (key, "--admin-api-key"),
        (Guard::Admin | Guard::Key, _, Some(key)) => (key, "--api-key"),
        _ => return Ok(next.run(request).await),
    };
    let bearer = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let given = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, given)| given);
    match key.as_bytes().ct_eq(given.as_bytes()).into() {
        true => Ok(next.run(request).await),
        false => Err(ApiError::unauthorized(flag)),
    }
}
