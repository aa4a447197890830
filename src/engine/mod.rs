//! The engine: one thread that batches sequences and steps the model. It never waits for a client.

mod choice;
mod contest;
mod control;
mod harvest;
mod metrics;
mod recorder;
mod request;
mod scheduler;
mod sequence;
mod sizing;
mod slots;
pub mod speculation;
mod stall;
mod step;
mod stream;
#[cfg(test)]
mod tests;
mod traffic;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
pub use control::{Memory, Order, PauseMode, Status};
pub use recorder::Recorder;
pub use request::{Failure, Finish, Prompt, Request, TextOptions, Token, Update, Verdict};
pub use sizing::Wishes;
pub use step::Stepper;
use tokio::sync::{oneshot, watch};
use traffic::Sink;
pub use traffic::{Progress, Traffic, Updates};

enum Command {
    Generate(Request, Arc<Sink>),
    Obey(Order, oneshot::Sender<Result<()>>),
}

/// A handle to the engine's thread, which ends when the handle is dropped and its work is done.
pub struct Engine {
    pub traffic: Arc<Traffic>,
    commands: Sender<Command>,
    status: watch::Receiver<Status>,
    thread: JoinHandle<()>,
}

impl Engine {
    /// The receiver resolves when the engine has stopped, with the cause.
    pub fn start(stepper: Stepper, traffic: Arc<Traffic>) -> Result<(Self, oneshot::Receiver<Result<()>>)> {
        let (commands, inbox) = channel();
        let (report, stopped) = oneshot::channel();
        let (board, status) = watch::channel(stepper.status.clone());
        let shared = Arc::clone(&traffic);
        let thread = std::thread::Builder::new()
            .name("engine".into())
            .spawn(move || _ = report.send(run(stepper, inbox, &board, &shared)))?;
        Ok((Self { traffic, commands, status, thread }, stopped))
    }

    pub fn is_running(&self) -> bool {
        !self.thread.is_finished()
    }

    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    /// The outer error says that the engine has stopped, and the inner one why it refused.
    pub async fn order(&self, order: Order) -> Result<Result<()>> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.commands.send(Command::Obey(order, reply));
        outcome.await.context("the engine has stopped")
    }

    /// If the engine has stopped, the updates end early.
    pub fn generate(&self, request: Request, progress: &Arc<Progress>) -> Updates {
        let (sink, updates) = self.traffic.open(&request, progress);
        let _ = self.commands.send(Command::Generate(request, sink));
        updates
    }
}

fn run(mut stepper: Stepper, inbox: Receiver<Command>, board: &watch::Sender<Status>, traffic: &Traffic) -> Result<()> {
    loop {
        let awaited = match stepper.is_idle().then(|| inbox.recv()).transpose() {
            Ok(command) => command,
            Err(_) => return Ok(()),
        };
        for command in awaited.into_iter().chain(inbox.try_iter()) {
            match command {
                Command::Generate(request, sink) => stepper.add(request, &sink),
                Command::Obey(order, reply) => {
                    let outcome = stepper.obey(order);
                    board.send_replace(stepper.status.clone());
                    let _ = reply.send(outcome);
                }
            }
        }
        stepper.step()?;
        stepper.report_load(&traffic.metrics);
    }
}
