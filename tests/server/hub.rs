//! Downloads from a mock Hub: failed and corrupt responses, the cache, and revisions.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;

use crate::support::*;

const ID: &str = "owner/tiny";
const FIRST_COMMIT: &str = "c000000000000000000000000000000000000000";
const TEMPLATE_FILE: &str = "chat_template.jinja";
const WEIGHTS: &str = "model.safetensors";

/// A checkpoint whose chat template always gives `prompt`.
fn files(prompt: &str) -> BTreeMap<String, Vec<u8>> {
    let read = |name: &str| (name.to_owned(), std::fs::read(fixture("qwen3").join(name)).unwrap());
    let files = ["config.json", WEIGHTS, "tokenizer.json", "tokenizer_config.json"].map(read);
    files.into_iter().chain([(TEMPLATE_FILE.into(), prompt.into())]).collect()
}

/// Asserts that the server starts with the fixture's weights and a template that renders `prompt`. Returns its log.
#[track_caller]
fn assert_serves(command: Command, prompt: &str) -> String {
    let server = Server::spawn(command);
    let rendered = server.ask("/tokenize", &json!({ "messages": [{ "role": "user", "content": "a" }] }));
    assert_eq!(rendered["tokens"], json!(server.tokenize(prompt)), "{}", server.log());
    assert!(server.mean_logprob_error(&read_json(fixture("qwen3/expected.json"))) < 0.1);
    server.log()
}

/// Asserts that start-up logs a warning and then fails with a last line that contains all of `words`.
#[track_caller]
fn assert_gives_up(mut command: Command, words: &[&str]) {
    let output = command.output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    let has_words = log.lines().last().is_some_and(|line| words.iter().all(|word| line.contains(word)));
    assert!(output.status.code() == Some(1) && log.contains("WARN") && has_words, "{words:?}: {log}");
}

/// Asserts that the log names a backup of the replaced file, and that the backup holds `bytes`.
#[track_caller]
fn assert_backed_up(log: &str, bytes: &[u8]) {
    let copy = log.lines().find_map(|line| line.split_once("it is kept as ")).expect(log).1;
    assert!(std::fs::read(copy).unwrap() == bytes, "{log}");
}

struct Setup {
    hub: Hub,
    home: tempfile::TempDir,
}

impl Setup {
    fn cold() -> Self {
        Self { hub: Hub::start(ID, files("the cat")), home: tempfile::tempdir().unwrap() }
    }

    fn warm() -> Self {
        let setup = Self::cold();
        drop(Server::spawn(setup.serve(&[])));
        setup.hub.take_downloads();
        setup
    }

    fn serve(&self, flags: &[&str]) -> Command {
        self.hub.attach(sconce("serve", ID, flags), self.home.path())
    }

    fn serve_with(&self, variable: &str, value: &str) -> Command {
        let mut command = self.serve(&[]);
        command.env(variable, value);
        command
    }

    fn serve_with_short_timeout(&self) -> Command {
        self.serve_with("HF_HUB_DOWNLOAD_TIMEOUT", "0.5")
    }

    fn offline(&self) -> Command {
        self.serve_with("HF_HUB_OFFLINE", "1")
    }

    fn in_cache(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--owner--tiny").join(path)
    }

    fn cached(&self, file: &str) -> PathBuf {
        self.in_cache(&format!("snapshots/{FIRST_COMMIT}/{file}"))
    }
}

#[test]
fn an_error_page_or_corrupt_download_is_never_cached() {
    // The last body has the right size, so only the checksum can reject it.
    for (status, body, word) in
        [(503, "Service unavailable", "503"), (200, "Log in", "6 bytes"), (200, "the dog", "checksum")]
    {
        let setup = Setup::cold();
        setup.hub.set_fault(move |request, answer| {
            if request.downloads(TEMPLATE_FILE) {
                answer.replace(status, body);
            }
        });
        assert_gives_up(setup.serve_with_short_timeout(), &[TEMPLATE_FILE, word]);
        setup.hub.clear_fault();
        assert_serves(setup.serve(&[]), "the cat");
    }
}

#[test]
fn a_transient_failure_is_retried() {
    let (setup, seen) = (Setup::cold(), [0, 0].map(AtomicUsize::new));
    setup.hub.set_fault(move |request, answer| {
        let is_first = |file, at: usize| request.downloads(file) && seen[at].fetch_add(1, Ordering::Relaxed) == 0;
        if is_first(TEMPLATE_FILE, 0) {
            answer.replace(503, "Service unavailable");
        } else if is_first(WEIGHTS, 1) {
            *answer.body.last_mut().unwrap() ^= 1;
        }
    });
    assert_serves(setup.serve_with_short_timeout(), "the cat");
    assert!(std::fs::read(setup.cached(WEIGHTS)).unwrap() == files("")[WEIGHTS]);
}

#[test]
fn the_cache_has_the_standard_layout_and_the_token_is_sent_only_to_the_hub() {
    let setup = Setup::cold();
    setup.hub.set_fault(|request, answer| {
        let token = request.headers.get("authorization").map(String::as_str);
        if token != (!request.path.contains("/storage/")).then_some("bearer secret") {
            answer.replace(401, "");
        }
    });
    assert_command_fails(setup.serve(&[]), &[ID, "401", "HF_TOKEN"]);
    assert_serves(setup.serve_with("HF_TOKEN", "secret"), "the cat");
    assert_eq!(std::fs::read_to_string(setup.in_cache("refs/main")).unwrap(), FIRST_COMMIT);
    // From `printf 'the cat' | git hash-object --stdin`.
    let blob = "../../blobs/07e37ba37f40aa229da62d6ec258b1252e88833d";
    assert_eq!(setup.cached(TEMPLATE_FILE).read_link().unwrap(), PathBuf::from(blob));
    assert!(setup.in_cache(&format!(".no_exist/{FIRST_COMMIT}/generation_config.json")).is_file());

    std::fs::remove_dir_all(setup.in_cache("")).unwrap();
    std::fs::write(setup.home.path().join("token"), "secret\r\n").unwrap();
    assert_serves(setup.serve(&[]), "the cat");
}

#[test]
fn a_damaged_cache_is_repaired() {
    let setup = Setup::warm();
    let mut weights = files("")[WEIGHTS].clone();
    *weights.last_mut().unwrap() ^= 1;
    for (file, bytes) in [
        (TEMPLATE_FILE, &b"Service unavailable"[..]),
        (WEIGHTS, &weights),
        ("config.json", br#"{"error": "Down"}"#),
        ("tokenizer_config.json", br#"{"message": "Down"}"#),
    ] {
        std::fs::write(setup.cached(file), bytes).unwrap();
        assert_command_fails(setup.offline(), &[file, "damaged", "HF_HUB_OFFLINE"]);
        assert_backed_up(&assert_serves(setup.serve(&[]), "the cat"), bytes);
        assert_eq!(setup.hub.take_downloads(), [file]);
    }
    // A copy of a cache may have files in place of links.
    std::fs::remove_file(setup.cached(TEMPLATE_FILE)).unwrap();
    std::fs::write(setup.cached(TEMPLATE_FILE), "the dog").unwrap();
    assert_backed_up(&assert_serves(setup.serve(&[]), "the cat"), b"the dog");

    // A file is not hashed again while its size and modification time are unchanged.
    let time = setup.cached(WEIGHTS).metadata().unwrap().modified().unwrap();
    std::fs::write(setup.cached(WEIGHTS), &weights).unwrap();
    File::options().write(true).open(setup.cached(WEIGHTS)).unwrap().set_modified(time).unwrap();
    drop(Server::spawn(setup.serve(&[])));
    assert!(setup.hub.take_downloads().is_empty());
}

#[test]
fn an_edited_json_file_in_the_cache_is_used_as_edited() {
    const SETTINGS: &str = "tokenizer_config.json";
    let settings = with(&read_json(fixture("qwen3").join(SETTINGS)), json!({ "image_token": "the dog" })).to_string();
    let template = "{{ image_token | default('the cat') }}";
    for replaces_link in [false, true] {
        let setup = Setup { hub: Hub::start(ID, files(template)), home: tempfile::tempdir().unwrap() };
        assert_serves(setup.serve(&[]), "the cat");
        if replaces_link {
            std::fs::remove_file(setup.cached(SETTINGS)).unwrap();
        }
        std::fs::write(setup.cached(SETTINGS), &settings).unwrap();
        assert_eq!(assert_serves(setup.serve(&[]), "the dog").matches("serves as edited").count(), 1);
        assert_serves(setup.offline(), "the dog");
        // The next commit has the same blob.
        setup.hub.push("main", files(template));
        let (prompt, warning) = if replaces_link { ("the cat", "without any edits") } else { ("the dog", "as edited") };
        assert!(assert_serves(setup.serve(&[]), prompt).contains(warning));
        assert_eq!(std::fs::read_to_string(setup.cached(SETTINGS)).unwrap(), settings);
    }
}

#[test]
fn a_cache_that_cannot_be_written_serves_its_older_commit() {
    let setup = Setup::warm();
    setup.hub.push("main", files("the dog"));
    // Replacing the folder with a file makes writes fail even for root, which permissions would not.
    let locks = setup.home.path().join("hub/.locks");
    std::fs::remove_dir_all(&locks).unwrap();
    std::fs::write(locks, "").unwrap();
    let log = assert_serves(setup.serve(&[]), "the cat");
    assert!(log.contains("cannot write") && log.contains(FIRST_COMMIT), "{log}");
}

#[test]
fn while_the_hub_is_down_only_minor_files_are_assumed_absent() {
    let setup = Setup::warm();
    let markers = setup.in_cache(&format!(".no_exist/{FIRST_COMMIT}"));
    std::fs::remove_dir_all(&markers).unwrap();
    std::fs::create_dir(&markers).unwrap();
    setup.hub.set_fault(|_, answer| answer.replace(503, "Down"));
    assert_command_fails(setup.serve(&[]), &["503", "generation_config.json"]);
    std::fs::write(markers.join("generation_config.json"), "").unwrap();
    let log = assert_serves(setup.serve(&[]), "the cat");
    assert!(log.matches("count as absent").count() == 1 && log.contains("tool_use.jinja"), "{log}");
}

#[test]
fn a_cached_model_starts_while_the_hub_is_down() {
    let setup = Setup::warm();
    let assert_falls_back = |command, cause: &str| {
        let log = assert_serves(command, "the cat");
        assert!(log.contains(cause) && log.contains(FIRST_COMMIT), "{log}");
    };
    for status in [503, 429, 404] {
        setup.hub.set_fault(move |_, answer| answer.replace(status, "Down"));
        assert_falls_back(setup.serve(&[]), &format!("answers {status}"));
    }
    setup.hub.set_fault(|_, answer| answer.is_silent = true);
    assert_falls_back(setup.serve_with("HF_HUB_ETAG_TIMEOUT", "0.2"), "nothing came");
    // The client end of a connection occupies a port on which nothing listens, so connecting to it is refused.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let connection = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let refusing = format!("http://{}", connection.local_addr().unwrap());
    assert_falls_back(setup.serve_with("HF_ENDPOINT", &refusing), "cannot find revision main");

    // If a new commit cannot be downloaded completely, the cached one is still used.
    let mut newer = files("the dog");
    newer.get_mut(WEIGHTS).unwrap().push(0);
    setup.hub.push("main", newer);
    setup.hub.set_fault(|request, answer| {
        if request.downloads(WEIGHTS) {
            answer.replace(503, "Down");
        }
    });
    assert_falls_back(setup.serve_with_short_timeout(), "answers 503");
    assert_serves(setup.offline(), "the cat");
}

#[test]
fn an_unreachable_file_is_not_treated_as_missing() {
    let setup = Setup::warm();
    std::fs::remove_file(setup.cached(TEMPLATE_FILE)).unwrap();
    setup.hub.set_fault(|_, answer| answer.replace(503, "Down"));
    assert_command_fails(setup.serve(&[]), &["503", TEMPLATE_FILE, "HF_HUB_OFFLINE=1"]);
    drop(Server::spawn(setup.offline()));
    // A 404 without the Hub's error code may come from a proxy, so it does not prove that the file is missing.
    setup.hub.set_fault(|request, answer| {
        if request.path.ends_with(TEMPLATE_FILE) {
            answer.replace(404, "");
        }
    });
    assert_command_fails(setup.serve(&[]), &["404", TEMPLATE_FILE]);

    // `hf download` writes a list of the commit's files, but no `.no_exist` markers for missing files.
    std::fs::remove_dir_all(setup.in_cache(".no_exist")).unwrap();
    std::fs::create_dir(setup.in_cache("trees")).unwrap();
    let listed: BTreeMap<_, _> = files("").into_keys().map(|name| (name, json!({}))).collect();
    let tree = json!({ "format_version": 1, "files": listed }).to_string();
    std::fs::write(setup.in_cache(&format!("trees/{FIRST_COMMIT}.json")), tree).unwrap();
    assert_command_fails(setup.offline(), &[TEMPLATE_FILE, "not in the cache"]);
    setup.hub.clear_fault();
    assert_serves(setup.serve(&[]), "the cat");
    setup.hub.set_fault(|_, answer| answer.replace(503, "Down"));
    assert_serves(setup.serve(&[]), "the cat");
}

#[test]
fn a_stalled_download_resumes_or_gives_up() {
    let (setup, starts) = (Setup::cold(), Arc::new(Mutex::new(Vec::new())));
    setup.hub.set_fault(|request, answer| answer.stalls_after = request.downloads(WEIGHTS).then_some(0));
    assert_gives_up(setup.serve_with_short_timeout(), &[WEIGHTS, "5 attempts", "nothing came"]);

    // The download stalls more often than there are attempts, but makes progress each time.
    let (piece, seen) = (files("")[WEIGHTS].len() / 7 + 1, Arc::clone(&starts));
    setup.hub.set_fault(move |request, answer| {
        if request.downloads(WEIGHTS) {
            answer.stalls_after = Some(piece);
            let range = request.headers.get("range").map_or("bytes=0-", String::as_str);
            seen.lock().unwrap().push(range[6..].split('-').next().unwrap().parse::<usize>().unwrap());
        }
    });
    assert_serves(setup.serve_with_short_timeout(), "the cat");
    starts.lock().unwrap().dedup();
    assert_eq!(*starts.lock().unwrap(), (0..7).map(|at| at * piece).collect::<Vec<_>>());
    assert_command_fails(setup.serve_with("HF_HUB_DOWNLOAD_TIMEOUT", "soon"), &["HF_HUB_DOWNLOAD_TIMEOUT", "soon"]);
}

#[test]
fn servers_that_start_together_download_each_file_once() {
    let setup = Setup::cold();
    setup.hub.set_fault(|request, _| {
        if request.downloads(WEIGHTS) {
            std::thread::sleep(Duration::from_secs(1));
        }
    });
    in_parallel(&[(); 3], |()| assert_serves(setup.serve(&[]), "the cat").into());
    let mut downloads = setup.hub.take_downloads();
    downloads.sort();
    assert_eq!(downloads, files("").into_keys().collect::<Vec<_>>());
}

#[test]
fn all_files_come_from_one_commit() {
    let setup = Arc::new(Setup::cold());
    let author = Arc::downgrade(&setup);
    setup.hub.set_fault(move |_, _| drop(author.upgrade().map(|setup| setup.hub.push("main", files("the dog")))));
    assert!(assert_serves(setup.serve(&[]), "the cat").contains(FIRST_COMMIT));
    assert_serves(setup.serve(&[]), "the dog");
    assert_serves(setup.offline(), "the dog");
}

#[test]
fn a_revision_is_a_branch_a_tag_or_a_commit() {
    let setup = Setup::cold();
    let commit = setup.hub.push("refs/pr/1", files("the dog"));
    for offline in ["0", "1"] {
        for (revision, prompt) in [("refs/pr/1", "the dog"), (&commit, "the dog"), (FIRST_COMMIT, "the cat")] {
            let mut command = setup.serve(&["--revision", revision]);
            command.env("HF_HUB_OFFLINE", offline);
            assert_eq!(assert_serves(command, prompt).contains(&commit), prompt == "the dog");
        }
    }
    assert_command_fails(setup.offline(), &["main", "HF_HUB_OFFLINE"]);
    assert_command_fails(setup.serve(&["--revision", "v9"]), &["v9", "RevisionNotFound"]);
    assert_command_fails(setup.serve(&["--revision", "../main"]), &["--revision", "../main"]);
    for model in [fixture("qwen3"), "ollama:tiny".into()] {
        assert_fails(model, &["--revision", "main"], &["--revision", "on the Hub"]);
    }
    let checked =
        setup.hub.attach(sconce("check", ID, &["--revision", "refs/pr/1"]), setup.home.path()).output().unwrap();
    assert!(checked.status.success() && String::from_utf8_lossy(&checked.stderr).contains(&commit), "{checked:?}");
}
