//! One step: plan, submit, collect, choose.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};

use super::choice::Choice;
use super::recorder::Recorder;
use super::request::{Failure, PromptReport, Request, Sink, Update};
use super::scheduler::{Scheduler, Sequence, Share};
use crate::backend::cpu::Pool;
use crate::backend::{Capacity, Needs, Plan, Query, Row};
use crate::model::Model;
use crate::sampling::Scores;

/// What the engine keeps with a sequence.
struct Stream {
    sink: Sink,
    /// All of a prompt's choices until their first token, then one, and none once it has finished.
    choices: Vec<Choice>,
    prompt_logprobs: Option<usize>,
    /// Until they are reported, with the first token.
    prompt_scores: Option<Vec<Scores>>,
}

impl Stream {
    fn fail(&mut self, failure: Failure) {
        // A client that has left needs no answer.
        let _ = self.sink.send(Err(failure));
        self.choices.clear();
    }
}

/// What to do with a row of logits.
enum Task<'a> {
    /// The next token is in the prompt.
    Score {
        token: u32,
        count: usize,
    },
    Choose(&'a mut Choice),
}

/// What a share's rows gave.
#[derive(Default)]
struct Harvest {
    scores: Vec<Scores>,
    /// One for each choice, if the share reached the sequence's end.
    updates: Vec<Update>,
    failure: Option<Failure>,
}

enum Yield {
    Scores(Scores),
    Update(Box<Update>),
}

impl Task<'_> {
    fn needs(&self) -> Needs {
        match self {
            Task::Score { token, .. } => Needs { named: vec![*token], ..Needs::default() },
            Task::Choose(choice) => choice.needs(),
        }
    }

    fn run(self, row: Row, recorder: &Recorder) -> Result<Yield, Failure> {
        let outcome = contain_panic(|| match self {
            Task::Score { token, count } => Ok(Yield::Scores(Scores::of_known_token(row, token, count)?)),
            Task::Choose(choice) => choice.advance(row, recorder).map(|update| Yield::Update(update.into())),
        });
        match row.fault() {
            Some(fault) => Err(Failure::Internal(fault.into())),
            None => outcome.unwrap_or_else(|error| Err(Failure::Internal(error.to_string()))),
        }
    }
}

fn contain_panic<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| anyhow!("an internal error, which the server's log describes"))
}

pub struct Stepper {
    model: Box<dyn Model>,
    scheduler: Scheduler<Stream>,
    pool: Arc<Pool>,
    recorder: Arc<Recorder>,
}

impl Stepper {
    pub fn new(mut model: Box<dyn Model>, limits: Capacity, pool: Arc<Pool>, recorder: Arc<Recorder>) -> Result<Self> {
        // A first step makes the back end take all the memory that it will need.
        let ready = model.allocate_cache(limits).and_then(|()| try_tokens(model.as_mut(), limits.tokens.min(2)));
        ready.context("cannot run a first step; lower --kv-cache-tokens or --max-num-batched-tokens")?;
        Ok(Self { model, scheduler: Scheduler::new(limits), pool, recorder })
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    pub fn add(&mut self, request: Request, sink: &Sink) {
        for (index, prompt) in request.prompts.iter().enumerate() {
            let choices =
                (0..request.samples).map(|sample| Choice::new(&request, prompt, index * request.samples + sample));
            let stream = Stream {
                sink: sink.clone(),
                choices: choices.collect(),
                prompt_logprobs: request.prompt_logprobs,
                prompt_scores: Some(Vec::new()),
            };
            let first_wanted = if request.prompt_logprobs.is_some() { 0 } else { prompt.tokens.len() - 1 };
            let salt = request.cache_salt.clone();
            self.scheduler.add(Sequence::new(prompt.tokens.clone(), first_wanted, salt, request.priority, stream));
        }
    }

    /// Fails only if the device no longer works, and then every request has been told.
    pub fn step(&mut self) -> Result<()> {
        self.scheduler.retain(|stream| !stream.sink.is_closed());
        let preemptions = self.scheduler.preemptions();
        let (plan, shares) = self.scheduler.plan();
        if self.scheduler.preemptions() > preemptions {
            tracing::debug!(total = self.scheduler.preemptions(), "preempted a sequence for lack of cache");
        }
        if shares.is_empty() {
            return Ok(());
        }
        match contain_panic(|| self.compute(&plan, &shares)).flatten() {
            Ok(harvests) => {
                self.scheduler.commit(&shares);
                // From the back, since forks move the later sequences.
                shares.iter().zip(harvests).rev().for_each(|(share, harvest)| self.deliver(share.index, harvest));
            }
            Err(error) => self.recover(&shares, &error)?,
        }
        self.scheduler.retain(|stream| !stream.choices.is_empty());
        Ok(())
    }

    fn compute(&mut self, plan: &Plan, shares: &[Share]) -> Result<Vec<Harvest>> {
        self.model.submit(plan)?;
        let mut tasks = tasks(self.scheduler.sequences(), shares).into_iter();
        let mut harvests: Vec<Harvest> = shares.iter().map(|_| Harvest::default()).collect();
        while tasks.len() > 0 {
            let batch: Vec<_> = tasks.by_ref().take(self.model.max_queries()).collect();
            let needs = |task: &Task| if self.model.prepares_rows() { task.needs() } else { Needs::default() };
            let queries = batch.iter().map(|(_, row, task)| Query { row: *row, needs: needs(task) }).collect();
            let rows = self.model.collect(queries)?;
            let work = batch.into_iter().zip(rows).collect();
            for (share, outcome) in
                self.pool.map(work, |((share, _, task), row)| (share, task.run(row, &self.recorder)))
            {
                match outcome {
                    Ok(Yield::Scores(scores)) => harvests[share].scores.push(scores),
                    Ok(Yield::Update(update)) => harvests[share].updates.push(*update),
                    Err(failure) => harvests[share].failure = Some(failure),
                }
            }
        }
        Ok(harvests)
    }

    /// Sends the updates, and gives each choice that goes on a sequence of its own.
    fn deliver(&mut self, index: usize, Harvest { scores, updates, failure }: Harvest) {
        let Sequence { state: stream, cached_tokens, .. } = &mut self.scheduler.sequences()[index];
        if let Some(failure) = failure {
            return stream.fail(failure);
        }
        if let Some(prompt_scores) = &mut stream.prompt_scores {
            prompt_scores.extend(scores);
        }
        if updates.is_empty() {
            return;
        }
        let cached_tokens = cached_tokens.unwrap_or(0);
        let prompt = stream.prompt_scores.take().map(|scores| Arc::new(PromptReport { cached_tokens, scores }));
        let mut going_on = Vec::new();
        for (choice, update) in stream.choices.drain(..).zip(updates) {
            going_on.extend(update.token.as_ref().filter(|_| update.finish.is_none()).map(|token| (choice, token.id)));
            // A client that has left is noticed at the next step.
            let _ = stream.sink.send(Ok(Update { prompt: prompt.clone(), ..update }));
        }
        let mut going_on = going_on.into_iter();
        let Some((choice, token)) = going_on.next() else { return };
        stream.choices.push(choice);
        self.scheduler.sequences()[index].push(token);
        for (choice, token) in going_on.rev() {
            let sink = self.scheduler.sequences()[index].state.sink.clone();
            self.scheduler.fork(
                index,
                token,
                Stream { sink, choices: vec![choice], prompt_logprobs: None, prompt_scores: None },
            );
        }
    }

    /// Fails the step's requests, distrusts the cache, and tries one token to see whether the device still works.
    fn recover(&mut self, shares: &[Share], error: &anyhow::Error) -> Result<()> {
        tracing::error!("a step failed: {error:#}");
        let failure = Failure::Internal(format!("{error:#}"));
        shares.iter().for_each(|share| self.scheduler.sequences()[share.index].state.fail(failure.clone()));
        self.scheduler.forget_cache();
        let outcome = contain_panic(|| try_tokens(self.model.as_mut(), 1)).flatten();
        if outcome.is_err() {
            self.scheduler.sequences().iter_mut().for_each(|sequence| sequence.state.fail(failure.clone()));
        }
        outcome.context("the device no longer works")
    }
}

/// Runs a step on the first page, which nobody may hold.
fn try_tokens(model: &mut dyn Model, count: usize) -> Result<()> {
    let mut plan = Plan::default();
    plan.push_span(&vec![0; count], 0, &[0], 1);
    model.submit(&plan)?;
    model.collect(vec![Query::plain(0)]).map(drop)
}

/// Each task with its share and its row among the plan's wanted ones.
fn tasks<'a>(sequences: &'a mut [Sequence<Stream>], shares: &[Share]) -> Vec<(usize, usize, Task<'a>)> {
    let (mut tasks, mut first_row) = (Vec::new(), 0);
    let mut sequences = sequences.iter_mut().enumerate();
    for (number, Share { index, wanted, .. }) in shares.iter().enumerate() {
        let (_, sequence) = sequences.find(|(at, _)| at == index).expect("shares are in queue order");
        let count = sequence.state.prompt_logprobs.unwrap_or(0);
        let known = sequence.tokens().iter().skip(wanted.start + 1).take(wanted.len());
        tasks.extend(known.zip(first_row..).map(|(&token, row)| (number, row, Task::Score { token, count })));
        first_row += wanted.len();
        if wanted.end == sequence.tokens().len() {
            tasks.extend(sequence.state.choices.iter_mut().map(|choice| (number, first_row - 1, Task::Choose(choice))));
        }
    }
    tasks
}
