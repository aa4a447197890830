//! Anonymous memory maps for the weights, the KV cache and the recurrent states.

use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use memmap2::{MmapOptions, MmapRaw};

use crate::backend::interface::check_length;
use crate::backend::simd::CacheLine;

/// The minimum size of one of an [`Arena`]'s maps.
const ARENA_LINES: usize = (64 << 20) / size_of::<CacheLine>();
const HUGE_PAGE_LINES: usize = (2 << 20) / size_of::<CacheLine>();

/// Zeroed cache lines, which take physical memory only once they are written. No two `MappedLines` overlap.
pub struct MappedLines {
    map: Arc<MmapRaw>,
    range: Range<usize>,
}

impl MappedLines {
    pub fn zeroed(count: usize) -> Result<Self> {
        Ok(Self { map: map_lines(count)?, range: 0..count })
    }

    pub fn read_bytes(&self, lines: Range<usize>) -> Vec<u8> {
        bytemuck::cast_slice(&self[lines]).to_vec()
    }

    pub fn write_bytes(&mut self, lines: Range<usize>, bytes: &[u8]) -> Result<()> {
        let own: &mut [u8] = bytemuck::cast_slice_mut(&mut self[lines]);
        check_length(bytes, own.len()).map(|()| own.copy_from_slice(bytes))
    }

    fn start(&self) -> *mut CacheLine {
        self.map.as_mut_ptr().cast::<CacheLine>().wrapping_add(self.range.start)
    }
}

fn map_lines(count: usize) -> Result<Arc<MmapRaw>> {
    let bytes = count * size_of::<CacheLine>();
    let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
    let map = map.with_context(|| format!("cannot reserve {bytes} bytes"))?;
    // Huge pages only make reading faster, so it does not matter if the kernel refuses them.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    Ok(Arc::new(map.into()))
}

impl Deref for MappedLines {
    type Target = [CacheLine];

    fn deref(&self) -> &[CacheLine] {
        // SAFETY: the range lies in a map that `self` keeps alive, a map is page-aligned, and any 64 bytes are a valid
        // `CacheLine`.
        unsafe { std::slice::from_raw_parts(self.start(), self.range.len()) }
    }
}

impl DerefMut for MappedLines {
    fn deref_mut(&mut self) -> &mut [CacheLine] {
        // SAFETY: as in `deref`, and no other `MappedLines` overlaps these lines.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.range.len()) }
    }
}

/// A bump allocator for weight matrices, most of which are too small to get huge pages of their own. A map is freed
/// when the last matrix in it is dropped.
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
