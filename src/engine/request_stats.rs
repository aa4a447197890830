//! The counts and times of one HTTP request, for its line in the log, its `timings` and the metrics.

use std::time::Duration;

#[derive(Clone, Copy, Default)]
pub struct RequestStats {
    pub choices: usize,
    pub finished: usize,
    pub has_failed: bool,
    pub aborted_by_shutdown: bool,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    pub queue_time: Option<Duration>,
    pub time_to_first_token: Option<Duration>,
}

impl RequestStats {
    /// Resets the counts before the request is restarted.
    pub fn reset_for_restart(&mut self) {
        *self = Self { queue_time: self.queue_time, ..Self::default() };
    }
}
