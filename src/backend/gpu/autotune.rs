//! Times the matmul's tiles on a model's matrices, and chooses the fastest for each number of rows.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::device::{Buffer, Device};
use super::disk_cache::DiskCache;
use super::ops::{Matmul, Op, Precision, View, Weights};
use super::padding::{PADDED_ROWS, pad_width};
use super::tiles::Tile;
use crate::backend::Activation;

/// More rows than this take a large tile.
const MAX_TIMED_ROWS: usize = 1024;
/// Fewer rows than this are timed only if the device has a tile of just that height. Otherwise they share its choice.
const MIN_TIMED_ROWS: usize = 8;
/// After this time on one shape, the larger row counts get the tiles that fit them.
const TIME_PER_SHAPE: Duration = Duration::from_secs(1);
/// A timing repeats a matmul until it lasts about this long.
const SAMPLE_TIME: Duration = Duration::from_micros(500);
const MAX_REPEATS: usize = 32;

/// The fastest tile for each timed row count, in ascending order.
#[derive(Default, Deserialize, Serialize)]
pub struct TileChoices(Vec<(usize, Tile)>);

impl TileChoices {
    pub fn for_rows(&self, rows: usize) -> Tile {
        self.0.iter().find(|(timed, _)| rows <= *timed).map_or(Tile::fitting(rows), |&(_, tile)| tile)
    }
}

/// Finds the fastest tiles for the matrices of a model that have one shape and one encoding.
pub struct TileAutotuner<'a> {
    pub device: &'a Arc<dyn Device>,
    /// Describes the shape and the encoding.
    pub name: String,
    /// A timing takes them in turn, so that the weights come from memory as in a step, unless L2 holds them all.
    pub matrices: &'a [Weights],
    pub inputs: usize,
    pub activation: Option<Activation>,
    pub max_rows: usize,
}

impl TileAutotuner<'_> {
    /// Returns the choices that `cache` remembers for this card, or else times the tiles.
    ///
    /// # Safety
    ///
    /// The matrices must exist, and have the stated shape.
    pub unsafe fn choose(&self, cache: &DiskCache) -> Result<TileChoices> {
        let device = self.device.timing_key(self.matrices[0].format);
        let key = format!("tiles of {} up to {} rows on {device}", self.name, self.max_rows);
        if let Some(choices) = cache.get(&key).and_then(|text| serde_json::from_str(&text).ok()) {
            return Ok(choices);
        }
        let (start, mut choices) = (Instant::now(), TileChoices::default());
        let row_bytes = 4 * pad_width(self.inputs.max(self.matrices[0].outputs));
        let max_rows = self.max_rows.min(self.device.properties().max_buffer_bytes / row_bytes);
        let is_timed = |&rows: &usize| rows >= MIN_TIMED_ROWS || self.device.tile_height(Tile::Small, rows) == rows;
        for rows in PADDED_ROWS.into_iter().filter(is_timed).take_while(|&rows| rows <= max_rows.min(MAX_TIMED_ROWS)) {
            // SAFETY: the caller guarantees the matrices.
            let (_, tile) = *choices.0.push_mut((rows, unsafe { self.fastest(rows) }?));
            // More rows only add to a large tile's lead.
            if tile == Tile::Large || start.elapsed() > TIME_PER_SHAPE {
                break;
            }
        }
        tracing::debug!("timed the tiles of {}: {:?}", self.name, choices.0);
        cache.put(&key, &serde_json::to_string(&choices)?);
        Ok(choices)
    }

    /// # Safety
    ///
    /// As for [`TileAutotuner::choose`].
    unsafe fn fastest(&self, rows: usize) -> Result<Tile> {
        let allocate = |width, precision| -> Result<_> {
            let shape = View { rows, width, precision, ..View::default() };
            let buffer = Buffer::zeroed(self.device, shape.bytes())?;
            Ok((View { at: buffer.start(), ..shape }, buffer))
        };
        let (activation, outputs) = (self.activation, self.matrices[0].outputs);
        let (input, _input) = allocate(self.inputs, Precision::Half)?;
        let (output, _output) = allocate(outputs, activation.map_or(Precision::F32, |_| Precision::Half))?;
        let time = |tile: Tile, repeats: usize| -> Result<Duration> {
            let (tile_rows, bias, groups) = (self.device.tile_height(tile, rows), None, None);
            let matmul =
                |&weights| Matmul { input, weights, bias, activation, output, first_column: 0, tile_rows, groups };
            let ops: Vec<_> = self.matrices.iter().cycle().take(repeats).map(matmul).map(Op::Matmul).collect();
            // SAFETY: the caller guarantees the matrices, and both views lie in buffers that outlive the call.
            Ok(unsafe { self.device.time(&ops) }? / repeats as u32)
        };
        let mut best = (Duration::MAX, Tile::fitting(rows));
        for &tile in Tile::candidates(rows) {
            // The first run also loads the kernel and wakes the card.
            let mut least = time(tile, 1)?;
            let repeats = (SAMPLE_TIME.div_duration_f64(least) as usize).clamp(1, MAX_REPEATS);
            for _ in 0..if least < 20 * SAMPLE_TIME { 3 } else { 0 } {
                least = least.min(time(tile, repeats)?);
            }
            best = std::cmp::min_by_key(best, (least, tile), |(time, _)| *time);
        }
        Ok(best.1)
    }
}
