//! The interface that all drafting methods implement.

use std::ops::Range;

use anyhow::Result;
use rustc_hash::FxHashSet;

use crate::backend::{Capacity, LogitsHints, LogitsRow, PageTable, Query};
use crate::engine::panics::catch_panic;
use crate::model::ModelRunner;
use crate::sampling::Sampler;

/// A sequence that was computed in this step.
pub struct DraftInput<'a> {
    pub sequence_id: u64,
    /// The sampler's tokens include those that this step sampled.
    pub sampler: &'a Sampler,
    /// The positions that this step computed, without rejected drafts.
    pub computed: Range<usize>,
    /// The index of the first of these positions among the plan's rows.
    pub first_row: usize,
    pub page_tables: &'a [PageTable],
    /// The maximum number of draft tokens.
    pub max_drafts: usize,
}

pub trait Drafter: Send {
    /// Returns the draft tokens for each input. `target` has just run the step.
    fn draft(&mut self, target: &mut dyn ModelRunner, inputs: &[DraftInput]) -> Result<Vec<Vec<u32>>>;

    /// The time to draft one token for all sequences, as a fraction of a step of the target model.
    fn cost(&self) -> f64 {
        0.0
    }

    /// Whether the drafter keeps its keys and values in the target's pages.
    fn shares_pages(&self) -> bool {
        false
    }

    /// The drafter's own model, if it has one. The engine manages that model's memory.
    fn model(&mut self) -> Option<&mut Box<dyn ModelRunner>> {
        None
    }

    /// Frees the cache of all sequences except those with these ids.
    fn retain(&mut self, _: &FxHashSet<u64>) {}

    /// Empties the drafter's cache.
    fn reset(&mut self, _: Capacity) {}
}

/// Samples one draft token from each row of logits of the model's last plan. Each sampler is paired with the number of
/// drafts that its sequence has already. No id from `width` on is drafted, since a draft model's rows may be shorter
/// than the target's.
pub fn sample_drafts(model: &mut dyn ModelRunner, width: usize, samplers: &[(&Sampler, usize)]) -> Result<Vec<u32>> {
    let (mut draft_tokens, uses_logits_hints) = (Vec::new(), model.uses_logits_hints());
    for batch in samplers.chunks(model.max_logits_rows()) {
        let hints = |&(sampler, ahead): &(&Sampler, _)| {
            if uses_logits_hints { sampler.hints(ahead).below(width) } else { LogitsHints::default() }
        };
        let queries = batch.iter().map(hints).zip(draft_tokens.len()..).map(|(hints, row)| Query { row, hints });
        let rows = model.compute_logits(queries.collect())?;
        // If sampling fails, token 0 is drafted, which costs only a rejection.
        let sample = |(row, &(sampler, ahead)): (LogitsRow, &(&Sampler, _))| {
            catch_panic(|| sampler.sample_draft(row, width, ahead)).ok()?
        };
        draft_tokens.extend(rows.into_iter().zip(batch).map(sample).map(Option::unwrap_or_default));
    }
    Ok(draft_tokens)
}
