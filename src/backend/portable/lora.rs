//! LoRA adapters for the portable back end, in f32.

use anyhow::Result;
use candle_core::{Device, Tensor};

use super::metal_limits::{gather_rows, matmul};
use crate::backend::lora::{LoraMatrix, PartHeader, SlotTable};
use crate::backend::{LoraGroup, LoraShape, LoraTarget, LoraWeights};

/// The factors of all parts of a matrix: their As one below the other, and their scaled Bs as a block-diagonal matrix.
struct Factors {
    a: Tensor,
    b: Tensor,
}

impl Factors {
    fn load(matrix: &LoraMatrix, target: &LoraTarget, device: &Device) -> Result<Self> {
        let ranks: usize = (0..target.parts.len()).map(|part| matrix.header(part).rank as usize).sum();
        let outputs: usize = target.parts.iter().sum();
        let (mut all_a, mut all_b) = (Vec::new(), vec![0.0; outputs * ranks]);
        for (part, rows) in target.part_columns().enumerate().filter(|&(part, _)| matrix.header(part).rank > 0) {
            let PartHeader { rank, scale, a, b } = matrix.header(part);
            let (rank, first) = (rank as usize, all_a.len() / target.inputs);
            all_a.extend(matrix.unpack(a, [rank, target.inputs]));
            for (values, row) in matrix.unpack(b, [rows.len(), rank]).chunks(rank).zip(rows) {
                all_b[row * ranks + first..].iter_mut().zip(values).for_each(|(all, value)| *all = scale * value);
            }
        }
        let a = Tensor::from_vec(all_a, (ranks, target.inputs), device)?;
        Ok(Self { a, b: Tensor::from_vec(all_b, (outputs, ranks), device)? })
    }
}

pub struct Adapters {
    targets: Vec<LoraTarget>,
    table: SlotTable,
    /// For each slot, the factors of each target.
    slots: Vec<Vec<Option<Factors>>>,
    /// The slot and the rows of each adapter in the current step.
    groups: Vec<(usize, Tensor)>,
}

impl Adapters {
    pub fn new(LoraShape { targets, slots, .. }: &LoraShape) -> Self {
        let empty = (0..*slots).map(|_| Vec::new()).collect();
        Self { targets: targets.clone(), table: SlotTable::new(*slots), slots: empty, groups: Vec::new() }
    }

    /// The memory of all slots when they are full.
    pub fn bytes(shape: &LoraShape) -> usize {
        let values = |LoraTarget { inputs, parts }: &LoraTarget| parts.len() * (inputs + parts.iter().sum::<usize>());
        shape.slots * shape.max_rank * shape.targets.iter().map(values).sum::<usize>() * size_of::<f32>()
    }

    pub fn begin(&mut self, groups: &[LoraGroup], device: &Device) -> Result<()> {
        let slots = self.table.assign(groups, |slot, LoraWeights { matrices, .. }| {
            self.slots[slot].clear();
            for (matrix, target) in matrices.iter().zip(&self.targets) {
                self.slots[slot].push(matrix.as_ref().map(|matrix| Factors::load(matrix, target, device)).transpose()?);
            }
            Ok(())
        })?;
        let rows = groups.iter().map(|group| Tensor::new(&group.rows[..], device));
        self.groups = slots.into_iter().zip(rows).map(|(slot, rows)| Ok((slot, rows?))).collect::<Result<_>>()?;
        Ok(())
    }

    /// Adds each row's adapter to `sums`, which is the product of `input` and the target with this index.
    pub fn add(&self, input: &Tensor, target: usize, mut sums: Tensor) -> Result<Tensor> {
        for (slot, rows) in &self.groups {
            if let Some(Factors { a, b }) = &self.slots[*slot][target] {
                let shrunk = matmul(&gather_rows(&input.contiguous()?, rows)?, &a.t()?)?;
                sums = sums.contiguous()?.index_add(rows, &matmul(&shrunk, &b.t()?)?, 0)?;
            }
        }
        Ok(sums)
    }
}
