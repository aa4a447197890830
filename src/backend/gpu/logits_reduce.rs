//! Reduces rows of logits on the GPU, and downloads only the results.

use std::iter::zip;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};

use super::device::{Buffer, Device};
use super::ops::{Cost, Op, View};
use super::padding::{PADDING, pad_rows};
use super::queue::Queue;
use crate::backend::device_logits::{Contenders, DeviceLogits};
use crate::backend::{Candidate, LogitsHints, MAX_REQUESTED_IDS, Query};

pub const MAX_SHORTLIST: usize = 256;
const COMPUTE_MASS: u32 = 1;
const COMPUTE_CONTENDERS: u32 = 2;

/// What the kernel reads for one row. `requested` is an offset in the step's data.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ReduceQuery {
    row: u32,
    vocab_size: u32,
    flags: u32,
    inverse_temperature: f32,
    noise: [u32; 2],
    requested: u32,
    requested_count: u32,
}

/// What the kernel writes for one row. A contender that is missing has the id `PADDING`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ReduceResult {
    shortlist_len: u32,
    is_complete: u32,
    is_invalid: u32,
    max_logit: f32,
    mass: f32,
    weighted_gap: f32,
    tempered_mass: f32,
    noise_bound: f32,
    shortlist: [Candidate; MAX_SHORTLIST],
    contenders: [Candidate; 32],
    requested: [f32; MAX_REQUESTED_IDS],
}

pub const RESULT_BYTES: usize = size_of::<ReduceResult>();

pub struct LogitsReducer {
    on_device: Buffer,
    results: Vec<ReduceResult>,
}

impl LogitsReducer {
    pub fn new(device: &Arc<dyn Device>, queries: usize) -> Result<Self> {
        Ok(Self { on_device: Buffer::zeroed(device, queries * RESULT_BYTES)?, results: bytemuck::zeroed_vec(queries) })
    }

    /// Queues the reduction of the logits in `view`, waits for the whole queue, and returns one result for each query.
    pub fn reduce(&mut self, queue: &mut Queue, view: View, queries: &[Query]) -> Result<Vec<DeviceLogits>> {
        let results = self.results.get_mut(..queries.len()).context("too many rows are wanted at once")?;
        let mut packed = Vec::new();
        for Query { row, hints: LogitsHints { num_valid_ids, temperature, needs_mass, noise, requested_ids } } in
            queries
        {
            let is_in_bounds = *row < view.rows
                && *num_valid_ids <= view.width
                && requested_ids.iter().all(|&id| (id as usize) < view.width);
            ensure!(is_in_bounds && requested_ids.len() <= MAX_REQUESTED_IDS, "a query is outside the logits");
            packed.push(ReduceQuery {
                row: *row as u32,
                vocab_size: *num_valid_ids as u32,
                flags: if *needs_mass { COMPUTE_MASS } else { 0 } | noise.map_or(0, |_| COMPUTE_CONTENDERS),
                inverse_temperature: (*temperature as f32).recip(),
                noise: bytemuck::cast(noise.map_or(0, |noise| noise.key())),
                requested: queue.append(requested_ids)?,
                requested_count: requested_ids.len() as u32,
            });
        }
        let count = pad_rows(queries.len());
        let packed = queue.array(&packed, count, ReduceQuery { row: PADDING, ..Zeroable::zeroed() })?;
        let op = Op::ReduceLogits {
            logits: view,
            queries: packed,
            count,
            data: queue.data(),
            results: self.on_device.start(),
        };
        // SAFETY: the rows and ids were checked, and there is room for the result of every query but the padding.
        unsafe { queue.push(op, Cost::bytes(view.bytes())) };
        queue.submit(Some((&self.on_device, size_of_val(results))))?;
        queue.wait(results)?;
        tracing::trace!(bytes = size_of_val(results), rows = queries.len(), "downloaded shortlists");
        Ok(results.iter().zip(queries).map(|(result, query)| result.decode(query, view.width)).collect())
    }
}

impl ReduceResult {
    fn decode(&self, Query { row, hints }: &Query, width: usize) -> DeviceLogits {
        let is_invalid = self.is_invalid != 0;
        // An invalid row gets an empty shortlist, because NaN cannot be ranked.
        let mut shortlist =
            self.shortlist.get(..self.shortlist_len as usize).filter(|_| !is_invalid).unwrap_or_default().to_vec();
        shortlist.sort_unstable_by(Candidate::rank);
        let contenders = hints.noise.filter(|_| !is_invalid).map(|_| Contenders {
            candidates: self.contenders.into_iter().filter(|candidate| candidate.id != PADDING).collect(),
            origin: self.max_logit,
            bound: self.noise_bound,
        });
        DeviceLogits {
            row: *row,
            width,
            is_invalid,
            is_complete: self.is_complete != 0 && self.shortlist_len as usize <= MAX_SHORTLIST,
            shortlist,
            max_logit: self.max_logit,
            exp_sums: (self.mass.into(), self.weighted_gap.into()),
            temperature: hints.temperature,
            tempered_mass: hints.needs_mass.then_some(self.tempered_mass.into()),
            contenders,
            requested: zip(&hints.requested_ids, self.requested).map(|(&id, logit)| Candidate { id, logit }).collect(),
            downloaded: Default::default(),
        }
    }
}
