//! Pools the hidden states of a step's sequences for embeddings and classifiers. Their rows never reach the LM head.

use std::sync::Arc;

use anyhow::Result;

use super::output::{EngineError, FinishReason, TokenOutput};
use super::scheduler::ScheduledSequence;
use super::sequence::Sequence;
use super::sequence_state::{SequenceOutput, SequenceState};
use crate::backend::ThreadPool;
use crate::model::ModelRunner;

/// Adds the step's hidden states to the sequences' poolers, and sets the result of each prompt that is now complete.
pub fn pool_batch(
    model: &mut dyn ModelRunner,
    pool: &ThreadPool,
    sequences: &mut [Sequence<SequenceState>],
    batch: &[ScheduledSequence],
    weight_version: &Arc<str>,
    results: &mut [SequenceOutput],
) -> Result<()> {
    let (mut rows, mut next_row) = (Vec::new(), 0);
    for scheduled in batch {
        let own = next_row..next_row + scheduled.logits_positions.len();
        next_row = own.end;
        rows.extend(own.filter(|_| sequences[scheduled.index].state.pooler.is_some()));
    }
    if rows.is_empty() {
        return Ok(());
    }
    let values = model.hidden_states(&rows)?;
    let (mut hidden_states, mut complete) = (values.chunks(values.len() / rows.len()), Vec::new());
    for (scheduled, result) in batch.iter().zip(results) {
        let Sequence { tokens, state, .. } = &mut sequences[scheduled.index];
        let Some(pooler) = &mut state.pooler else { continue };
        scheduled.logits_positions.clone().zip(&mut hidden_states).for_each(|(at, hidden)| pooler.add(at, hidden));
        if let Some(pooler) = state.pooler.take_if(|_| scheduled.positions.end == tokens.len()) {
            let adapted = state.sender.request.options.adapter.as_ref().and_then(|adapter| adapter.projection.clone());
            complete.push((pooler, adapted.unwrap_or_else(|| model.projection()), state.choices[0].index, result));
        }
    }
    pool.map(complete, |(pooler, projection, choice, result)| {
        let mut pooled = projection.apply(pooler.finish());
        pooled.shrink_to_fit();
        if !pooled.iter().all(|value| value.is_finite()) {
            result.error = Some(EngineError::Internal("the model's hidden states are not finite".into()));
        }
        let output = TokenOutput { choice, pooled, finish: Some(FinishReason::End), ..TokenOutput::default() };
        result.outputs.extend(result.error.is_none().then(|| vec![output]));
        result.weight_version = Arc::clone(weight_version);
    });
    Ok(())
}
