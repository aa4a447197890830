//! Test-compiles each new grammar in a child process, under limits on CPU time and memory.
//!
//! llguidance's compiler cannot be interrupted, and some small grammars need minutes, gigabytes or a very deep stack. A
//! child process can be killed, so the server itself compiles only the grammars that stayed within the limits there.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use serde::{Deserialize, Serialize};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::token_env::token_environment;
use super::{CompileError, Lane};
use crate::backend::allocator;
use crate::budget::{self, Account};
use crate::fields::Limit;

/// The hidden subcommand that calls [`run_sandbox`].
pub const SANDBOX_COMMAND: &str = "try-grammar";
/// Nearly all grammars compile within this CPU time. Only the others compete for the slow lane's permits.
const QUICK_TIMEOUT: Duration = Duration::from_millis(250);
const QUICK_PERMITS: usize = 4;
const SLOW_PERMITS: usize = 1;
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// If the child has not got its CPU time in this many times as long, the request is told to try again.
const MAX_SLOWDOWN: u32 = 40;
/// SIGABRT and SIGSEGV, with which a failed allocation and a stack overflow end the child. The kernel uses another
/// signal when the whole machine is out of memory.
const MEMORY_SIGNALS: [i32; 2] = [6, 11];

/// What the child process reads from its standard input.
#[derive(Serialize, Deserialize)]
struct Input {
    lark: String,
    /// The ids and bytes of the special tokens, which a grammar can name. Compiling does not depend on the bytes of
    /// other tokens.
    special_tokens: Vec<(usize, Vec<u8>)>,
    vocab_size: usize,
    heap_bytes: usize,
    stack_bytes: usize,
    /// The limit on CPU time.
    timeout: Duration,
}

/// The child process's main function. It succeeds if compiling ends within the limits, even if the grammar is invalid.
pub fn run_sandbox() -> Result<()> {
    rlimit::Resource::CORE.set(0, 0)?;
    let input: Input = serde_json::from_reader(std::io::stdin().lock())?;
    let mut token_bytes = vec![Vec::new(); input.vocab_size];
    input.special_tokens.into_iter().for_each(|(id, bytes)| token_bytes[id] = bytes);
    let mut factory = ParserFactory::new(&token_environment(&token_bytes), Default::default(), &[])?;
    factory.quiet();
    // The server normally kills this process sooner. The limit covers the case that the server has died.
    let seconds = (2 * input.timeout.as_secs() + 2).min(rlimit::Resource::CPU.get_hard()?);
    rlimit::Resource::CPU.set(seconds, seconds)?;
    let compiler = std::thread::Builder::new().stack_size(input.stack_bytes).spawn(move || {
        allocator::limit_thread(input.heap_bytes);
        let _outcome = factory.create_parser(TopLevelGrammar::from_lark(input.lark));
    })?;
    // A panic is within the limits too, and the server catches its own.
    let _ = compiler.join();
    Ok(())
}

enum Verdict {
    Passed,
    OutOfMemory,
    TimedOut,
}

pub struct Sandbox {
    program: PathBuf,
    special_tokens: Vec<(usize, Vec<u8>)>,
    vocab_size: usize,
    quick: Semaphore,
    slow: Semaphore,
}

impl Sandbox {
    pub fn new(special_tokens: Vec<(usize, Vec<u8>)>, vocab_size: usize) -> Result<Self> {
        // On Linux, this link works even after an upgrade has replaced the executable.
        let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
        let (quick, slow) = (Semaphore::new(QUICK_PERMITS), Semaphore::new(SLOW_PERMITS));
        Ok(Self { program, special_tokens, vocab_size, quick, slow })
    }

    fn semaphore(&self, lane: Lane) -> &Semaphore {
        if lane == Lane::Quick { &self.quick } else { &self.slow }
    }

    pub async fn wait_for(&self, lane: Lane) -> SemaphorePermit<'_> {
        self.semaphore(lane).acquire().await.expect("the semaphore is never closed")
    }

    /// Test-compiles `lark` with growing shares of the request's memory budget, and calls `compile` with the stack size
    /// of the first run that passes.
    ///
    /// `held` is the lane in which the caller holds a permit. If another permit is needed and none is free, this
    /// function returns [`CompileError::Busy`] instead of waiting.
    pub fn run<T>(
        &self,
        lark: &str,
        seconds: Limit,
        held: Option<Lane>,
        compile: impl FnOnce(usize) -> Result<T, CompileError>,
    ) -> Result<T, CompileError> {
        let too_complex = |cause: String| Err(CompileError::Invalid(format!("the grammar is too complex: {cause}")));
        let account = budget::current_account();
        let max_bytes = (account.limit() / 4 * 3).min(2 << 30);
        let (mut bytes, mut lane) = (max_bytes / 16, held.unwrap_or(Lane::Quick));
        while bytes <= max_bytes {
            let permit = (held < Some(lane)).then(|| self.semaphore(lane).try_acquire()).transpose();
            let _permit = permit.map_err(|_| CompileError::Busy(lane))?;
            let (_reservation, stack_bytes) = (account.reserve(bytes)?, bytes / 4);
            let input = Input {
                lark: lark.into(),
                special_tokens: self.special_tokens.clone(),
                vocab_size: self.vocab_size,
                heap_bytes: bytes - stack_bytes,
                stack_bytes,
                timeout: if lane == Lane::Quick { QUICK_TIMEOUT } else { seconds.seconds() },
            };
            match self.try_once(&input, &account)? {
                Verdict::Passed => return compile(stack_bytes),
                Verdict::TimedOut if lane == Lane::Slow => return too_complex(format!("it went past {seconds}")),
                Verdict::TimedOut => {}
                Verdict::OutOfMemory => bytes *= 4,
            }
            lane = Lane::Slow;
        }
        too_complex(budget::BudgetError::TooLarge(account.limit() >> 20).to_string())
    }

    fn try_once(&self, input: &Input, account: &Account) -> Result<Verdict, CompileError> {
        let mut command = Command::new(&self.program);
        command.arg(SANDBOX_COMMAND).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let spawned = command.spawn();
        let mut child = spawned.map_err(|error| CompileError::not_started("the process that tries grammars", error))?;
        let outcome = watch(&mut child, input, account);
        // Both calls can fail only if the child has been reaped already.
        let _ = (child.kill(), child.wait());
        outcome
    }
}

/// Waits until the child ends or has used its CPU time. How long it had to wait for a core says nothing of the grammar.
fn watch(child: &mut Child, input: &Input, account: &Account) -> Result<Verdict, CompileError> {
    let bytes = serde_json::to_vec(input).context("cannot write the grammar")?;
    // This fails only if the child has ended, and then its status tells why.
    let _ = child.stdin.take().context("the child has no input")?.write_all(&bytes);
    let (start, mut next_check) = (Instant::now(), input.timeout);
    loop {
        account.check_open()?;
        if let Some(status) = child.try_wait().context("cannot wait for the process that tries grammars")? {
            return match status.signal() {
                _ if status.success() => Ok(Verdict::Passed),
                Some(signal) if MEMORY_SIGNALS.contains(&signal) => Ok(Verdict::OutOfMemory),
                _ => Err(CompileError::Overloaded(format!("the process that tries it ended with {status}"))),
            };
        }
        let waited = start.elapsed();
        if waited >= next_check {
            let used = cpu_time(child.id()).unwrap_or(waited);
            if used >= input.timeout {
                return Ok(Verdict::TimedOut);
            } else if waited > input.timeout * MAX_SLOWDOWN {
                return Err(CompileError::Overloaded("the process that tries it gets too little CPU time".into()));
            }
            next_check = waited + (input.timeout - used).max(10 * POLL_INTERVAL);
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

fn cpu_time(id: u32) -> Option<Duration> {
    let (mut system, id) = (System::new(), Pid::from_u32(id));
    let only_cpu = ProcessRefreshKind::nothing().with_cpu().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, only_cpu);
    Some(Duration::from_millis(system.process(id)?.accumulated_cpu_time()))
}
