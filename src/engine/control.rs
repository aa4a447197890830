//! What a trainer can order between steps: to abort, to pause, to flush, to change the weights and to free memory.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::EngineCore;
use super::request::FinishReason;
use super::sequence::Sequence;
use super::sequence_state::SequenceState;
use crate::model::WeightMap;

#[derive(Clone, Default)]
pub struct EngineStatus {
    pub weight_version: Arc<str>,
    /// Where the weights came from.
    pub model_path: Arc<str>,
    pub is_paused: bool,
    pub released: MemoryKinds,
}

impl EngineStatus {
    /// Requests are queued, and wait.
    pub fn is_suspended(&self) -> bool {
        self.is_paused || self.released.weights || self.released.cache
    }
}

#[derive(Clone, Copy, Default)]
pub struct MemoryKinds {
    pub weights: bool,
    pub cache: bool,
}

#[derive(Clone, Copy, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PauseMode {
    Abort,
    /// Sequences give up their pages, and go on later.
    Retract,
    /// Sequences keep their pages.
    InPlace,
}

pub enum ControlCommand {
    /// The request with this id or label, or all.
    Abort(Option<String>),
    /// Ends all requests, because the server stops.
    Shutdown,
    Pause(PauseMode),
    Continue,
    Flush,
    UpdateWeights {
        parts: Box<WeightMap>,
        path: Arc<str>,
        version: Arc<str>,
    },
    Release(MemoryKinds),
    Resume(MemoryKinds),
}

/// The items of a batch are labelled with its name, `_` and their number.
fn is_named(state: &SequenceState, name: &str) -> bool {
    let is_item = |rest: &str| rest.strip_prefix('_').is_some_and(|number| number.parse::<usize>().is_ok());
    let rest = state.label.as_deref().and_then(|label| label.strip_prefix(name));
    rest.is_some_and(|rest| rest.is_empty() || is_item(rest)) || *state.request_id == *name
}

impl EngineCore {
    pub(super) fn handle_control(&mut self, command: ControlCommand) -> Result<()> {
        let outcome = self.execute(command);
        let has_weights = self.models().all(|model| model.has_weights());
        self.status.released.weights = !has_weights;
        outcome
    }

    fn execute(&mut self, command: ControlCommand) -> Result<()> {
        match command {
            ControlCommand::Abort(name) => self.abort(name.as_deref(), &FinishReason::Abort),
            ControlCommand::Shutdown => self.abort(None, &FinishReason::Shutdown),
            ControlCommand::Pause(mode) => {
                self.status.is_paused = true;
                match mode {
                    PauseMode::Abort => self.abort(None, &FinishReason::Abort),
                    PauseMode::Retract => self.scheduler.retract(|_| true),
                    PauseMode::InPlace => {}
                }
            }
            ControlCommand::Continue => self.status.is_paused = false,
            ControlCommand::Flush => {
                let running = self.scheduler.running();
                ensure!(running == 0, "{running} sequences still hold pages; pause generation first");
                self.reset_caches();
            }
            ControlCommand::UpdateWeights { parts, path, version } => {
                self.model.replace_weights(*parts)?;
                self.reset_caches();
                self.scheduler.sequences().iter_mut().for_each(Sequence::restart_prompt_logprobs);
                tracing::info!("serving the weights of {path:?} as version {version:?}");
                (self.status.model_path, self.status.weight_version) = (path, version);
            }
            ControlCommand::Release(MemoryKinds { weights, cache }) => {
                if weights {
                    self.models().for_each(|model| model.release_weights());
                }
                if cache {
                    self.status.released.cache = true;
                    self.reset_caches();
                    self.models().for_each(|model| model.release_cache());
                }
            }
            ControlCommand::Resume(MemoryKinds { weights, cache }) => {
                if weights {
                    let restored = self.models().try_for_each(|model| model.restore_weights());
                    restored.context("cannot load the weights again; free some memory, or update them from disk")?;
                }
                if cache && self.status.released.cache {
                    self.allocate_caches().context("cannot allocate the cache again; free some memory")?;
                    self.status.released.cache = false;
                }
            }
        }
        Ok(())
    }

    fn abort(&mut self, name: Option<&str>, finish: &FinishReason) {
        for sequence in self.scheduler.sequences() {
            if name.is_none_or(|name| is_named(&sequence.state, name)) {
                sequence.abort(finish, &self.status.weight_version);
            }
        }
        self.scheduler.retain(SequenceState::is_open);
        // Those that are still being sampled end later, but need no pages.
        self.scheduler.retract(|state| state.late_abort.is_some());
    }
}
