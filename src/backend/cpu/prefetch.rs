//! Ways to fetch what will be read later, a little for each line that is multiplied now, so that memory and arithmetic
//! overlap. They change no result.
//!
//! An Intel core reaches its full bandwidth only with several ascending runs at once, each in a 4 kB page of its own.
//! An AMD core does best with one. Those with AVX-512 also gain up to a third if lines are fetched from further
//! ahead, and only into the second-level cache.

use super::tile::TILE_PANELS;
use crate::backend::simd::{CacheLine, Vector, is_amd, prefetch_l1, prefetch_l2, prefetch_range};

const LINE: usize = size_of::<CacheLine>();

/// How weights are fetched while a few rows stream through them.
#[derive(Clone, Copy)]
pub struct PrefetchPolicy {
    /// The panels that one row reads side by side.
    pub streams: usize,
    pub distance: usize,
    to_l1: bool,
}

impl PrefetchPolicy {
    /// For narrower vectors the cache level is a constant, because a branch would slow their small tiles.
    #[inline(always)]
    pub fn new<V: Vector>() -> Self {
        let is_amd_avx512 = V::REGISTERS > 16 && is_amd();
        let streams = if is_amd() { 1 } else { TILE_PANELS };
        Self { streams, distance: if is_amd_avx512 { 6144 } else { 2048 }, to_l1: !is_amd_avx512 }
    }

    #[inline(always)]
    fn fetch(self, start: *const u8, lines: usize, stride: usize) {
        let addresses = (0..lines).map(|line| start.wrapping_add(line * stride));
        if self.to_l1 { addresses.for_each(prefetch_l1) } else { addresses.for_each(prefetch_l2) }
    }
}

pub trait Prefetcher {
    /// A tile starts, which reads so many lines of the panels from `_panel` on.
    #[inline(always)]
    fn begin(&mut self, _panel: usize, _lines: usize) {}

    /// The tile reads one line of each of its `P` panels.
    fn step<const P: usize>(&mut self);
}

/// For a *chunk*, the same depths of each panel, that is read in a few passes. Spreads a later chunk over them.
pub struct KBlockPrefetcher {
    policy: PrefetchPolicy,
    /// Where this pass starts to fetch the first panel.
    start: *const u8,
    address: *const u8,
    panel_bytes: usize,
    bytes_per_line: usize,
}

impl KBlockPrefetcher {
    /// `start` is in the first of the panels.
    #[inline(always)]
    pub fn new(policy: PrefetchPolicy, start: *const u8, panel_bytes: usize, bytes_per_line: usize) -> Self {
        Self { policy, start, address: start, panel_bytes, bytes_per_line }
    }
}

impl Prefetcher for KBlockPrefetcher {
    #[inline(always)]
    fn begin(&mut self, panel: usize, _: usize) {
        self.address = self.start.wrapping_add(panel * self.panel_bytes);
    }

    #[inline(always)]
    fn step<const P: usize>(&mut self) {
        self.policy.fetch(self.address, P, self.panel_bytes);
        self.address = self.address.wrapping_add(self.bytes_per_line);
    }
}

/// For a block that one row reads, one panel at a time or all four side by side. Each step fetches its share of one.
#[derive(Clone, Copy)]
pub struct GemvPrefetcher {
    policy: PrefetchPolicy,
    start: *const u8,
    /// From one step to the next in a round of four, and from one round to the next.
    step_stride: usize,
    round_stride: usize,
}

impl GemvPrefetcher {
    /// For a few steps that each read `step_bytes`, once `done` bytes of the block have been read.
    #[inline(always)]
    pub fn new(policy: PrefetchPolicy, block: &[CacheLine], done: usize, step_bytes: usize) -> Self {
        let panel_bytes = size_of_val(block) / TILE_PANELS;
        let (offset, step_stride, round_stride) = if policy.streams == 1 {
            (done + policy.distance, step_bytes, TILE_PANELS * step_bytes)
        } else {
            // Past a panel's end comes the same panel of the next block.
            let offset = done / TILE_PANELS + policy.distance.min(panel_bytes);
            (offset + if offset < panel_bytes { 0 } else { (TILE_PANELS - 1) * panel_bytes }, panel_bytes, step_bytes)
        };
        Self { policy, start: block.as_ptr().cast::<u8>().wrapping_add(offset), step_stride, round_stride }
    }

    /// A step reads at most so many lines.
    #[inline(always)]
    pub fn step(self, step: usize, lines: usize) {
        let offset = step % TILE_PANELS * self.step_stride + step / TILE_PANELS * self.round_stride;
        self.policy.fetch(self.start.wrapping_add(offset), lines, LINE);
    }
}

/// For a block that is read in many passes. Spreads the next block over them, with one prefetch in a step.
pub struct NextBlockPrefetcher {
    address: *const u8,
    bytes_per_line: usize,
}

impl NextBlockPrefetcher {
    /// `reads` is the number of lines in all steps together.
    #[inline(always)]
    pub fn new(block: &[CacheLine], reads: usize) -> Self {
        Self { address: block.as_ptr_range().end.cast(), bytes_per_line: size_of_val(block).div_ceil(reads) }
    }
}

impl Prefetcher for NextBlockPrefetcher {
    #[inline(always)]
    fn step<const P: usize>(&mut self) {
        prefetch_l2(self.address);
        self.address = self.address.wrapping_add(P * self.bytes_per_line);
    }
}

/// For up to `PAGES` runs anywhere in memory, which take turns.
pub struct PagePrefetcher<const PAGES: usize> {
    /// How far each has come.
    addresses: [*const u8; PAGES],
    count: usize,
    current: usize,
    bytes_per_line: usize,
}

impl<const PAGES: usize> PagePrefetcher<PAGES> {
    /// Covers `pages` while `reads` runs of their length are read, or as much of them as goes at that pace.
    #[inline(always)]
    pub fn new<'a>(pages: impl ExactSizeIterator<Item = &'a [CacheLine]>, reads: usize) -> Self {
        let (count, mut addresses) = (pages.len(), [std::ptr::null(); PAGES]);
        addresses.iter_mut().zip(pages).for_each(|(address, page)| *address = page.as_ptr().cast());
        Self { addresses, count, current: 0, bytes_per_line: (LINE * count).div_ceil(reads).min(LINE) }
    }
}

impl<const PAGES: usize> Prefetcher for PagePrefetcher<PAGES> {
    #[inline(always)]
    fn step<const P: usize>(&mut self) {
        let address = &mut self.addresses[self.current % PAGES];
        (0..P).for_each(|line| prefetch_l2(address.wrapping_add(line * LINE)));
        *address = address.wrapping_add(P * self.bytes_per_line);
        self.current = if self.current + 1 < self.count { self.current + 1 } else { 0 };
    }
}

/// Fetches a tile's whole share before it starts. With many passes that is little, and the tile's loop stays lean.
pub struct BurstPrefetcher<const PAGES: usize>(pub PagePrefetcher<PAGES>);

impl<const PAGES: usize> Prefetcher for BurstPrefetcher<PAGES> {
    #[inline(always)]
    fn begin(&mut self, _: usize, lines: usize) {
        let PagePrefetcher { addresses, count, current, bytes_per_line } = &mut self.0;
        let (address, bytes) = (&mut addresses[*current % PAGES], lines * *bytes_per_line);
        prefetch_range(*address, bytes);
        *address = address.wrapping_add(bytes);
        *current = if *current + 1 < *count { *current + 1 } else { 0 };
    }

    #[inline(always)]
    fn step<const P: usize>(&mut self) {}
}
