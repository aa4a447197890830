//! Software prefetchers for the micro-kernels. Each prefetches a little for every line that is multiplied, so that
//! memory access overlaps with arithmetic. None of them changes a result.
//!
//! An Intel core reaches its full bandwidth only with several ascending streams at once, each in its own 4 kB page. An
//! AMD core does best with one stream. AMD cores with AVX-512 also gain up to a third if lines are prefetched from
//! further ahead, and only into the L2 cache.

use super::tile::TILE_PANELS;
use crate::backend::simd::{CacheLine, Vector, is_amd, prefetch_l1, prefetch_l2, prefetch_range};

const LINE: usize = size_of::<CacheLine>();

/// How a memory-bound matmul prefetches its weights on this CPU.
#[derive(Clone, Copy)]
pub struct PrefetchPolicy {
    /// The number of panels that the GEMV reads side by side.
    pub streams: usize,
    /// The prefetch distance, in bytes.
    pub distance: usize,
    to_l1: bool,
}

impl PrefetchPolicy {
    /// For vectors narrower than AVX-512, the cache level is a constant, because a branch would slow their small tiles.
    #[inline(always)]
    pub fn new<V: Vector>() -> Self {
        let is_amd_avx512 = V::REGISTERS > 16 && is_amd();
        let streams = if is_amd() { 1 } else { TILE_PANELS };
        Self { streams, distance: if is_amd_avx512 { 6144 } else { 2048 }, to_l1: !is_amd_avx512 }
    }

    /// [`Self::fetch`] for a constant number of lines.
    #[inline(always)]
    fn fetch_lines<const P: usize>(self, start: *const u8, stride: usize) {
        if self.to_l1 {
            unrolled!(line, P, { prefetch_l1(start.wrapping_add(line * stride)) });
        } else {
            unrolled!(line, P, { prefetch_l2(start.wrapping_add(line * stride)) });
        }
    }

    #[inline(always)]
    fn fetch(self, start: *const u8, lines: usize, stride: usize) {
        let addresses = (0..lines).map(|line| start.wrapping_add(line * stride));
        if self.to_l1 { addresses.for_each(prefetch_l1) } else { addresses.for_each(prefetch_l2) }
    }
}

/// The hooks through which a micro-kernel reports its progress.
pub trait Prefetcher {
    /// Called before a tile, which will read `_lines` lines in all from the panels that start at `_panel`.
    #[inline(always)]
    fn begin(&mut self, _panel: usize, _lines: usize) {}

    /// Called each time that the tile reads one line from each of its `P` panels.
    fn step<const P: usize>(&mut self);
}

/// Leaves prefetching to the hardware.
pub struct NoPrefetcher;

impl Prefetcher for NoPrefetcher {
    #[inline(always)]
    fn step<const P: usize>(&mut self) {}
}

/// The prefetcher of LoRA, whose factors lie one after the other. It stays a fixed distance ahead of the reads.
pub struct StreamPrefetcher {
    policy: PrefetchPolicy,
    address: *const u8,
}

impl StreamPrefetcher {
    #[inline(always)]
    pub fn new(policy: PrefetchPolicy, lines: &[CacheLine]) -> Self {
        Self { policy, address: lines.as_ptr().cast::<u8>().wrapping_add(policy.distance) }
    }
}

impl Prefetcher for StreamPrefetcher {
    #[inline(always)]
    fn step<const P: usize>(&mut self) {
        self.policy.fetch_lines::<P>(self.address, LINE);
        self.address = self.address.wrapping_add(P * LINE);
    }
}

/// The prefetcher of the memory-bound GEMM. Each tile that reads the current k-block prefetches its share of a later
/// one.
pub struct KBlockPrefetcher {
    policy: PrefetchPolicy,
    /// The start of this tile's share, in the first panel.
    start: *const u8,
    address: *const u8,
    panel_bytes: usize,
    bytes_per_line: usize,
}

impl KBlockPrefetcher {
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
        self.policy.fetch_lines::<P>(self.address, self.panel_bytes);
        self.address = self.address.wrapping_add(self.bytes_per_line);
    }
}

/// The prefetcher of the GEMV, which reads a block's panels one at a time or all four side by side. Each step (one
/// sub-block) prefetches as much as it reads.
#[derive(Clone, Copy)]
pub struct GemvPrefetcher {
    policy: PrefetchPolicy,
    start: *const u8,
    /// Steps come in rounds of four. These are the bytes between steps within a round, and between rounds.
    step_stride: usize,
    round_stride: usize,
}

impl GemvPrefetcher {
    /// Prepares for a few steps that each read `step_bytes`, after `done` bytes of the block have been read.
    #[inline(always)]
    pub fn new(policy: PrefetchPolicy, block: &[CacheLine], done: usize, step_bytes: usize) -> Self {
        let panel_bytes = size_of_val(block) / TILE_PANELS;
        let (offset, step_stride, round_stride) = if policy.streams == 1 {
            (done + policy.distance, step_bytes, TILE_PANELS * step_bytes)
        } else {
            // Past the end of a panel, the stream continues in the same panel of the next block.
            let offset = done / TILE_PANELS + policy.distance.min(panel_bytes);
            (offset + if offset < panel_bytes { 0 } else { (TILE_PANELS - 1) * panel_bytes }, panel_bytes, step_bytes)
        };
        Self { policy, start: block.as_ptr().cast::<u8>().wrapping_add(offset), step_stride, round_stride }
    }

    /// Prefetches for step number `step`, which reads at most `lines` lines.
    #[inline(always)]
    pub fn step(self, step: usize, lines: usize) {
        let offset = step % TILE_PANELS * self.step_stride + step / TILE_PANELS * self.round_stride;
        self.policy.fetch(self.start.wrapping_add(offset), lines, LINE);
    }
}

/// The prefetcher of the compute-bound GEMM. It spreads the next block over all tiles of the current one, with one
/// prefetch per step.
pub struct NextBlockPrefetcher {
    address: *const u8,
    bytes_per_line: usize,
}

impl NextBlockPrefetcher {
    /// `reads` is the number of lines that all tiles of `block` will read in total.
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

/// The prefetcher of attention. It prefetches the keys or values of up to `PAGES` KV cache pages, in round-robin order.
pub struct PagePrefetcher<const PAGES: usize> {
    /// The next address to prefetch in each page.
    addresses: [*const u8; PAGES],
    count: usize,
    current: usize,
    bytes_per_line: usize,
}

impl<const PAGES: usize> PagePrefetcher<PAGES> {
    /// Paces the prefetches to cover `pages` during `reads` passes over a page of the same length. It never prefetches
    /// faster than the kernel reads, so it may cover only part of them.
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
        unrolled!(line, P, { prefetch_l2(address.wrapping_add(line * LINE)) });
        *address = address.wrapping_add(P * self.bytes_per_line);
        self.current = if self.current + 1 < self.count { self.current + 1 } else { 0 };
    }
}

/// Prefetches a tile's whole share before the tile starts, which keeps prefetches out of the inner loop. With many
/// tiles, each share is small.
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
