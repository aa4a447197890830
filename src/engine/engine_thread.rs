//! The engine's thread with its main loop, and the handle through which other threads send it work.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::{oneshot, watch};

use super::cache_handle::{BlockCommand, BlockSizes, CacheHandle};
use super::control::ControlCommand;
use super::engine_core::EngineCore;
use super::output::EngineError;
use super::output_channel::{OutputReceiver, OutputSender, RequestProgress, RequestTracker, ReservedOutput};
use super::request::Request;
use super::sequence::Sequence;
use super::status::{EngineConfig, EngineStatus};
use crate::backend::PAGE_TOKENS;

/// Between two steps, the engine stops copying blocks once that has taken this long, and as long as the last step.
const MIN_COPY_TIME: Duration = Duration::from_millis(20);
/// How often an engine that runs no steps checks for cancelled requests and expired leases.
const CANCEL_CHECK_INTERVAL: Duration = Duration::from_millis(20);

enum Command {
    /// The requests of one client. Each sender holds its request.
    Add(Vec<Arc<OutputSender>>),
    Probe(Arc<OutputSender>),
    Control(ControlCommand, oneshot::Sender<Result<()>>),
    Block(BlockCommand),
}

/// A handle to the engine's thread. The thread ends when the handle and its ports have been dropped, and all work is
/// done.
pub struct Engine {
    pub config: EngineConfig,
    pub tracker: Arc<RequestTracker>,
    pub cache: CacheHandle,
    commands: Sender<Command>,
    status: watch::Receiver<EngineStatus>,
    thread: JoinHandle<()>,
    probe_lock: tokio::sync::Mutex<()>,
}

impl Engine {
    /// The receiver resolves when the thread ends, with the error that ended it, if any.
    pub fn start(core: EngineCore, tracker: Arc<RequestTracker>) -> Result<(Self, oneshot::Receiver<Result<()>>)> {
        tracker.metrics.describe_cache(PAGE_TOKENS, core.capacity.pages)?;
        let (commands, inbox) = channel();
        let (report, stopped) = oneshot::channel();
        let (status_sender, status) = watch::channel(core.status.clone());
        let (config, shared) = (core.capacity.into(), Arc::clone(&tracker));
        let sizes = BlockSizes::of(&*core.model);
        let thread = std::thread::Builder::new()
            .name("engine".into())
            .spawn(move || _ = report.send(run(core, inbox, &status_sender, &shared)))?;
        let (sender, sleeper) = (commands.clone(), thread.thread().clone());
        let send = move |command| {
            let _ = sender.send(Command::Block(command));
            sleeper.unpark();
        };
        let cache = CacheHandle { sizes, send: Arc::new(send) };
        Ok((Self { config, tracker, cache, commands, status, thread, probe_lock: Default::default() }, stopped))
    }

    pub fn is_running(&self) -> bool {
        !self.thread.is_finished()
    }

    pub fn status(&self) -> EngineStatus {
        self.status.borrow().clone()
    }

    /// The receiver resolves with the command's result, or fails if the engine has stopped. It may be dropped.
    pub fn control(&self, command: ControlCommand) -> oneshot::Receiver<Result<()>> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.commands.send(Command::Control(command, reply));
        // If all sequences are waiting, the engine sleeps between steps. This wakes it for the command.
        self.thread.thread().unpark();
        outcome
    }

    /// Queues the requests of one client. If the engine has stopped, their channels close without an output.
    pub fn submit(&self, requests: &[Request], progress: &Arc<RequestProgress>) -> Vec<OutputReceiver> {
        let (senders, outputs) = requests.iter().map(|request| self.tracker.open(request, progress)).unzip();
        let _ = self.commands.send(Command::Add(senders));
        outputs
    }

    /// Runs a health probe ahead of the whole queue. Probes run one at a time, so they cannot starve it.
    pub async fn probe(&self, request: Request) -> Option<Result<ReservedOutput, EngineError>> {
        let _guard = self.probe_lock.lock().await;
        let (sender, mut outputs) = self.tracker.open(&request, &Arc::default());
        let _ = self.commands.send(Command::Probe(sender));
        outputs.recv().await
    }

    /// Resolves once the engine is paused or has released memory.
    pub async fn suspended(&self) {
        // An engine that has stopped will never be suspended.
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
    let mut step_time = Duration::ZERO;
    loop {
        let awaited = match (core.is_idle(), core.scheduler.is_idle() && !core.scheduler.has_leases()) {
            (false, _) => Err(RecvTimeoutError::Timeout),
            (true, false) => inbox.recv_timeout(CANCEL_CHECK_INTERVAL),
            (true, true) => inbox.recv().map_err(RecvTimeoutError::from),
        };
        if matches!(awaited, Err(RecvTimeoutError::Disconnected)) {
            return Ok(());
        }
        let deadline = Instant::now() + step_time.max(MIN_COPY_TIME);
        for command in awaited.into_iter().chain(inbox.try_iter()) {
            match command {
                Command::Add(senders) => core.add(&senders),
                Command::Probe(sender) => {
                    Sequence::all_of(&sender).for_each(|probe| core.scheduler.add_to_front(probe))
                }
                Command::Control(command, reply) => {
                    let outcome = core.handle_control(command);
                    status.send_replace(core.status.clone());
                    core.update_metrics(&tracker.metrics);
                    let _ = reply.send(outcome);
                }
                Command::Block(command) => {
                    core.handle_block(command);
                    if Instant::now() > deadline {
                        break;
                    }
                }
            }
        }
        let start = Instant::now();
        core.step()?;
        step_time = start.elapsed();
        core.update_metrics(&tracker.metrics);
    }
}
