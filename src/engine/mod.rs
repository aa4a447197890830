//! The engine: one thread that batches sequences and steps the model. It never waits for a client.

mod background_sampler;
mod block_pool;
mod capacity;
mod choice;
mod contest;
mod control;
mod draft_verifier;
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

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
pub use capacity::CapacityOptions;
pub use control::{ControlCommand, EngineStatus, MemoryKinds, PauseMode};
pub use engine_core::EngineCore;
use output_channel::OutputSender;
pub use output_channel::{OutputReceiver, RequestProgress, RequestTracker, ReservedOutput};
pub use recorder::Recorder;
pub use request::{
    EngineError, FinishReason, OutputToken, Prompt, PromptOutput, Request, TextOptions, TokenOutput, Verdict,
};
use tokio::sync::{oneshot, watch};

/// How often a halted engine looks for requests whose clients have left.
const CANCEL_CHECK_INTERVAL: Duration = Duration::from_millis(20);

enum Command {
    /// The requests of one client.
    Generate(Vec<(Request, Arc<OutputSender>)>),
    Probe(Box<Request>, Arc<OutputSender>),
    Control(ControlCommand, oneshot::Sender<Result<()>>),
}

/// A handle to the engine's thread, which ends when the handle is dropped and its work is done.
pub struct Engine {
    pub tracker: Arc<RequestTracker>,
    commands: Sender<Command>,
    status: watch::Receiver<EngineStatus>,
    thread: JoinHandle<()>,
    probe_lock: tokio::sync::Mutex<()>,
}

impl Engine {
    /// The receiver resolves when the engine has stopped, with the cause.
    pub fn start(core: EngineCore, tracker: Arc<RequestTracker>) -> Result<(Self, oneshot::Receiver<Result<()>>)> {
        let (commands, inbox) = channel();
        let (report, stopped) = oneshot::channel();
        let (status_sender, status) = watch::channel(core.status.clone());
        let shared = Arc::clone(&tracker);
        let thread = std::thread::Builder::new()
            .name("engine".into())
            .spawn(move || _ = report.send(run(core, inbox, &status_sender, &shared)))?;
        Ok((Self { tracker, commands, status, thread, probe_lock: Default::default() }, stopped))
    }

    pub fn is_running(&self) -> bool {
        !self.thread.is_finished()
    }

    pub fn status(&self) -> EngineStatus {
        self.status.borrow().clone()
    }

    /// The outer error says that the engine has stopped, and the inner one why it refused.
    pub async fn control(&self, command: ControlCommand) -> Result<Result<()>> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.commands.send(Command::Control(command, reply));
        outcome.await.context("the engine has stopped")
    }

    /// Queues the requests of one client. If the engine has stopped, their updates end early.
    pub fn generate(&self, requests: Vec<Request>, progress: &Arc<RequestProgress>) -> Vec<OutputReceiver> {
        let open = |request| {
            let (sender, outputs) = self.tracker.open(&request, progress);
            ((request, sender), outputs)
        };
        let (requests, outputs) = requests.into_iter().map(open).unzip();
        let _ = self.commands.send(Command::Generate(requests));
        outputs
    }

    /// Runs a health probe ahead of the whole queue. Probes run one at a time, so they cannot starve it.
    pub async fn probe(&self, request: Request) -> Option<Result<ReservedOutput, EngineError>> {
        let _turn = self.probe_lock.lock().await;
        let (sender, mut outputs) = self.tracker.open(&request, &Arc::default());
        let _ = self.commands.send(Command::Probe(request.into(), sender));
        outputs.recv().await
    }

    /// Resolves once requests have to wait for a trainer.
    pub async fn suspended(&self) {
        // An engine that has stopped will never halt.
        if self.status.clone().wait_for(EngineStatus::is_suspended).await.is_err() {
            std::future::pending().await
        }
    }
}

fn run(
    mut core: EngineCore,
    inbox: Receiver<Command>,
    status: &watch::Sender<EngineStatus>,
    tracker: &RequestTracker,
) -> Result<()> {
    loop {
        let awaited = match (core.is_idle(), core.has_sequences()) {
            (false, _) => Err(RecvTimeoutError::Timeout),
            (true, true) => inbox.recv_timeout(CANCEL_CHECK_INTERVAL),
            (true, false) => inbox.recv().map_err(RecvTimeoutError::from),
        };
        if matches!(awaited, Err(RecvTimeoutError::Disconnected)) {
            return Ok(());
        }
        for command in awaited.into_iter().chain(inbox.try_iter()) {
            match command {
                Command::Generate(requests) => core.add(&requests),
                Command::Probe(request, sender) => core.add_to_front(&request, &sender),
                Command::Control(command, reply) => {
                    let outcome = core.handle_control(command);
                    status.send_replace(core.status.clone());
                    let _ = reply.send(outcome);
                }
            }
        }
        core.step()?;
        core.update_metrics(&tracker.metrics);
    }
}
