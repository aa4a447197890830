//! The thread pool for all parallel computation. Workers spin between the operations of a step, and sleep when the
//! server is idle.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::disjoint_slice::Disjoint;

/// How long a worker spins before it sleeps. This is longer than the gaps within a step and between steps.
const SPIN_TIME: Duration = Duration::from_millis(2);

/// A counter on its own cache line, to avoid false sharing.
#[derive(Default)]
#[repr(align(128))]
struct PaddedCounter(AtomicUsize);

/// The function that every thread calls with its own index.
struct Job<'a>(&'a (dyn Fn(usize) + Sync));

#[derive(Default)]
struct Shared {
    /// Incremented for each job, so that workers notice a new one.
    epoch: PaddedCounter,
    /// The number of workers that may be using `job`.
    active_workers: PaddedCounter,
    /// The current job, or null between jobs.
    job: AtomicPtr<Job<'static>>,
    worker_panicked: AtomicBool,
    is_shutting_down: AtomicBool,
}

pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The next task in each thread's partition. The lock also ensures that only one job runs at a time.
    cursors: Mutex<Vec<PaddedCounter>>,
}

impl ThreadPool {
    /// `threads` includes the calling thread, which also runs tasks.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let cursors = Mutex::new((0..threads).map(|_| PaddedCounter::default()).collect());
        let mut pool = Self { shared: Arc::default(), workers: Vec::new(), cursors };
        for number in 1..threads {
            let shared = Arc::clone(&pool.shared);
            pool.workers
                .push(thread::Builder::new().name(format!("worker-{number}")).spawn(move || shared.work(number))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task` once for each index below `tasks`. A task must not use the pool.
    ///
    /// Each thread first runs a contiguous partition of the tasks, so that it reads memory sequentially, and then
    /// steals tasks from the other partitions.
    pub fn run(&self, tasks: usize, task: impl Fn(usize) + Sync) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(task);
        }
        let threads = self.threads();
        let cursors = self.cursors.lock().unwrap_or_else(PoisonError::into_inner);
        let partition_start = |thread: usize| thread * tasks / threads;
        cursors.iter().enumerate().for_each(|(thread, cursor)| cursor.0.store(partition_start(thread), Relaxed));
        self.broadcast(&|thread| {
            for owner in (thread..threads).chain(0..thread) {
                let claims = std::iter::repeat_with(|| cursors[owner].0.fetch_add(1, Relaxed));
                claims.take_while(|&number| number < partition_start(owner + 1)).for_each(&task);
            }
        });
    }

    /// Calls `task` with the index and the contents of each chunk of `items`.
    pub fn for_each_chunk<T: Send>(&self, items: &mut [T], size: usize, task: impl Fn(usize, &mut [T]) + Sync) {
        let length = items.len();
        let items = Disjoint::new(items);
        self.run(length.div_ceil(size), |chunk| {
            // SAFETY: chunks do not overlap, and `run` passes each index once.
            task(chunk, unsafe { items.slice(chunk * size..length.min((chunk + 1) * size)) });
        });
    }

    pub fn map<T: Send, U: Send>(&self, items: Vec<T>, task: impl Fn(T) -> U + Sync) -> Vec<U> {
        let mut slots: Vec<_> = items.into_iter().map(|item| (Some(item), None)).collect();
        self.for_each_chunk(&mut slots, 1, |_, slot| slot[0].1 = slot[0].0.take().map(&task));
        slots.into_iter().filter_map(|(_, output)| output).collect()
    }

    /// Runs `work` on this thread and on every worker that joins before it returns. A worker that the OS has
    /// descheduled before it joined is not waited for.
    fn broadcast(&self, work: &(dyn Fn(usize) + Sync)) {
        let job = Job(work);
        let shared = &self.shared;
        shared.job.store((&raw const job).cast_mut().cast(), SeqCst);
        self.wake_workers();
        let outcome = catch_unwind(AssertUnwindSafe(|| work(0)));
        shared.job.store(std::ptr::null_mut(), SeqCst);
        while !spin_until(|| shared.active_workers.0.load(SeqCst) == 0) {}
        let worker_panicked = shared.worker_panicked.swap(false, Relaxed);
        if let Err(panic) = outcome {
            resume_unwind(panic);
        }
        assert!(!worker_panicked, "a task panicked on a worker thread");
    }

    fn wake_workers(&self) {
        self.shared.epoch.0.fetch_add(1, SeqCst);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.is_shutting_down.store(true, SeqCst);
        self.wake_workers();
        for worker in self.workers.drain(..) {
            // Workers catch their tasks' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn work(&self, number: usize) {
        let mut seen = 0;
        while !self.is_shutting_down.load(SeqCst) {
            let idle_since = Instant::now();
            while !spin_until(|| self.epoch.0.load(SeqCst) != seen || self.is_shutting_down.load(Relaxed)) {
                if idle_since.elapsed() > SPIN_TIME {
                    thread::park();
                }
            }
            seen = self.epoch.0.load(SeqCst);
            self.active_workers.0.fetch_add(1, SeqCst);
            // SAFETY: `broadcast` clears the pointer and then waits for `active_workers` to reach 0 before it drops the
            // job.
            if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() }
                && catch_unwind(AssertUnwindSafe(|| job.0(number))).is_err()
            {
                self.worker_panicked.store(true, Relaxed);
            }
            self.active_workers.0.fetch_sub(1, SeqCst);
        }
    }
}

/// Spins for a few microseconds until `done` holds. If it still does not, yields the core and returns false.
fn spin_until(done: impl Fn() -> bool) -> bool {
    for _ in 0..512 {
        if done() {
            return true;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once() {
        for threads in [1, 2, 5] {
            let pool = ThreadPool::new(threads).unwrap();
            for tasks in (0..200).chain([1000]) {
                let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                pool.run(tasks, |task| _ = counts[task].fetch_add(1, Relaxed));
                assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_stays_usable() {
        let pool = ThreadPool::new(3).unwrap();
        for failing in 0..30 {
            assert!(catch_unwind(AssertUnwindSafe(|| pool.run(30, |task| assert_ne!(task, failing)))).is_err());
        }
        assert_eq!(pool.map(vec![1, 2, 3], |number| number * 2), [2, 4, 6]);
    }
}
