//! Memory for weights, cache and activations.

use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use memmap2::{MmapOptions, MmapRaw};

use super::microkernel::TILE_PANELS;
use crate::backend::disjoint::Disjoint;
use crate::backend::simd::{CacheLine, LANES, Lanes};

/// The least that an [`Arena`] maps at once.
const ARENA_LINES: usize = (64 << 20) / size_of::<CacheLine>();
const HUGE_PAGE_LINES: usize = (2 << 20) / size_of::<CacheLine>();

/// Zeroed lines that take memory only once they are written. No other `Lines` has any of them.
pub struct Lines {
    map: Arc<MmapRaw>,
    range: Range<usize>,
}

impl Lines {
    pub fn zeroed(count: usize) -> Result<Self> {
        Ok(Self { map: map_lines(count)?, range: 0..count })
    }

    fn start(&self) -> *mut CacheLine {
        self.map.as_mut_ptr().cast::<CacheLine>().wrapping_add(self.range.start)
    }
}

fn map_lines(count: usize) -> Result<Arc<MmapRaw>> {
    let bytes = count * size_of::<CacheLine>();
    let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
    let map = map.with_context(|| format!("cannot reserve {bytes} bytes"))?;
    // Huge pages only make streaming faster, so a refusal does not matter.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    Ok(Arc::new(map.into()))
}

impl Deref for Lines {
    type Target = [CacheLine];

    fn deref(&self) -> &[CacheLine] {
        // SAFETY: the range lies in a map that `self` keeps alive, a map starts at a page, and any bytes are a line.
        unsafe { std::slice::from_raw_parts(self.start(), self.range.len()) }
    }
}

impl DerefMut for Lines {
    fn deref_mut(&mut self) -> &mut [CacheLine] {
        // SAFETY: as above, and these lines belong to `self` alone.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.range.len()) }
    }
}

/// Puts matrices one after the other, because most are too small to get huge pages by themselves. A map is freed with
/// the last of its matrices.
#[derive(Default)]
pub struct Arena {
    map: Weak<MmapRaw>,
    used: usize,
}

impl Arena {
    pub fn zeroed(&mut self, count: usize) -> Result<Lines> {
        let map = match self.map.upgrade().filter(|map| self.used + count <= map.len() / size_of::<CacheLine>()) {
            Some(map) => map,
            None => {
                let map = map_lines(count.max(ARENA_LINES).next_multiple_of(HUGE_PAGE_LINES))?;
                *self = Self { map: Arc::downgrade(&map), used: 0 };
                map
            }
        };
        self.used += count;
        Ok(Lines { map, range: self.used - count..self.used })
    }
}

/// f32 activations, one row for each token.
///
/// Rows are padded so that kernels work on whole tiles. Whoever writes a row sets the rest of its last vector to zero.
#[derive(Default)]
pub struct Activations {
    storage: Vec<CacheLine>,
    count: usize,
    width: usize,
}

impl Activations {
    /// Leaves the contents unspecified.
    pub fn reshape(&mut self, count: usize, width: usize) {
        (self.count, self.width) = (count, width);
        let needed = count * self.stride();
        if self.storage.len() < needed {
            self.storage = bytemuck::zeroed_vec(needed);
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// The distance between rows, in vectors. The extra one keeps rows out of each other's cache sets.
    pub fn stride(&self) -> usize {
        self.width.div_ceil(LANES).next_multiple_of(TILE_PANELS) + 1
    }

    /// All rows with their padding.
    pub fn vectors(&self) -> &[Lanes] {
        bytemuck::cast_slice(&self.storage[..self.count * self.stride()])
    }

    pub fn vectors_mut(&mut self) -> &mut [Lanes] {
        let length = self.count * self.stride();
        bytemuck::cast_slice_mut(&mut self.storage[..length])
    }

    /// The vectors that hold a row.
    pub fn row_vectors(&self, row: usize) -> &[Lanes] {
        &self.vectors()[row * self.stride()..][..self.width.div_ceil(LANES)]
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.row_vectors(row).as_flattened()[..self.width]
    }

    /// Gives it this shape, for threads that write single values, and returns the distance between rows too.
    pub fn share(&mut self, count: usize, width: usize) -> (Disjoint<'_, f32>, usize) {
        self.reshape(count, width);
        let stride = self.stride() * LANES;
        self.vectors_mut().as_flattened_mut().chunks_mut(stride).for_each(|row| row[width..].fill(0.0));
        (Disjoint::new(self.vectors_mut().as_flattened_mut()), stride)
    }

    /// Zeroes the padding and returns the rest.
    pub fn start_row(&mut self, row: usize) -> &mut [f32] {
        let (stride, width) = (self.stride(), self.width);
        let (values, padding) = self.vectors_mut()[row * stride..][..stride].as_flattened_mut().split_at_mut(width);
        padding.fill(0.0);
        values
    }
}

/// Fills `vectors` with `values` and then with zeros.
#[inline(always)]
pub fn copy_padded(values: &[f32], vectors: &mut [Lanes]) {
    let (own, padding) = vectors.as_flattened_mut().split_at_mut(values.len());
    own.copy_from_slice(values);
    padding.fill(0.0);
}
