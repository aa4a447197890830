//! Reports a batch's progress on standard error: a bar on a terminal, and elsewhere a line every ten seconds.

use std::io::{Write, stderr};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

const INTERVAL: Duration = Duration::from_secs(10);
/// Further errors are only in the output.
const MAX_SHOWN_ERRORS: usize = 10;

pub struct Progress {
    bar: ProgressBar,
    total: usize,
    /// This count and the next include the results of earlier runs.
    done: usize,
    failed: usize,
    shown_errors: usize,
    output_tokens: u64,
    start: Instant,
    last_line: Instant,
}

impl Progress {
    pub fn new(total: usize, done: usize, failed: usize) -> Self {
        let (bar, now) = (ProgressBar::hidden(), Instant::now());
        let progress = Self { bar, total, done, failed, shown_errors: 0, output_tokens: 0, start: now, last_line: now };
        if done > 0 {
            progress.print(&format!("resuming: {done} of {total} requests are done already"));
        }
        progress
    }

    /// Call this once the model has loaded.
    pub fn start(&mut self) {
        let style = ProgressStyle::with_template("{bar:24} {msg}, {eta} left").expect("the template is valid");
        self.bar = ProgressBar::new(self.total as u64).with_position(self.done as u64).with_style(style);
        self.bar.reset_eta();
        (self.start, self.last_line) = (Instant::now(), Instant::now());
        self.bar.set_message(self.status());
    }

    pub fn add(&mut self, line_number: usize, output_tokens: u64, error: Option<&str>) {
        self.done += 1;
        self.failed += usize::from(error.is_some());
        self.output_tokens += output_tokens;
        if let Some(message) = error.filter(|_| self.shown_errors < MAX_SHOWN_ERRORS) {
            self.shown_errors += 1;
            self.print(&format!("line {line_number}: {}", message.replace(char::is_control, " ")));
        }
        self.bar.set_message(self.status());
        self.bar.inc(1);
        if self.bar.is_hidden() && self.last_line.elapsed() >= INTERVAL {
            self.last_line = Instant::now();
            self.print(&self.status());
        }
    }

    pub fn finish(self) {
        self.bar.finish_and_clear();
        self.print(&format!("{}, in {:.2} s", self.status(), self.start.elapsed().as_secs_f64()));
    }

    fn status(&self) -> String {
        let Self { done, total, failed, .. } = self;
        let rate = self.output_tokens as f64 / self.start.elapsed().as_secs_f64().max(1e-9);
        format!("{done} of {total} requests done, {failed} failed, {rate:.1} output tokens/s")
    }

    /// The batch goes on if standard error is closed.
    fn print(&self, line: &str) {
        self.bar.suspend(|| _ = writeln!(stderr(), "{line}"));
    }
}
