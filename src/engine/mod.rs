//! The engine: one thread that batches sequences and steps the model. It never waits for a client.

mod choice;
mod pages;
mod recorder;
mod request;
mod scheduler;
mod sizing;
mod step;
#[cfg(test)]
mod tests;

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use anyhow::Result;
pub use recorder::Recorder;
use request::Sink;
pub use request::{Failure, Finish, Prompt, Request, TextOptions, Update, Updates};

pub use sizing::Wishes;
pub use step::Stepper;
use tokio::sync::{mpsc, oneshot};

enum Command {
    Generate(Request, Sink),
}

/// A handle to the engine's thread, which ends when the handle is dropped and its work is done.
pub struct Engine {
    commands: Sender<Command>,
    thread: JoinHandle<()>,
}

impl Engine {
    /// The receiver resolves when the engine has stopped, with the cause.
    pub fn start(stepper: Stepper) -> Result<(Self, oneshot::Receiver<Result<()>>)> {
        let (commands, inbox) = channel();
        let (report, stopped) = oneshot::channel();
        let thread =
            std::thread::Builder::new().name("engine".into()).spawn(move || _ = report.send(run(stepper, inbox)))?;
        Ok((Self { commands, thread }, stopped))
    }

    pub fn is_running(&self) -> bool {
        !self.thread.is_finished()
    }

    /// If the engine has stopped, the updates end early.
    pub fn generate(&self, request: Request) -> Updates {
        let (sink, updates) = mpsc::unbounded_channel();
        let _ = self.commands.send(Command::Generate(request, sink));
        updates
    }
}

fn run(mut stepper: Stepper, inbox: Receiver<Command>) -> Result<()> {
    loop {
        let awaited = match stepper.is_idle().then(|| inbox.recv()).transpose() {
            Ok(command) => command,
            Err(_) => return Ok(()),
        };
        for command in awaited.into_iter().chain(inbox.try_iter()) {
            match command {
                Command::Generate(request, sink) => stepper.add(request, &sink),
            }
        }
        stepper.step()?;
    }
}
