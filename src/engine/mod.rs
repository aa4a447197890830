//! The engine: one thread that batches sequences and steps the model. It never waits for a client.

mod background;
mod block_pool;
mod capacity;
mod choice;
mod contest;
mod control;
mod engine_core;
mod metrics;
mod output_channel;
mod prefill_budget;
mod recorder;
mod request;
mod sample_batch;
mod scheduler;
mod sequence;
mod sequence_state;
pub mod speculation;
#[cfg(test)]
mod tests;
mod verifier;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
pub use capacity::CapacityOptions;
pub use control::{ControlCommand, Memory, PauseMode, Status};
pub use engine_core::EngineCore;
use output_channel::OutputSender;
pub use output_channel::{Delivery, OutputReceiver, Progress, RequestTracker};
pub use recorder::Recorder;
pub use request::{Failure, FinishReason, Prompt, PromptReport, Request, TextOptions, Token, TokenOutput, Verdict};
use tokio::sync::{oneshot, watch};

/// How often a halted engine looks for requests whose clients have left.
const SWEEP_INTERVAL: Duration = Duration::from_millis(20);

enum Command {
    /// The requests of one client.
    Generate(Vec<(Request, Arc<OutputSender>)>),
    Probe(Box<Request>, Arc<OutputSender>),
    Obey(ControlCommand, oneshot::Sender<Result<()>>),
}

/// A handle to the engine's thread, which ends when the handle is dropped and its work is done.
pub struct Engine {
    pub tracker: Arc<RequestTracker>,
    commands: Sender<Command>,
    status: watch::Receiver<Status>,
    thread: JoinHandle<()>,
    probe_turn: tokio::sync::Mutex<()>,
}

impl Engine {
    /// The receiver resolves when the engine has stopped, with the cause.
    pub fn start(core: EngineCore, tracker: Arc<RequestTracker>) -> Result<(Self, oneshot::Receiver<Result<()>>)> {
        let (commands, inbox) = channel();
        let (report, stopped) = oneshot::channel();
        let (board, status) = watch::channel(core.status.clone());
        let shared = Arc::clone(&tracker);
        let thread = std::thread::Builder::new()
            .name("engine".into())
            .spawn(move || _ = report.send(run(core, inbox, &board, &shared)))?;
        Ok((Self { tracker, commands, status, thread, probe_turn: Default::default() }, stopped))
    }

    pub fn is_running(&self) -> bool {
        !self.thread.is_finished()
    }

    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    /// The outer error says that the engine has stopped, and the inner one why it refused.
    pub async fn order(&self, order: ControlCommand) -> Result<Result<()>> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.commands.send(Command::Obey(order, reply));
        outcome.await.context("the engine has stopped")
    }

    /// Queues the requests of one client. If the engine has stopped, their updates end early.
    pub fn generate(&self, requests: Vec<Request>, progress: &Arc<Progress>) -> Vec<OutputReceiver> {
        let open = |request| {
            let (sink, updates) = self.tracker.open(&request, progress);
            ((request, sink), updates)
        };
        let (requests, updates) = requests.into_iter().map(open).unzip();
        let _ = self.commands.send(Command::Generate(requests));
        updates
    }

    /// Runs a health probe ahead of the whole queue. Probes run one at a time, so they cannot starve it.
    pub async fn probe(&self, request: Request) -> Option<Result<Delivery, Failure>> {
        let _turn = self.probe_turn.lock().await;
        let (sink, mut updates) = self.tracker.open(&request, &Arc::default());
        let _ = self.commands.send(Command::Probe(request.into(), sink));
        updates.recv().await
    }

    /// Resolves once requests have to wait for a trainer.
    pub async fn halted(&self) {
        // An engine that has stopped will never halt.
        if self.status.clone().wait_for(Status::is_halted).await.is_err() {
            std::future::pending().await
        }
    }
}

fn run(
    mut core: EngineCore,
    inbox: Receiver<Command>,
    board: &watch::Sender<Status>,
    tracker: &RequestTracker,
) -> Result<()> {
    loop {
        let awaited = match (core.is_idle(), core.has_sequences()) {
            (false, _) => Err(RecvTimeoutError::Timeout),
            (true, true) => inbox.recv_timeout(SWEEP_INTERVAL),
            (true, false) => inbox.recv().map_err(RecvTimeoutError::from),
        };
        if matches!(awaited, Err(RecvTimeoutError::Disconnected)) {
            return Ok(());
        }
        for command in awaited.into_iter().chain(inbox.try_iter()) {
            match command {
                Command::Generate(requests) => core.add(&requests),
                Command::Probe(request, sink) => core.add_first(&request, &sink),
                Command::Obey(order, reply) => {
                    let outcome = core.handle_control(order);
                    board.send_replace(core.status.clone());
                    let _ = reply.send(outcome);
                }
            }
        }
        core.step()?;
        core.report_load(&tracker.metrics);
    }
}
