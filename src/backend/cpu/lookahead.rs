//! Ways to fetch what will be read later, a little for each line that is multiplied now, so that memory and arithmetic
//! overlap. They change no result.
//!
//! An Intel core reaches its full bandwidth only with several ascending runs at once, each in a 4 kB page of its own.
//! An AMD core does best with one.

use super::simd::{Line, prefetch, prefetch_run, prefetch_soon};
use super::tile::TILE_PANELS;

const LINE: usize = size_of::<Line>();

/// How far ahead each panel is fetched while a few rows stream through it.
pub const AHEAD_BYTES: usize = 2048;

pub trait Lookahead {
    /// A tile starts, which reads so many lines of the panels from `_panel` on.
    #[inline(always)]
    fn begin(&mut self, _panel: usize, _lines: usize) {}

    /// The tile reads one line of each of its `P` panels.
    fn step<const P: usize>(&mut self);
}

/// For a *chunk*, the same depths of each panel, that is read in a few passes. Spreads a later chunk over them.
pub struct LaterChunk {
    /// Where this pass starts to fetch the first panel.
    start: *const u8,
    address: *const u8,
    panel_bytes: usize,
    bytes_per_line: usize,
}

impl LaterChunk {
    /// `start` is in the first of the panels.
    #[inline(always)]
    pub fn new(start: *const u8, panel_bytes: usize, bytes_per_line: usize) -> Self {
        Self { start, address: start, panel_bytes, bytes_per_line }
    }
}

impl Lookahead for LaterChunk {
    #[inline(always)]
    fn begin(&mut self, panel: usize, _: usize) {
        self.address = self.start.wrapping_add(panel * self.panel_bytes);
    }

    #[inline(always)]
    fn step<const P: usize>(&mut self) {
        (0..P).for_each(|panel| prefetch_soon(self.address.wrapping_add(panel * self.panel_bytes)));
        self.address = self.address.wrapping_add(self.bytes_per_line);
    }
}

/// For a block that one row reads, one panel at a time or all four side by side. Each step fetches its share of one.
pub struct PanelsInTurn {
    block: *const u8,
    streams: usize,
    stream_bytes: usize,
    step_bytes: usize,
    /// How far into a stream the fetching has come. Past its end comes the same stream of the next block.
    offset: usize,
    turn: usize,
}

impl PanelsInTurn {
    /// A panel is read in so many `steps`.
    #[inline(always)]
    pub fn new(block: &[Line], steps: usize, streams: usize) -> Self {
        let (stream_bytes, step_bytes) = (size_of_val(block) / streams, size_of_val(block) / (TILE_PANELS * steps));
        let offset = AHEAD_BYTES.min(stream_bytes);
        Self { block: block.as_ptr().cast(), streams, stream_bytes, step_bytes, offset, turn: 0 }
    }

    /// A step reads at most so many lines.
    #[inline(always)]
    pub fn step(&mut self, lines: usize) {
        let mut address = self.block.wrapping_add(self.offset);
        if self.streams > 1 {
            let stream = self.turn + if self.offset < self.stream_bytes { 0 } else { self.streams - 1 };
            address = address.wrapping_add(stream * self.stream_bytes);
            self.turn = (self.turn + 1) % TILE_PANELS;
        }
        self.offset += if self.turn == 0 { self.step_bytes } else { 0 };
        (0..lines).for_each(|line| prefetch_soon(address.wrapping_add(line * LINE)));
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
    fn begin(&mut self, _: usize, lines: usize) {
        let Scattered { addresses, count, turn, bytes_per_line } = &mut self.0;
        let (address, bytes) = (&mut addresses[*turn % RUNS], lines * *bytes_per_line);
        prefetch_run(*address, bytes);
        *address = address.wrapping_add(bytes);
        *turn = if *turn + 1 < *count { *turn + 1 } else { 0 };
    }

    #[inline(always)]
    fn step<const P: usize>(&mut self) {}
}
