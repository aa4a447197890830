//! What all methods of drafting have in common.

use std::ops::Range;

use anyhow::Result;
use rustc_hash::FxHashSet;

use crate::backend::{Capacity, LogitsHints, LogitsRow, PageId, Query};
use crate::engine::panics::catch_panic;
use crate::model::ModelRunner;
use crate::sampling::Sampler;

/// A sequence that took part in the step.
pub struct DraftInput<'a> {
    pub sequence_id: u64,
    /// Its tokens include those that the step chose.
    pub sampler: &'a Sampler,
    /// The positions that the step computed and that stand.
    pub computed: Range<usize>,
    /// Where they start among the plan's rows.
    pub first_row: usize,
    pub pages: &'a [PageId],
    /// The most drafts that are wanted.
    pub count: usize,
}

pub trait Drafter: Send {
    /// Guesses how each subject goes on. `target` has just run the step.
    fn draft(&mut self, target: &mut dyn ModelRunner, inputs: &[DraftInput]) -> Result<Vec<Vec<u32>>>;

    /// The time of one round of drafts, as a share of the target's step.
    fn cost(&self) -> f64 {
        0.0
    }

    /// Whether it keeps its cache in the target's pages.
    fn shares_pages(&self) -> bool {
        false
    }

    /// Its own model, whose memory the engine manages.
    fn model(&mut self) -> Option<&mut Box<dyn ModelRunner>> {
        None
    }

    /// Frees what it holds for other sequences than those with these serial numbers.
    fn retain(&mut self, _: &FxHashSet<u64>) {}

    /// Forgets what its cache holds.
    fn reset(&mut self, _: Capacity) {}
}

/// A guess from each row that `model` was asked for. Each sampler comes with the drafts that it has already.
pub fn sample_drafts(model: &mut dyn ModelRunner, samplers: &[(&Sampler, usize)]) -> Result<Vec<u32>> {
    let (mut guesses, prepares_rows) = (Vec::new(), model.prepares_rows());
    for batch in samplers.chunks(model.max_queries()) {
        let needs = |&(sampler, ahead): &(&Sampler, _)| {
            if prepares_rows { sampler.needs(ahead) } else { LogitsHints::default() }
        };
        let queries = batch.iter().map(needs).zip(guesses.len()..).map(|(needs, row)| Query { row, needs });
        let rows = model.compute_logits(queries.collect())?;
        // A broken row costs only a wrong guess.
        let guess =
            |(row, &(sampler, ahead)): (LogitsRow, &(&Sampler, _))| catch_panic(|| sampler.guess(row, ahead)).ok()?;
        guesses.extend(rows.into_iter().zip(batch).map(guess).map(Option::unwrap_or_default));
    }
    Ok(guesses)
}
