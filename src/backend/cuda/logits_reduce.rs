//! Reduces rows of logits on the device, and downloads only the results.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};

use super::gpu::{Buffer, Gpu, Kernel, Pinned};
use super::queue::Queue;
use super::rows::{PADDING, View, pad_rows};
use crate::backend::device_logits::{Contenders, Remote};
use crate::backend::{Candidate, LogitsHints, MAX_NAMED, Query};

pub const LIST_ROOM: usize = 256;
const WANTS_MASS: u32 = 1;
const WANTS_NOISE: u32 = 2;

/// `Query` and `Report` in `kernels/logits_reduce.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ReduceQuery {
    row: u32,
    known: u32,
    wants: u32,
    inverse_temperature: f32,
    noise: [u32; 2],
    named: u32,
    named_count: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ReduceResult {
    listed: u32,
    is_whole: u32,
    is_broken: u32,
    best: f32,
    mass: f32,
    weighted_gap: f32,
    tempered_mass: f32,
    noise_bound: f32,
    list: [Candidate; LIST_ROOM],
    contenders: [Candidate; 32],
    named: [f32; MAX_NAMED],
}

/// A thread for each logit of a narrow row, and never fewer than the rank of the list's threshold.
fn threads(width: usize) -> usize {
    width.next_multiple_of(32).clamp(192, 1024)
}

pub struct Reporter {
    device: Buffer,
    host: Pinned<ReduceResult>,
}

impl Reporter {
    pub fn new(gpu: &Arc<Gpu>, queries: usize) -> Result<Self> {
        let device = Buffer::zeroed(gpu, queries * size_of::<ReduceResult>())?;
        Ok(Self { device, host: Pinned::zeroed(gpu, queries)? })
    }

    /// Runs the queue, which must end by making `logits`.
    pub fn report(&mut self, queue: &mut Queue, view: View, queries: &[Query]) -> Result<Vec<Remote>> {
        let answers = self.host.as_mut_slice().get_mut(..queries.len()).context("too many rows are wanted at once")?;
        let mut questions = Vec::new();
        for Query { row, needs: LogitsHints { known, temperature, mass, noise, named } } in queries {
            let is_inside =
                *row < view.rows && *known <= view.width && named.iter().all(|&id| (id as usize) < view.width);
            ensure!(is_inside && named.len() <= MAX_NAMED, "a query is outside the logits");
            questions.push(ReduceQuery {
                row: *row as u32,
                known: *known as u32,
                wants: if *mass { WANTS_MASS } else { 0 } | noise.map_or(0, |_| WANTS_NOISE),
                inverse_temperature: (*temperature as f32).recip(),
                noise: bytemuck::cast(noise.map_or(0, |noise| noise.key())),
                named: queue.list(named)?,
                named_count: named.len() as u32,
            });
        }
        let blocks = pad_rows(queries.len());
        let questions = queue.array(&questions, blocks, ReduceQuery { row: PADDING, ..Zeroable::zeroed() })?;
        let arguments =
            [view.address, view.width as u64, view.stride() as u64, questions, queue.lists(), self.device.address];
        // SAFETY: the rows and ids were checked, and there is an answer for each question that is not padding.
        unsafe { queue.launch(Kernel::ReportRows, [blocks, 1], threads(view.width), &arguments) };
        queue.run(|| self.device.read(0, answers))?;
        tracing::trace!(bytes = size_of_val(answers), rows = queries.len(), "downloaded shortlists");
        Ok(answers.iter().zip(queries).map(|(answer, query)| answer.interpret(query, view.width)).collect())
    }
}

impl ReduceResult {
    fn interpret(&self, Query { row, needs }: &Query, width: usize) -> Remote {
        let is_broken = self.is_broken != 0;
        // NaN has no order.
        let mut list = self.list.get(..self.listed as usize).filter(|_| !is_broken).unwrap_or_default().to_vec();
        list.sort_unstable_by(Candidate::rank);
        let contenders = needs.noise.filter(|_| !is_broken).map(|_| Contenders {
            candidates: (self.contenders.into_iter().take(threads(width) / 32))
                .filter(|candidate| candidate.id != PADDING)
                .collect(),
            origin: self.best,
            bound: self.noise_bound,
        });
        Remote {
            row: *row,
            width,
            is_broken,
            is_whole: self.is_whole != 0 && self.listed as usize <= LIST_ROOM,
            list,
            best: self.best,
            exp_sums: (self.mass.into(), self.weighted_gap.into()),
            temperature: needs.temperature,
            tempered_mass: needs.mass.then_some(self.tempered_mass.into()),
            contenders,
            named: needs.named.iter().copied().zip(self.named).map(|(id, logit)| Candidate { id, logit }).collect(),
            whole: Default::default(),
        }
    }
}
