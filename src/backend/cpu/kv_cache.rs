//! The paged KV cache. Keys and values are packed into panels, so that attention can use the matmul's micro-kernel.

use std::ops::Range;

use anyhow::Result;

use super::memory::MappedLines;
use crate::backend::disjoint_slice::Disjoint;
use crate::backend::simd::{CacheLine, HalfType, LANES};
use crate::backend::{AttentionShape, CacheSpec, PAGE_TOKENS, PageCopy, PageId, Window};

/// The key panels of one head in a page. Each panel has 16 tokens as its columns, and the head size as its depth.
pub const KEY_PANELS: usize = PAGE_TOKENS / LANES;
/// The cache lines in a value panel, which has 16 head dimensions as its columns and the page's tokens as its depth.
pub const VALUE_DEPTH: usize = PAGE_TOKENS / 2;

/// The cache is ordered by page, layer and head, with a head's keys before its values. Each page is contiguous, so only
/// the pages in use take physical memory.
#[derive(Clone, Copy)]
pub struct Layout(pub AttentionShape);

impl Layout {
    pub fn key_depth(self) -> usize {
        self.0.head_size / 2
    }

    pub fn value_panels(self) -> usize {
        self.0.head_size.div_ceil(LANES)
    }

    fn key_lines(self) -> usize {
        KEY_PANELS * self.key_depth()
    }

    fn head_lines(self) -> usize {
        self.key_lines() + self.value_panels() * VALUE_DEPTH
    }

    pub fn page_lines(self) -> usize {
        self.0.layers * self.0.kv_heads * self.head_lines()
    }

    /// The lines of a page's first `layers`.
    pub fn first_layers(self, page: PageId, layers: usize) -> Range<usize> {
        self.head(page as usize, 0, 0).start..self.head(page as usize, layers, 0).start
    }

    fn head(self, page: usize, layer: usize, head: usize) -> Range<usize> {
        let start = page * self.page_lines() + (layer * self.0.kv_heads + head) * self.head_lines();
        start..start + self.head_lines()
    }
}

pub struct KvCache {
    pub lines: MappedLines,
    pub layout: Layout,
    pub windows: Vec<Window>,
}

impl KvCache {
    /// Allocates `pages` for each group.
    pub fn new(CacheSpec { shape, windows }: &CacheSpec, pages: usize) -> Result<Self> {
        let layout = Layout(*shape);
        let lines = MappedLines::zeroed(pages * windows.len() * layout.page_lines())?;
        Ok(Self { lines, layout, windows: windows.clone() })
    }

    pub fn copy_page(&mut self, PageCopy { from, to }: PageCopy) {
        let length = self.layout.page_lines();
        self.lines.copy_within(from as usize * length..(from as usize + 1) * length, to as usize * length);
    }

    /// Returns one head's keys and values in a page.
    #[inline(always)]
    pub fn read(&self, page: PageId, layer: usize, head: usize) -> (&[CacheLine], &[CacheLine]) {
        self.lines[self.layout.head(page as usize, layer, head)].split_at(self.layout.key_lines())
    }

    pub fn writer(&mut self, layer: usize) -> KvWriter<'_> {
        KvWriter { lines: Disjoint::new(&mut self.lines), layout: self.layout, layer }
    }
}

/// Lets several threads write to one layer of the cache.
pub struct KvWriter<'a> {
    lines: Disjoint<'a, CacheLine>,
    layout: Layout,
    layer: usize,
}

impl KvWriter<'_> {
    /// Stores one token's key and value, given as the bits of `format`.
    ///
    /// # Safety
    ///
    /// No other thread may write this head of the slot's page during the call.
    #[inline(always)]
    pub unsafe fn write(&self, slot: usize, head: usize, format: HalfType, key: &[u16], value: &[u16]) {
        let (layout, token) = (self.layout, slot % PAGE_TOKENS);
        // SAFETY: the caller guarantees exclusive access to this range.
        let lines = unsafe { self.lines.slice(layout.head(slot / PAGE_TOKENS, self.layer, head)) };
        let (keys, values) = lines.split_at_mut(layout.key_lines());
        for (line, &[first, second]) in keys[token / LANES * layout.key_depth()..].iter_mut().zip(key.as_chunks().0) {
            line.0[format.index(token % LANES, 0)] = first;
            line.0[format.index(token % LANES, 1)] = second;
        }
        for (panel, dimensions) in values.chunks_mut(VALUE_DEPTH).zip(value.chunks(LANES)) {
            for (lane, &bits) in dimensions.iter().enumerate() {
                panel[token / 2].0[format.index(lane, token)] = bits;
            }
        }
    }
}
