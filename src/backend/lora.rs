//! LoRA adapters in the one layout that all back ends read, and the slots in which a device holds them.
//!
//! An adapter adds `scale * B(A(x))` to the outputs of linear layers. As in Punica and vLLM, the product with A is
//! called shrink, and that with B expand.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use sha2::{Digest, Sha256};

use super::simd::{CacheLine, LANES};
use super::{DType, HalfType};

/// The most linear layers that are fused into one matrix.
pub const MAX_PARTS: usize = 4;

/// The sizes of a fused matrix that adapters can change. Its parts read the same input.
#[derive(Clone, Debug, Default)]
pub struct LoraTarget {
    pub inputs: usize,
    /// The number of outputs of each part. A gated matrix has two parts: the gate and the up projection.
    pub parts: Vec<usize>,
}

impl LoraTarget {
    /// Each part's range in the outputs of all parts side by side.
    pub fn part_columns(&self) -> impl Iterator<Item = Range<usize>> {
        self.parts.iter().scan(0, |end, &outputs| {
            *end += outputs;
            Some(*end - outputs..*end)
        })
    }

    /// The size of a bf16 [`LoraMatrix`] in which every part has this rank.
    #[cfg_attr(not(any(test, feature = "cuda", feature = "wgpu")), allow(dead_code))]
    pub fn packed_bytes(&self, rank: usize) -> usize {
        let factors = self.parts.iter().flat_map(|&outputs| [[rank, self.inputs], [outputs, rank]]);
        size_of::<CacheLine>() + factors.map(|shape| factor_bytes(shape, DType::BF16)).sum::<usize>()
    }
}

/// What a back end must have room for.
#[derive(Clone, Debug)]
pub struct LoraShape {
    pub targets: Vec<LoraTarget>,
    pub max_rank: usize,
    /// The most adapters in one step.
    pub slots: usize,
}

/// What an adapter adds to one part. The matrices are row-major.
pub struct LoraFactors {
    pub rank: usize,
    pub scale: f32,
    /// `[rank, inputs]`.
    pub a: Vec<f32>,
    /// `[outputs, rank]`.
    pub b: Vec<f32>,
}

/// Describes one part of a [`LoraMatrix`]. The GPUs' kernels read it too.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PartHeader {
    /// 0 if the adapter leaves the part unchanged.
    pub rank: u32,
    pub scale: f32,
    /// The first cache line of A, and that of B.
    pub a: u32,
    pub b: u32,
}

/// An adapter's factors for one [`LoraTarget`]. The first cache line has a [`PartHeader`] for each part. Each factor
/// follows as panels of 16 rows, whose lines hold two columns in bf16, or one in f32; see [`CacheLine`].
pub struct LoraMatrix {
    pub lines: Vec<CacheLine>,
    pub dtype: DType,
}

fn panel_lines(columns: usize, dtype: DType) -> usize {
    (columns * dtype.size_in_bytes()).div_ceil(4)
}

/// The size of a factor in a [`LoraMatrix`].
pub fn factor_bytes(shape: [usize; 2], dtype: DType) -> usize {
    packed_lines(shape, dtype) * size_of::<CacheLine>()
}

fn packed_lines([rows, columns]: [usize; 2], dtype: DType) -> usize {
    rows.div_ceil(LANES) * panel_lines(columns, dtype)
}

impl LoraMatrix {
    /// `dtype` is bf16 or f32. `factors` has an entry for each of the target's parts.
    pub fn pack(target: &LoraTarget, factors: &[Option<LoraFactors>], dtype: DType) -> Self {
        assert!(factors.len() == target.parts.len() && factors.len() <= MAX_PARTS);
        let mut matrix = Self { lines: vec![CacheLine::zeroed()], dtype };
        let mut headers = [PartHeader::zeroed(); MAX_PARTS];
        for ((header, factors), &outputs) in headers.iter_mut().zip(factors).zip(&target.parts) {
            if let Some(LoraFactors { rank, scale, a, b }) = factors {
                let (a, b) = (matrix.append(a, [*rank, target.inputs]), matrix.append(b, [outputs, *rank]));
                *header = PartHeader { rank: *rank as u32, scale: *scale, a, b };
            }
        }
        matrix.lines[0] = bytemuck::cast(headers);
        matrix.lines.shrink_to_fit();
        matrix
    }

    /// Packs a factor, and returns the index of its first line.
    fn append(&mut self, values: &[f32], shape @ [rows, columns]: [usize; 2]) -> u32 {
        assert_eq!(values.len(), rows * columns);
        let (start, length) = (self.lines.len(), panel_lines(columns, self.dtype));
        self.lines.resize(start + packed_lines(shape, self.dtype), CacheLine::zeroed());
        let mut words = vec![0u32; length];
        for (row, values) in values.chunks(columns).enumerate() {
            match self.dtype {
                DType::F32 => words.copy_from_slice(bytemuck::cast_slice(values)),
                _ => HalfType::Bf16.narrow(values, &mut bytemuck::cast_slice_mut(&mut words)[..columns]),
            }
            let panel: &mut [[u32; LANES]] = bytemuck::cast_slice_mut(&mut self.lines[start + row / LANES * length..]);
            panel.iter_mut().zip(&words).for_each(|(line, &word)| line[row % LANES] = word);
        }
        start as u32
    }

    pub fn header(&self, part: usize) -> PartHeader {
        bytemuck::cast::<_, [PartHeader; MAX_PARTS]>(self.lines[0])[part]
    }

    /// The row-major values of the factor that starts at the line `start`. The matrix must be f32.
    pub fn unpack(&self, start: u32, [rows, columns]: [usize; 2]) -> Vec<f32> {
        assert_eq!(self.dtype, DType::F32);
        let lines: &[[f32; LANES]] = bytemuck::cast_slice(&self.lines[start as usize..]);
        let row = |row: usize| lines[row / LANES * columns..][..columns].iter().map(move |line| line[row % LANES]);
        (0..rows).flat_map(row).collect()
    }
}

/// A hash of an adapter's contents.
pub type LoraDigest = [u8; 32];

/// An adapter's weights on the host.
pub struct LoraWeights {
    /// An entry for each of [`LoraShape::targets`].
    pub matrices: Vec<Option<LoraMatrix>>,
    pub digest: LoraDigest,
}

impl LoraWeights {
    pub fn new(matrices: Vec<Option<LoraMatrix>>) -> Self {
        let mut hash = Sha256::new();
        for matrix in &matrices {
            let lines = matrix.as_ref().map_or(&[][..], |matrix| &matrix.lines);
            hash.update((lines.len() as u64).to_le_bytes());
            hash.update(bytemuck::cast_slice::<_, u8>(lines));
        }
        Self { matrices, digest: hash.finalize().into() }
    }
}

impl fmt::Debug for LoraWeights {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "LoraWeights({:02x?})", &self.digest[..4])
    }
}

/// The rows of a step that use one adapter, in ascending order.
pub struct LoraGroup {
    pub adapter: Arc<LoraWeights>,
    pub rows: Vec<u32>,
}

impl LoraGroup {
    /// Groups rows by their adapters, and leaves out those that have none.
    pub fn of_rows<'a>(adapters: impl Iterator<Item = Option<&'a Arc<LoraWeights>>>) -> Vec<Self> {
        let mut groups = Vec::<Self>::new();
        for (adapter, row) in adapters.zip(0..).filter_map(|(adapter, row)| Some((adapter?, row))) {
            match groups.iter_mut().rfind(|group| group.adapter.digest == adapter.digest) {
                Some(group) => group.rows.push(row),
                None => groups.push(Self { adapter: Arc::clone(adapter), rows: vec![row] }),
            }
        }
        groups
    }
}

/// Remembers which adapter each of a device's slots holds, and replaces the least recently used one.
pub struct SlotTable {
    /// Each slot's adapter, and the last step that used it.
    slots: Vec<(Option<LoraDigest>, u64)>,
    step: u64,
}

impl SlotTable {
    pub fn new(slots: usize) -> Self {
        Self { slots: vec![(None, 0); slots], step: 0 }
    }

    /// Returns the slot of each group's adapter. `write` is called for those that must be copied into their slot.
    pub fn assign(
        &mut self,
        groups: &[LoraGroup],
        mut write: impl FnMut(usize, &LoraWeights) -> Result<()>,
    ) -> Result<Vec<usize>> {
        self.step += 1;
        for (digest, last_used) in &mut self.slots {
            if groups.iter().any(|group| *digest == Some(group.adapter.digest)) {
                *last_used = self.step;
            }
        }
        let place = |LoraGroup { adapter, .. }: &LoraGroup| {
            if let Some(slot) = self.slots.iter().position(|(digest, _)| *digest == Some(adapter.digest)) {
                return Ok(slot);
            }
            let unused = (0..self.slots.len()).filter(|&slot| self.slots[slot].1 < self.step);
            let slot =
                unused.min_by_key(|&slot| self.slots[slot].1).context("the step has more adapters than slots")?;
            // A write that fails leaves the slot with parts of two adapters.
            self.slots[slot] = (None, 0);
            write(slot, adapter)?;
            self.slots[slot] = (Some(adapter.digest), self.step);
            Ok(slot)
        };
        groups.iter().map(place).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::cases(64))]

        #[test]
        fn every_adapter_of_a_step_is_in_its_slot_and_stays_while_it_is_used(
            steps in prop::collection::vec(prop::collection::btree_set(0..7usize, 0..=3), 1..30)
        ) {
            let adapters = Vec::from_iter((0..7).map(|count| Arc::new(LoraWeights::new((0..count).map(|_| None).collect()))));
            let (mut table, mut device) = (SlotTable::new(3), [None; 3]);
            for (index, step) in steps.iter().enumerate() {
                let groups = LoraGroup::of_rows(step.iter().map(|&id| Some(&adapters[id])));
                let mut written = Vec::new();
                let write = |slot: usize, adapter: &LoraWeights| {
                    device[slot] = Some(*written.push_mut(adapter.matrices.len()));
                    Ok(())
                };
                let slots = table.assign(&groups, write).unwrap();
                prop_assert!(slots.iter().zip(step).all(|(&slot, &id)| device[slot] == Some(id)));
                prop_assert!(index == 0 || !written.iter().any(|id| steps[index - 1].contains(id)));
            }
        }
    }
}
