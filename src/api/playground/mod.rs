//! Serves the playground's static files, which are embedded in the binary.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// Each file's route, content type and text.
macro_rules! files {
    ($($script:literal),*) => {
        &[
            ("/", "text/html; charset=utf-8", include_str!("index.html")),
            ("/playground/style.css", "text/css; charset=utf-8", include_str!("style.css")),
            $((concat!("/playground/", $script), "text/javascript; charset=utf-8", include_str!($script)),)*
        ]
    };
}

#[rustfmt::skip]
const FILES: &[(&str, &str, &str)] = files![
    "card.js", "client.js", "conversation.js", "dom.js", "explanation.js", "fields.js", "generation.js", "inspector.js",
    "main.js", "rules.js", "settings.js", "storage.js", "thread.js", "tokens.js"
];
/// The content security policy forbids other origins, inline scripts, and APIs that parse a string as HTML.
const CSP: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'";

/// Whether `path` is one of the playground's files.
pub fn serves(path: &str) -> bool {
    FILES.iter().any(|(route, ..)| *route == path)
}

pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new(), |router, &(path, content_type, text)| {
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, CSP),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, text)))
    })
}
