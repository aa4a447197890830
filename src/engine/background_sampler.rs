//! Samples slow positions on background threads, so that they delay only their own sequences.
//!
//! A position counts as slow if it needs a grammar's mask, if its logits are dumped, or if its request's recent
//! positions were slow. The step waits briefly for these positions, and then continues without the sequences that are
//! late. While a GPU runs the forward pass, the same threads compute the grammars' masks.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::Thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::{Condvar, Mutex};

use super::choice::Choice;
use super::output::{EngineError, TokenOutput};
use super::output_channel::OutputSender;
use super::panics::catch_panic;
use crate::backend::priority::lower_thread_priority;
use crate::sampling::grammar::MaskTask;

/// Requests whose positions take longer than this to sample together get a quarter of the cores.
const VERY_SLOW: Duration = Duration::from_millis(20);

/// A choice and what it produced in one step. It has more than one output only if drafts were accepted.
pub struct SampledChoice {
    pub choice: Choice,
    pub outputs: Vec<TokenOutput>,
    pub error: Option<EngineError>,
}

/// Collects the choices of one sequence while they are being sampled.
pub struct PendingSamples {
    pub sender: Arc<OutputSender>,
    /// The version of the weights that computed the logits.
    pub weight_version: Arc<str>,
    /// After an abort, choices whose job has not started are returned without being sampled.
    pub is_aborted: AtomicBool,
    /// The time that was spent on a grammar's mask before sampling began.
    pub mask_time: Mutex<Duration>,
    /// The choices that have been sampled, and the number of jobs that are still queued or running.
    state: Mutex<(Vec<SampledChoice>, usize)>,
    engine: Thread,
}

impl PendingSamples {
    pub fn new(sender: &Arc<OutputSender>, weight_version: &Arc<str>) -> Arc<Self> {
        Arc::new(Self {
            sender: Arc::clone(sender),
            weight_version: Arc::clone(weight_version),
            is_aborted: AtomicBool::new(false),
            mask_time: Mutex::default(),
            state: Mutex::default(),
            engine: std::thread::current(),
        })
    }

    pub fn push(&self, sampled: SampledChoice) {
        self.state.lock().0.push(sampled);
    }

    fn is_wanted(&self) -> bool {
        !self.is_aborted.load(Relaxed) && !self.sender.is_closed()
    }

    pub fn is_running(&self) -> bool {
        self.state.lock().1 > 0
    }

    /// Returns all choices in order, or `None` while a job is still queued or running.
    pub fn take(&self) -> Option<Vec<SampledChoice>> {
        let (done, running) = &mut *self.state.lock();
        let mut done = (*running == 0).then(|| std::mem::take(done))?;
        done.sort_unstable_by_key(|sampled| sampled.choice.index);
        Some(done)
    }
}

enum Task {
    Mask(MaskTask),
    Sample(Box<Choice>, Box<dyn FnOnce(Choice) -> SampledChoice + Send>),
}

impl Task {
    fn is_mask(&self) -> bool {
        matches!(self, Self::Mask(_))
    }

    fn run(self, pending: &PendingSamples) {
        match self {
            Self::Mask(_) if !pending.is_wanted() => {}
            Self::Mask(task) => {
                let start = Instant::now();
                // After a panic, the task has left an error for the sampler.
                let _ = catch_panic(|| task.run());
                *pending.mask_time.lock() = start.elapsed();
            }
            Self::Sample(choice, sample) => {
                pending.push(match pending.is_wanted() {
                    true => sample(*choice),
                    false => SampledChoice { choice: *choice, outputs: Vec::new(), error: None },
                });
                pending.state.lock().1 -= 1;
                pending.engine.unpark();
            }
        }
    }
}

struct Job {
    pending: Arc<PendingSamples>,
    /// The virtual finish time of fair queueing: when the job would be done if its client had a thread to itself.
    finish_time: Instant,
    task: Task,
}

struct RunningJob {
    pending: Arc<PendingSamples>,
    /// Whether its request was very slow when the job started.
    is_slow: bool,
    is_mask: bool,
}

#[derive(Default)]
struct Queue {
    jobs: Vec<Job>,
    running: Vec<RunningJob>,
    is_closed: bool,
}

impl Queue {
    /// Takes the job with the earliest finish time that may run now. Cancelled jobs go first, since they take no time.
    fn next_job(&mut self, cores: usize) -> Option<Job> {
        let has_slow_place = self.running.iter().filter(|job| job.is_slow).count() < cores.div_ceil(4);
        let rank = |Job { pending, finish_time, .. }: &Job| {
            let is_slow = pending.sender.sampling_time() > VERY_SLOW;
            let own = self.running.iter().filter(|job| job.pending.sender.has_same_client(&pending.sender)).count();
            // A sampler whose mask is being computed would only hold a thread while it waits.
            let awaits_mask = self.running.iter().any(|job| job.is_mask && Arc::ptr_eq(&job.pending, pending));
            let may_run = own < cores && (has_slow_place || !is_slow) && !awaits_mask;
            match pending.is_wanted() {
                true => may_run.then_some((Some(*finish_time), is_slow)),
                false => Some((None, false)),
            }
        };
        let ((_, is_slow), at) = self.jobs.iter().zip(0..).filter_map(|(job, at)| Some((rank(job)?, at))).min()?;
        let job = self.jobs.remove(at);
        self.running.push(RunningJob { pending: Arc::clone(&job.pending), is_slow, is_mask: job.task.is_mask() });
        Some(job)
    }
}

pub struct BackgroundSampler {
    shared: Arc<(Mutex<Queue>, Condvar)>,
    cores: usize,
    threads: usize,
}

impl BackgroundSampler {
    pub fn new(cores: usize) -> Self {
        Self { shared: Arc::default(), cores, threads: 0 }
    }

    /// Runs `sample` on another thread, and adds its result to `pending`.
    pub fn submit(
        &mut self,
        pending: &Arc<PendingSamples>,
        choice: Choice,
        sample: impl FnOnce(Choice) -> SampledChoice + Send + 'static,
    ) -> Result<()> {
        self.start_threads()?;
        pending.state.lock().1 += 1;
        self.enqueue(pending, Task::Sample(Box::new(choice), Box::new(sample)));
        Ok(())
    }

    /// Computes a mask on another thread. If it has not started in time, the sampler computes the mask itself.
    pub fn compute_mask(&mut self, pending: &Arc<PendingSamples>, task: MaskTask) -> Result<()> {
        self.start_threads().map(|()| self.enqueue(pending, Task::Mask(task)))
    }

    fn start_threads(&mut self) -> Result<()> {
        // One client may use all cores. The two extra threads keep it from blocking the other clients.
        while self.threads < self.cores + 2 {
            let (shared, cores) = (Arc::clone(&self.shared), self.cores);
            std::thread::Builder::new().name("sampler".into()).spawn(move || work(&shared, cores))?;
            self.threads += 1;
        }
        Ok(())
    }

    fn enqueue(&self, pending: &Arc<PendingSamples>, task: Task) {
        let jobs = &mut self.shared.0.lock().jobs;
        // A mask that has not been started is left to the sampler.
        jobs.retain(|job| task.is_mask() || !job.task.is_mask() || !Arc::ptr_eq(&job.pending, pending));
        let queued = jobs.iter().filter(|job| job.pending.sender.has_same_client(&pending.sender)).count();
        let finish_time = Instant::now() + pending.sender.sampling_time() * (queued as u32 + 1);
        jobs.push(Job { pending: Arc::clone(pending), finish_time, task });
        self.shared.1.notify_one();
    }
}

impl Drop for BackgroundSampler {
    fn drop(&mut self) {
        self.shared.0.lock().is_closed = true;
        self.shared.1.notify_all();
    }
}

fn work((queue, changed): &(Mutex<Queue>, Condvar), cores: usize) {
    // The engine's threads have priority. They are idle while a step waits for these jobs.
    lower_thread_priority();
    let mut guard = queue.lock();
    while !guard.is_closed {
        let Some(Job { pending, task, .. }) = guard.next_job(cores) else {
            changed.wait(&mut guard);
            continue;
        };
        drop(guard);
        let is_mask = task.is_mask();
        task.run(&pending);
        guard = queue.lock();
        let own = guard.running.iter().position(|job| job.is_mask == is_mask && Arc::ptr_eq(&job.pending, &pending));
        guard.running.swap_remove(own.expect("a running job is listed"));
        // Another thread may be waiting for a job that could not run until this one finished.
        changed.notify_one();
    }
}
