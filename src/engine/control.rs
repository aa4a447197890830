//! The commands that run between steps: abort, wake, pause, flush the cache, update the weights and release memory.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::engine_core::EngineCore;
use super::output::FinishReason;
use super::sequence::{Sequence, Wait};
use super::sequence_state::SequenceState;
use super::status::MemoryKinds;
use crate::model::WeightMap;

pub enum ControlCommand {
    /// Aborts the requests with this id or alias, or all requests.
    Abort(Option<String>),
    /// Aborts a waiting choice of the request with this id.
    AbortChoice(Arc<str>, usize),
    /// Lets the waiting choices of the request with this id continue.
    Wake(Arc<str>),
    /// Aborts all requests, because the server is stopping.
    Shutdown,
    /// Sequences keep their pages during this pause.
    Pause,
    /// Sequences release their pages, and compute their tokens again after the pause.
    PauseAndRetract,
    PauseAndAbort,
    Continue,
    ResetPrefixCache,
    /// Also resets the cache if sequences hold pages. They compute their tokens again.
    RetractAndResetCache,
    UpdateWeights {
        weights: Box<WeightMap>,
        path: Arc<str>,
        version: Arc<str>,
    },
    ReleaseMemory(MemoryKinds),
    ResumeMemory(MemoryKinds),
}

impl EngineCore {
    pub(super) fn handle_control(&mut self, command: ControlCommand) -> Result<()> {
        self.send_held();
        let outcome = self.execute(command);
        let has_weights = self.models().all(|model| model.has_weights());
        self.status.released.weights = !has_weights;
        outcome
    }

    fn execute(&mut self, command: ControlCommand) -> Result<()> {
        match command {
            ControlCommand::Abort(None) => self.abort(&FinishReason::Abort, |_| true),
            ControlCommand::Abort(Some(name)) => self.abort(&FinishReason::Abort, |state| {
                let request = &state.sender.request;
                request.options.aliases.iter().chain([&request.id]).any(|own| **own == name)
            }),
            ControlCommand::AbortChoice(id, index) => {
                let is_target = |state: &SequenceState| {
                    state.choices.iter().any(|choice| choice.index == index) && state.sender.request.id == id
                };
                // Waiting sequences are at the back. The next step removes this one, with any others, in one pass.
                if let Some(sequence) = self.scheduler.sequences().iter_mut().rfind(|one| is_target(&one.state)) {
                    sequence.abort(&FinishReason::Abort, &self.status.weight_version);
                }
            }
            ControlCommand::Wake(id) => {
                for sequence in self.scheduler.sequences() {
                    sequence.entry.wait.take_if(|wait| *wait == Wait::Caller && sequence.state.sender.request.id == id);
                }
            }
            ControlCommand::Shutdown => self.abort(&FinishReason::Shutdown, |_| true),
            ControlCommand::Pause => self.status.is_paused = true,
            ControlCommand::PauseAndRetract => {
                self.status.is_paused = true;
                self.scheduler.retract(|_| true);
            }
            ControlCommand::PauseAndAbort => {
                self.status.is_paused = true;
                self.abort(&FinishReason::Abort, |_| true);
            }
            ControlCommand::Continue => self.status.is_paused = false,
            ControlCommand::ResetPrefixCache => {
                let running = self.scheduler.running();
                ensure!(running == 0, "{running} sequences still hold pages; pause generation first");
                self.execute(ControlCommand::RetractAndResetCache)?;
            }
            ControlCommand::RetractAndResetCache => {
                self.reset_caches();
                self.scheduler.clear_disk();
            }
            ControlCommand::UpdateWeights { weights, path, version } => {
                self.model.replace_weights(*weights)?;
                self.reset_caches();
                self.reconnect();
                self.scheduler.sequences().iter_mut().for_each(Sequence::restart_prompt_outputs);
                tracing::info!("serving the weights of {path:?} as version {version:?}");
                (self.status.model_path, self.status.weight_version) = (path, version);
            }
            ControlCommand::ReleaseMemory(MemoryKinds { weights, cache }) => {
                if weights {
                    self.models().for_each(|model| model.release_weights());
                }
                if cache {
                    self.status.released.cache = true;
                    self.reset_caches();
                    self.models().for_each(|model| model.release_cache());
                }
            }
            ControlCommand::ResumeMemory(MemoryKinds { weights, cache }) => {
                if weights {
                    let restored = self.models().try_for_each(|model| model.restore_weights());
                    restored.context("cannot load the weights again; free some memory, or update them from disk")?;
                }
                if cache && self.status.released.cache {
                    let ready = self.allocate_caches().and_then(|()| self.warm_up());
                    ready
                        .inspect_err(|_| self.models().for_each(|model| model.release_cache()))
                        .context("cannot allocate the cache again; free some memory")?;
                    self.status.released.cache = false;
                }
            }
        }
        Ok(())
    }

    fn abort(&mut self, finish: &FinishReason, is_selected: impl Fn(&SequenceState) -> bool) {
        for sequence in self.scheduler.sequences().iter_mut().filter(|sequence| is_selected(&sequence.state)) {
            sequence.abort(finish, &self.status.weight_version);
        }
        self.scheduler.retain(SequenceState::is_unfinished);
        // A sequence that is still being sampled in the background finishes later, but it needs no pages for that.
        self.scheduler.retract(|state| state.late_abort.is_some());
    }
}
