//! Keys, origins and host names.

use serde_json::{Value, json};

use crate::support::*;

const BODY: &str = r#"{"prompt": "a", "max_tokens": 1}"#;

fn status(server: &Server, method: &str, route: &str, headers: &[(&str, &str)]) -> u16 {
    server.send(method, route, headers, if method == "POST" { BODY } else { "" }).status().as_u16()
}

#[test]
fn the_key_guards_every_route_but_health_metrics_and_the_playground() {
    let mut command = sconce("serve", fixture("qwen3"), &["--enable-admin"]);
    command.env("SCONCE_API_KEY", "open-sesame");
    let server = Server::spawn(command);
    let right = [("Authorization", "bearer open-sesame")];
    let description: Value = server.send("GET", "/openapi.json", &right, "").body().parse().unwrap();
    let paths = description["paths"].as_object().unwrap();
    assert!(paths.contains_key("/flush_cache") && paths.contains_key(CHAT));
    for (path, operations) in paths {
        let path = path.replace("{model}", "other");
        for method in operations.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let expected = if ["/health", "/metrics"].contains(&path.as_str()) { 200 } else { 401 };
            assert_eq!(status(&server, &method, &path, &[]), expected, "{method} {path}");
        }
    }
    assert_eq!(["/", "/playground/main.js", "/other"].map(|path| status(&server, "GET", path, &[])), [200, 200, 401]);
    for wrong in ["Bearer open-sesam", "Bearer open-sesame!", "Bearer ", "Basic open-sesame", "open-sesame"] {
        let response = server.send("POST", COMPLETIONS, &[("Authorization", wrong)], BODY);
        assert!(response.status() == 401 && response.body().contains("invalid_api_key"), "{wrong}");
        assert_eq!(response.headers()["www-authenticate"], "Bearer");
    }
    assert_eq!(status(&server, "POST", COMPLETIONS, &right), 200);
    assert!(!server.await_log("completion_tokens").contains("sesam"));
}

#[test]
fn each_key_opens_only_its_own_routes() {
    let server = Server::start(fixture("qwen3"), &["--enable-admin", "--api-key", "user", "--admin-api-key", "admin"]);
    let statuses = |key| {
        [COMPLETIONS, "/continue_generation"].map(|route| status(&server, "POST", route, &[("Authorization", key)]))
    };
    assert_eq!(["Bearer user", "Bearer admin"].map(statuses), [[200, 401], [401, 200]]);
}

#[test]
fn only_named_origins_may_call_from_a_browser() {
    let server = Server::start(fixture("qwen3"), &["--allowed-origins", "https://app.example,http://b.example:81"]);
    let own = format!("http://{}", server.address);
    for (headers, expected) in [
        (vec![("Origin", own.as_str())], 200),
        (vec![("Origin", "https://app.example"), ("Sec-Fetch-Site", "cross-site")], 200),
        (vec![("Origin", "http://b.example:81")], 200),
        // The playground behind a proxy that rewrites `Host`.
        (vec![("Origin", "https://proxy.example"), ("Sec-Fetch-Site", "same-origin")], 200),
        (vec![("Origin", "http://b.example")], 403),
        (vec![("Origin", "https://app.example.other.example")], 403),
        (vec![("Origin", "null")], 403),
        (vec![("Sec-Fetch-Site", "cross-site")], 403),
    ] {
        assert_eq!(status(&server, "POST", COMPLETIONS, &headers), expected, "{headers:?}");
    }
    let preflight = |origin| {
        let asked = [("Access-Control-Request-Method", "POST"), ("Access-Control-Request-Headers", "authorization")];
        server.send("OPTIONS", CHAT, &[("Origin", origin), asked[0], asked[1]], "")
    };
    let allowed = preflight("https://app.example");
    assert_eq!(allowed.headers()["access-control-allow-origin"], "https://app.example");
    assert_eq!(allowed.headers()["access-control-allow-headers"], "authorization");
    assert_eq!(preflight("https://other.example").status(), 403);
}

#[test]
fn a_server_on_loopback_answers_only_to_known_names() {
    let hosts = ["localhost:8000", "127.0.0.1", "[::1]:80", "LLM.example:1", "localhost.other.example"];
    for (flags, expected) in [
        (&[][..], [200, 200, 200, 403, 403]),
        (&["--allowed-hosts", "llm.example"], [200, 200, 200, 200, 403]),
        (&["--allowed-hosts", "*"], [200; 5]),
    ] {
        let server = Server::start(fixture("qwen3"), flags);
        assert_eq!(hosts.map(|host| status(&server, "GET", "/v1/models", &[("Host", host)])), expected);
        server.choice(&json!({ "prompt": "a" }));
    }
}

#[test]
fn settings_that_could_never_match_end_start_up() {
    for [flag, value] in [
        ["--api-key", ""],
        ["--api-key", "key\r"],
        ["--allowed-origins", "https://app.example/"],
        ["--allowed-origins", "app.example"],
        ["--allowed-hosts", "llm.example:80"],
        ["--allowed-hosts", "*.example"],
    ] {
        assert_fails(fixture("qwen3"), &[flag, value], &[flag]);
    }
}
