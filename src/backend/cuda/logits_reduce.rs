//! Reduces rows of logits on the GPU, and downloads only the results.

use std::iter::zip;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};

use super::activations::{PADDING, View, pad_rows};
use super::gpu::{Buffer, Gpu, Kernel, Pinned};
use super::queue::Queue;
use crate::backend::device_logits::{Contenders, DeviceLogits};
use crate::backend::{Candidate, LogitsHints, MAX_REQUESTED_IDS, Query};

pub const MAX_SHORTLIST: usize = 256;
const COMPUTE_MASS: u32 = 1;
const COMPUTE_CONTENDERS: u32 = 2;

/// Mirrors `ReduceQuery` in `kernels/logits_reduce.cu`.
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

/// Mirrors `ReduceResult` in `kernels/logits_reduce.cu`.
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

/// The kernel's block size: one thread for each logit, up to 1024. It is never below the kernel's `THRESHOLD_RANK`.
fn threads(width: usize) -> usize {
    width.next_multiple_of(32).clamp(192, 1024)
}

pub struct LogitsReducer {
    device: Buffer,
    host: Pinned<ReduceResult>,
}

impl LogitsReducer {
    pub fn new(gpu: &Arc<Gpu>, queries: usize) -> Result<Self> {
        let device = Buffer::zeroed(gpu, queries * size_of::<ReduceResult>())?;
        Ok(Self { device, host: Pinned::zeroed(gpu, queries)? })
    }

    /// Queues the reduction of the logits in `view`, runs the whole queue, and downloads one result for each query.
    pub fn reduce(&mut self, queue: &mut Queue, view: View, queries: &[Query]) -> Result<Vec<DeviceLogits>> {
        let results = self.host.as_mut_slice().get_mut(..queries.len()).context("too many rows are wanted at once")?;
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
                requested: queue.list(requested_ids)?,
                requested_count: requested_ids.len() as u32,
            });
        }
        let blocks = pad_rows(queries.len());
        let packed = queue.array(&packed, blocks, ReduceQuery { row: PADDING, ..Zeroable::zeroed() })?;
        let arguments =
            [view.address, view.width as u64, view.stride() as u64, packed, queue.lists(), self.device.address];
        // SAFETY: the rows and ids were checked, and `device` has room for the result of every query but the padding.
        unsafe { queue.launch(Kernel::ReduceLogits, [blocks, 1], threads(view.width), &arguments) };
        queue.run(|| self.device.read(0, results))?;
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
            candidates: (self.contenders.into_iter().take(threads(width) / 32))
                .filter(|candidate| candidate.id != PADDING)
                .collect(),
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
