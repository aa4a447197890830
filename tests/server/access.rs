//! API keys, allowed origins (CORS) and allowed hosts.

use serde_json::{Value, json};

use crate::support::*;

const BODY: &str = r#"{"prompt": "a", "max_tokens": 1}"#;

fn status(server: &Server, method: &str, route: &str, headers: &[(&str, &str)]) -> u16 {
    server.send(method, route, headers, if method == "POST" { BODY } else { "" }).status().as_u16()
}

/// Starts a server that binds to `host`. The test always connects to it over loopback.
fn start_on(host: &str, flags: &[&str]) -> Server {
    let mut server = Server::start(fixture("qwen3"), &[&["--host", host], flags].concat());
    server.address = server.address.replace(host, "127.0.0.1");
    server
}

#[test]
fn the_key_guards_every_route_but_health_metrics_and_the_playground() {
    let mut command = sconce("serve", fixture("qwen3"), &["--enable-admin", "--admin-api-key", "admin"]);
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
fn either_header_may_hold_the_key() {
    let flags = ["--api-key", "open-sesame", "--allowed-origins", "https://app.example"];
    let server = Server::start(fixture("qwen3"), &flags);
    for (headers, expected) in [
        (&[("x-api-key", "open-sesame")][..], 200),
        (&[("x-api-key", "open-sesame"), ("Authorization", "Bearer other")], 200),
        (&[("x-api-key", "other"), ("Authorization", "Bearer open-sesame")], 200),
        (&[("x-api-key", "open-sesam"), ("Authorization", "Bearer other")], 401),
        (&[("x-api-key", "Bearer open-sesame")], 401),
        (&[("x-api-key", "")], 401),
    ] {
        assert_eq!(status(&server, "GET", "/v1/models", headers), expected, "{headers:?}");
    }
    let preflight = [
        ("Origin", "https://app.example"),
        ("Access-Control-Request-Method", "POST"),
        ("Access-Control-Request-Headers", "x-api-key"),
    ];
    let response = server.send("OPTIONS", "/v1/messages", &preflight, "");
    assert!(response.status() == 200 && response.headers()["access-control-allow-headers"] == "x-api-key");
    assert!(!server.await_log("/v1/messages").contains("sesam"));
}

#[test]
fn the_api_key_and_the_admin_key_authorize_only_their_own_routes() {
    let server = Server::start(fixture("qwen3"), &["--enable-admin", "--api-key", "user", "--admin-api-key", "admin"]);
    let statuses = |key| {
        [COMPLETIONS, "/continue_generation"].map(|route| status(&server, "POST", route, &[("Authorization", key)]))
    };
    assert_eq!(["Bearer user", "Bearer admin"].map(statuses), [[200, 401], [401, 200]]);
}

#[test]
fn keys_come_from_flags_the_environment_the_config_and_a_file() {
    let keys = ["one", "a, b", "filed", "last key", "a", "b", "", "# production"];
    let accepted = |server: &Server| {
        let is_accepted =
            |key: &&str| status(server, "GET", "/version", &[("Authorization", &format!("Bearer {key}"))]) == 200;
        Vec::from_iter(keys.into_iter().filter(is_accepted))
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}filed\r\n # production\r\n\r\n one \r\nlast key").unwrap();
    let from_file = ["--api-key-file", file.path().to_str().unwrap()];
    let server =
        Server::start(fixture("qwen3"), &[&["--api-key", "one", "--api-key", "a, b"][..], &from_file].concat());
    assert_eq!(accepted(&server), keys[..4]);
    assert!(server.log().contains("an API key is needed (4 accepted)") && !server.log().contains("filed"));
    assert_eq!(accepted(&Server::start(fixture("qwen3"), &from_file)), ["one", "filed", "last key"]);
    assert_eq!(accepted(&Server::with_config(fixture("qwen3"), "api_key = 'a, b'", &[])), ["a, b"]);
    assert_eq!(accepted(&Server::with_config(fixture("qwen3"), "api_key = ['one', 'b']", &[])), ["one", "b"]);
    let mut command = sconce("serve", fixture("qwen3"), &[]);
    command.env("SCONCE_API_KEY", "a, b");
    assert_eq!(accepted(&Server::spawn(command)), ["a, b"]);
    let open = Server::start(fixture("qwen3"), &[]);
    assert!(accepted(&open) == keys && open.log().contains("no API key is needed"));
}

#[test]
fn an_empty_or_invalid_key_source_fails_startup() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (flag, text, words) in [
        ("--api-key-file", "\u{feff}\r\n \n", "has no key"),
        ("--api-key-file", "# production\n", "has no key"),
        ("--api-key-file", "good\n\nschlüssel\n", "line 3 of --api-key-file"),
        ("--config", "api_key = []", "api_key must not be empty"),
    ] {
        std::fs::write(&file, text).unwrap();
        assert_fails(fixture("qwen3"), &[flag, file.path().to_str().unwrap()], &[words]);
    }
    assert_fails(fixture("qwen3"), &["--api-key-file", "/no/such"], &["/no/such", "--api-key-file"]);
}

#[test]
fn with_an_api_key_the_admin_routes_need_an_admin_key_or_admin_without_key() {
    let flags = |more: &[&'static str]| [&["--enable-admin", "--api-key", "user"], more].concat();
    // The model does not exist, so a server that accepted these flags would still exit, but with another error.
    assert_fails("/no/such", &flags(&[]), &["--admin-api-key", "--admin-without-key"]);
    assert_fails("/no/such", &flags(&["--admin-api-key", "user"]), &["must differ"]);
    assert_fails("/no/such", &flags(&["--admin-api-key", "admin", "--admin-without-key"]), &["not both"]);
    for host in ["127.0.0.1", "0.0.0.0"] {
        let server = start_on(host, &flags(&["--admin-without-key"]));
        assert_eq!(["/flush_cache", COMPLETIONS].map(|route| status(&server, "POST", route, &[])), [200, 401]);
        assert_eq!(status(&server, "POST", "/flush_cache", &[("Host", "other.example")]), 403);
        assert!(server.log().contains("the control routes need no key"));
    }
}

#[test]
fn only_allowed_origins_may_call_from_a_browser() {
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
    let answer = server.send("POST", COMPLETIONS, &[("Origin", "https://app.example")], BODY);
    assert_eq!(
        answer.headers()["access-control-expose-headers"],
        "retry-after,x-request-id,x-sconce-request-id,request-id,x-sconce-ignored"
    );
}

#[test]
fn a_loopback_server_accepts_only_allowed_host_headers() {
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
fn without_a_key_public_dns_names_are_denied_on_every_bind_address() {
    let private = [
        "llm",
        "my_llm:8000",
        "localhost.",
        "a.localhost",
        "Host.Docker.INTERNAL:1",
        "mac.local.",
        "llm.team.svc",
        "llm.team.svc.cluster.local",
        "192.0.2.1:80",
        "[::ffff:192.0.2.1]",
        "LLM.example.",
    ];
    let public = ["other.example", "example.", "local.example", "a.notlocal", "a.svc.example.", "127.0.0.1.example"];
    for address in ["127.0.0.1", "0.0.0.0"] {
        let server = start_on(address, &[]);
        let listing = start_on(address, &["--allowed-hosts", "llm.example"]);
        assert_eq!(private.map(|host| status(&listing, "GET", "/version", &[("Host", host)])), [200; 11]);
        assert_eq!(public.map(|host| status(&server, "GET", "/version", &[("Host", host)])), [403; 6]);
    }
    let headers = [("Host", "other.example"), ("Authorization", "Bearer key")];
    for (address, expected) in [("127.0.0.1", 403), ("0.0.0.0", 200)] {
        assert_eq!(status(&start_on(address, &["--api-key", "key"]), "GET", "/version", &headers), expected);
    }
}

#[test]
fn keys_origins_and_hosts_that_could_never_match_fail_startup() {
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

#[test]
fn each_key_has_its_own_prefix_cache() {
    let server = Server::start(fixture("qwen3"), &["--api-key", "first", "--api-key", "second"]);
    let cached = |key: &str, salt: Option<&str>| {
        let body = json!({ "prompt": ids(70, 1), "max_tokens": 1, "cache_salt": salt }).to_string();
        let answer = server.send("POST", COMPLETIONS, &[("Authorization", &format!("Bearer {key}"))], &body);
        answer.body().parse::<Value>().unwrap()["usage"]["prompt_tokens_details"]["cached_tokens"].take()
    };
    let counts = [cached("first", None), cached("second", None), cached("second", Some("0:")), cached("first", None)];
    assert_eq!(counts, [0, 0, 0, 64]);
}
