//! `--root-path`: every route is also served below a prefix, for a proxy that passes its own prefix on.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::middleware::map_request;

/// The prefix is removed before `router` sees the path.
pub fn strip(router: Router, root_path: Option<&str>) -> Router {
    let Some(name) = root_path.map(|path| path.trim_matches('/')).filter(|name| !name.is_empty()) else {
        return router;
    };
    let prefix: Arc<str> = format!("/{name}").into();
    let strip = move |mut request: Request| {
        let rest = request.uri().path_and_query().and_then(|path| path.as_str().strip_prefix(&*prefix));
        if let Some(uri) = rest.filter(|rest| rest.starts_with('/')).and_then(|rest| rest.parse().ok()) {
            *request.uri_mut() = uri;
        }
        std::future::ready(request)
    };
    Router::new().fallback_service(router).layer(map_request(strip))
}
