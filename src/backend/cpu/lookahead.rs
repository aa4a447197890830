//! Ways to fetch what will be read later, a little for each line that is multiplied now, so that memory and arithmetic
//! overlap. They change no result.
//!
//! An Intel core reaches its full bandwidth only with several ascending runs at once, each in a 4 kB page of its own.

use std::ops::Range;

use super::simd::{Line, prefetch, prefetch_run, prefetch_soon};

const LINE: usize = size_of::<Line>();

pub trait Lookahead {
    /// A tile starts, which reads so many lines, the first of them at `_first`.
    #[inline(always)]
    fn begin(&mut self, _first: *const Line, _lines: usize) {}

    /// The tile reads one line of each of its `P` panels.
    fn step<const P: usize>(&mut self);
}

/// For a *chunk*, the same depths of each panel, that is read in a few passes. Spreads the next chunk over them.
pub struct NextChunk {
    /// From a tile's first line to the first that it fetches, in bytes.
    distance: usize,
    /// How far the first panel has come.
    address: *const u8,
    panel_bytes: usize,
    bytes_per_line: usize,
}

impl NextChunk {
    /// Panels have `depth` lines. The last chunk is followed by the first of the next block, `block_lines` further on.
    #[inline(always)]
    pub fn new(chunk: Range<usize>, depth: usize, block_lines: usize, pass: usize, passes: usize) -> Self {
        let (next, bytes_per_line) = (if chunk.end < depth { chunk.end } else { block_lines }, LINE.div_ceil(passes));
        let distance = (next - chunk.start) * LINE + pass * chunk.len() * bytes_per_line;
        Self { distance, address: std::ptr::null(), panel_bytes: depth * LINE, bytes_per_line }
    }
}

impl Lookahead for NextChunk {
    #[inline(always)]
    fn begin(&mut self, first: *const Line, _: usize) {
        self.address = first.cast::<u8>().wrapping_add(self.distance);
    }

    #[inline(always)]
    fn step<const P: usize>(&mut self) {
        (0..P).for_each(|panel| prefetch_soon(self.address.wrapping_add(panel * self.panel_bytes)));
        self.address = self.address.wrapping_add(self.bytes_per_line);
    }
}

/// For a block that is read in many passes. Spreads the next block over them, with one prefetch in a step.
pub struct NextBlock {
    address: *const u8,
    bytes_per_line: usize,
}

impl NextBlock {
    /// `reads` is the number of lines in all steps together.
    #[inline(always)]
    pub fn new(block: &[Line], reads: usize) -> Self {
        Self { address: block.as_ptr_range().end.cast(), bytes_per_line: size_of_val(block).div_ceil(reads) }
    }
}

impl Lookahead for NextBlock {
    #[inline(always)]
    fn step<const P: usize>(&mut self) {
        prefetch(self.address);
        self.address = self.address.wrapping_add(P * self.bytes_per_line);
    }
}

/// For up to `RUNS` runs anywhere in memory, which take turns.
pub struct Scattered<const RUNS: usize> {
    /// How far each has come.
    addresses: [*const u8; RUNS],
    count: usize,
    turn: usize,
    bytes_per_line: usize,
}

impl<const RUNS: usize> Scattered<RUNS> {
    /// Covers `runs` while `reads` runs of their length are read, or as much of them as goes at that pace.
    #[inline(always)]
    pub fn new<'a>(runs: impl ExactSizeIterator<Item = &'a [Line]>, reads: usize) -> Self {
        let (count, mut addresses) = (runs.len(), [std::ptr::null(); RUNS]);
        addresses.iter_mut().zip(runs).for_each(|(address, run)| *address = run.as_ptr().cast());
        Self { addresses, count, turn: 0, bytes_per_line: (LINE * count).div_ceil(reads).min(LINE) }
    }
}

impl<const RUNS: usize> Lookahead for Scattered<RUNS> {
    #[inline(always)]
    fn step<const P: usize>(&mut self) {
        let address = &mut self.addresses[self.turn % RUNS];
        (0..P).for_each(|line| prefetch(address.wrapping_add(line * LINE)));
        *address = address.wrapping_add(P * self.bytes_per_line);
        self.turn = if self.turn + 1 < self.count { self.turn + 1 } else { 0 };
    }
}

/// Fetches a tile's whole share before it starts. With many passes that is little, and the tile's loop stays lean.
pub struct Bursts<const RUNS: usize>(pub Scattered<RUNS>);

impl<const RUNS: usize> Lookahead for Bursts<RUNS> {
    #[inline(always)]
    fn begin(&mut self, _: *const Line, lines: usize) {
        let Scattered { addresses, count, turn, bytes_per_line } = &mut self.0;
        let (address, bytes) = (&mut addresses[*turn % RUNS], lines * *bytes_per_line);
        prefetch_run(*address, bytes);
        *address = address.wrapping_add(bytes);
        *turn = if *turn + 1 < *count { *turn + 1 } else { 0 };
    }

    #[inline(always)]
    fn step<const P: usize>(&mut self) {}
}
