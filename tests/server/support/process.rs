//! Starts servers through a shell, and waits for what they do.

use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use super::{Server, sconce};

/// Long enough that only a hung server reaches it.
pub const HANG_TIMEOUT: Duration = Duration::from_secs(60);

/// Polls `attempt` until it returns a value, and panics after [`HANG_TIMEOUT`].
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(started.elapsed() < HANG_TIMEOUT, "it did not happen");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn make_fifo(path: PathBuf) -> PathBuf {
    assert!(Command::new("mkfifo").args(["-m", "644"]).arg(&path).status().unwrap().success());
    path
}

/// Wraps `command` in a shell that runs `script` first and then `exec`s the command.
pub fn in_shell(script: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{script}; exec \"$@\""), "sh"]).arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    shell
}

/// Starts a server, and returns as soon as its port is bound. The shell prints the "listening on" line, because the
/// server does so only after it has loaded the model.
pub fn start_without_waiting(script: &str, model: impl AsRef<Path>, flags: &[&str]) -> Server {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let command = sconce("serve", model, &[flags, &["--port", &address.port().to_string()]].concat());
    let server = Server::spawn(in_shell(&format!("echo listening on http://{address} >&2; {script}"), &command));
    eventually(|| TcpStream::connect(address).ok());
    server
}

pub fn await_exit_code(server: &mut Server) -> Option<i32> {
    eventually(|| server.process.try_wait().unwrap()).code()
}
