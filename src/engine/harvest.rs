//! Turns a step's rows of logits into scores and tokens.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};

use super::choice::Choice;
use super::recorder::Recorder;
use super::request::{Failure, Update};
use super::scheduler::Share;
use super::sequence::Sequence;
use super::speculation::Synthetic;
use super::stream::Stream;
use crate::backend::cpu::Pool;
use crate::backend::{Needs, Query, Row};
use crate::model::Model;
use crate::sampling::Scores;

pub fn contain_panic<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| anyhow!("an internal error, which the server's log describes"))
}

/// What a share's rows gave.
#[derive(Default)]
pub struct Harvest {
    pub scores: Vec<Scores>,
    /// A list for each choice, if the share reached the sequence's end. Only drafts make one longer than 1.
    pub updates: Vec<Vec<Update>>,
    pub failure: Option<Failure>,
}

impl Harvest {
    /// The end of the positions that stand: those of the sequence, and those of the drafts that were followed.
    pub fn end(&self, share: &Share, drafts: usize) -> usize {
        share.positions.end - drafts + self.updates.first().map_or(0, |updates| updates.len().saturating_sub(1))
    }
}

enum Work<'a> {
    /// The next token is in the prompt.
    Score { token: u32, count: usize },
    /// Each draft adds a row, which counts if the token before it was that draft.
    Choose(&'a mut Choice, &'a [u32]),
}

struct Task<'a> {
    share: usize,
    /// Among the plan's wanted rows.
    first_row: usize,
    work: Work<'a>,
}

impl Task<'_> {
    fn rows(&self) -> usize {
        if let Work::Choose(_, drafts) = self.work { 1 + drafts.len() } else { 1 }
    }

    fn needs(&self, ahead: usize) -> Needs {
        match &self.work {
            Work::Score { token, .. } => Needs { named: vec![*token], ..Needs::default() },
            Work::Choose(choice, _) => choice.needs(ahead),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Harvester<'a> {
    pub pool: &'a Pool,
    pub recorder: &'a Recorder,
    pub synthetic: Option<&'a Synthetic>,
}

impl Harvester<'_> {
    pub fn run(
        self,
        model: &mut dyn Model,
        sequences: &mut [Sequence<Stream>],
        shares: &[Share],
    ) -> Result<Vec<Harvest>> {
        let mut tasks = tasks(sequences, shares).into_iter().peekable();
        let mut harvests: Vec<Harvest> = shares.iter().map(|_| Harvest::default()).collect();
        while tasks.peek().is_some() {
            let (mut batch, mut queries) = (Vec::new(), Vec::new());
            while let Some(task) = tasks.next_if(|task| queries.len() + task.rows() <= model.max_queries()) {
                let needs = |ahead| if model.prepares_rows() { task.needs(ahead) } else { Needs::default() };
                let start = queries.len();
                queries
                    .extend((0..task.rows()).map(|ahead| Query { row: task.first_row + ahead, needs: needs(ahead) }));
                batch.push((task, start..queries.len()));
            }
            let rows = model.collect(queries)?;
            for (share, more) in self.pool.map(batch, |(task, own)| (task.share, self.work(task.work, &rows[own]))) {
                let harvest = &mut harvests[share];
                harvest.scores.extend(more.scores);
                harvest.updates.extend(more.updates);
                harvest.failure = more.failure.or(harvest.failure.take());
            }
        }
        Ok(harvests)
    }

    fn work(self, work: Work, rows: &[Row]) -> Harvest {
        let mut harvest = Harvest::default();
        let outcome = match work {
            Work::Score { token, count } => guard(rows[0], || Ok(Scores::of_known_token(rows[0], token, count)?))
                .map(|scores| harvest.scores.push(scores)),
            Work::Choose(choice, drafts) => self.verify(choice, drafts, rows, harvest.updates.push_mut(Vec::new())),
        };
        Harvest { failure: outcome.err(), ..harvest }
    }

    /// Chooses each position as it would be chosen anyway, until a token differs from its draft.
    fn verify(
        self,
        choice: &mut Choice,
        drafts: &[u32],
        rows: &[Row],
        updates: &mut Vec<Update>,
    ) -> Result<(), Failure> {
        for (index, &row) in rows.iter().enumerate() {
            let draft = drafts.get(index).copied();
            let forced = draft.filter(|_| self.synthetic.is_some_and(|coin| coin.accepts(index, &choice.sampler)));
            let update = updates.push_mut(guard(row, || choice.advance(row, forced, self.recorder))?);
            let expected = if self.synthetic.is_some() { forced } else { draft };
            update.accepted_drafts = usize::from(update.token.as_ref().is_some_and(|token| Some(token.id) == expected));
            if update.accepted_drafts == 0 || update.finish.is_some() {
                update.rejected_drafts = drafts.len() - index - update.accepted_drafts;
                break;
            }
        }
        Ok(())
    }
}

/// Makes a panic, or a failed download of the row, the failure of one request.
fn guard<T>(row: Row, work: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    let outcome = contain_panic(work);
    match row.fault() {
        Some(fault) => Err(Failure::Internal(fault.into())),
        None => outcome.unwrap_or_else(|error| Err(Failure::Internal(error.to_string()))),
    }
}

fn tasks<'a>(sequences: &'a mut [Sequence<Stream>], shares: &[Share]) -> Vec<Task<'a>> {
    let (mut tasks, mut row) = (Vec::new(), 0);
    let mut sequences = sequences.iter_mut().enumerate();
    for (share, Share { index, wanted, .. }) in shares.iter().enumerate() {
        let (_, sequence) = sequences.find(|(at, _)| at == index).expect("shares are in queue order");
        let Sequence { tokens, drafts, state, .. } = sequence;
        let count = state.prompt_logprobs.unwrap_or(0);
        let known = tokens.iter().skip(wanted.start + 1).take(wanted.len());
        tasks.extend(known.zip(row..).map(|(&token, first_row)| Task {
            share,
            first_row,
            work: Work::Score { token, count },
        }));
        row += wanted.len();
        if wanted.end >= tokens.len() {
            let first_row = row - 1 - drafts.len();
            tasks.extend(state.choices.iter_mut().map(|choice| Task {
                share,
                first_row,
                work: Work::Choose(choice, drafts),
            }));
        }
    }
    tasks
}
