//! Drafts with the target model's own multi-token prediction (MTP) head.
//!
//! The head's keys and values are one more layer in the target's pages, so prefix cache hits and forks cover them. The
//! head's position t is computed from token t + 1, so the last slot of a shared page may come from another
//! continuation. That can only cause a rejected draft.

use anyhow::Result;

use super::drafter::{DraftInput, Drafter, sample_drafts};
use crate::backend::{PAGE_TOKENS, Plan};
use crate::model::ModelRunner;

pub struct Mtp {
    pub cost: f64,
}

impl Drafter for Mtp {
    fn draft(&mut self, target: &mut dyn ModelRunner, inputs: &[DraftInput]) -> Result<Vec<Vec<u32>>> {
        let mut drafts = vec![Vec::new(); inputs.len()];
        // The head computes every position into its cache, whether or not drafts are wanted now.
        let (mut plan, mut hidden_rows, mut active) = (Plan::default(), Vec::new(), Vec::new());
        for (index, DraftInput { sampler, computed, first_row, page_tables, max_drafts, .. }) in
            inputs.iter().enumerate()
        {
            let next_tokens = &sampler.tokens()[computed.start + 1..sampler.tokens().len().min(computed.end + 1)];
            if !next_tokens.is_empty() {
                plan.push_span(next_tokens, computed.start, page_tables, usize::from(*max_drafts > 0));
                hidden_rows.extend(*first_row as u32..(first_row + next_tokens.len()) as u32);
                active.extend((*max_drafts > 0).then_some(index));
            }
        }
        while !plan.tokens.is_empty() {
            target.submit_to_mtp(&plan, &hidden_rows)?;
            let samplers: Vec<_> = active.iter().map(|&index| (inputs[index].sampler, drafts[index].len())).collect();
            (plan, hidden_rows) = Default::default();
            for ((index, token), row) in
                std::mem::take(&mut active).into_iter().zip(sample_drafts(target, usize::MAX, &samplers)?).zip(0..)
            {
                let DraftInput { computed, page_tables, max_drafts, .. } = &inputs[index];
                let position = computed.end + drafts[index].len();
                drafts[index].push(token);
                if drafts[index].len() < *max_drafts
                    && page_tables.iter().all(|table| position < table.end() * PAGE_TOKENS)
                {
                    plan.push_span(&[token], position, page_tables, 1);
                    hidden_rows.push(row);
                    active.push(index);
                }
            }
        }
        Ok(drafts)
    }

    fn cost(&self) -> f64 {
        self.cost
    }

    fn shares_pages(&self) -> bool {
        true
    }
}
