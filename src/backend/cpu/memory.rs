//! Memory for weights, cache and activations.

use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use memmap2::{MmapOptions, MmapRaw};

use crate::backend::simd::CacheLine;

/// The least that an [`Arena`] maps at once.
const ARENA_LINES: usize = (64 << 20) / size_of::<CacheLine>();
const HUGE_PAGE_LINES: usize = (2 << 20) / size_of::<CacheLine>();

/// Zeroed lines that take memory only once they are written. No other `MappedLines` has any of them.
pub struct MappedLines {
    map: Arc<MmapRaw>,
    range: Range<usize>,
}

impl MappedLines {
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

impl Deref for MappedLines {
    type Target = [CacheLine];

    fn deref(&self) -> &[CacheLine] {
        // SAFETY: the range lies in a map that `self` keeps alive, a map starts at a page, and any bytes are a line.
        unsafe { std::slice::from_raw_parts(self.start(), self.range.len()) }
    }
}

impl DerefMut for MappedLines {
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
    pub fn zeroed(&mut self, count: usize) -> Result<MappedLines> {
        let map = match self.map.upgrade().filter(|map| self.used + count <= map.len() / size_of::<CacheLine>()) {
            Some(map) => map,
            None => {
                let map = map_lines(count.max(ARENA_LINES).next_multiple_of(HUGE_PAGE_LINES))?;
                *self = Self { map: Arc::downgrade(&map), used: 0 };
                map
            }
        };
        self.used += count;
        Ok(MappedLines { map, range: self.used - count..self.used })
    }
}
