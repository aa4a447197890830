//! Activations on the device, padded to a few sizes so that steps recur and can be replayed.

use std::sync::Arc;

use anyhow::Result;

use super::gpu::{Address, Buffer, Gpu};

/// Marks a row or a query that only pads a step.
pub const PADDING: u32 = u32::MAX;
pub const PADDED_ROWS: [usize; 12] = [16, 32, 64, 96, 128, 192, 256, 384, 512, 1024, 1536, 2048];

/// Beyond the largest size, rows are a multiple of it and then one of the sizes.
pub fn pad_rows(rows: usize) -> usize {
    let largest = PADDED_ROWS[PADDED_ROWS.len() - 1];
    let rest = PADDED_ROWS.into_iter().find(|&size| size >= rows % largest).filter(|_| !rows.is_multiple_of(largest));
    rows / largest * largest + rest.unwrap_or(0)
}

pub fn pad_width(width: usize) -> usize {
    width.next_multiple_of(64)
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Precision {
    /// The residual, and the results of products.
    #[default]
    Wide,
    /// The inputs of products.
    Narrow,
}

#[derive(Clone, Copy, Default)]
pub struct View {
    pub address: Address,
    /// Padded. Rows of padding hold anything, and no other row depends on them.
    pub rows: usize,
    pub width: usize,
    pub precision: Precision,
}

impl View {
    /// In values.
    pub fn stride(&self) -> usize {
        pad_width(self.width)
    }

    pub fn row_bytes(&self) -> usize {
        self.stride() * if self.precision == Precision::Wide { 4 } else { 2 }
    }

    /// For a kernel that reads this view: panics unless it has been written, with the precision that the kernel
    /// assumes.
    #[track_caller]
    pub fn expect(self, precision: Precision) -> Self {
        assert!(self.address != 0 && self.precision == precision);
        self
    }
}

/// Keeps a buffer for each width, so that the padding of narrow rows stays zero and no queued address goes stale.
#[derive(Default)]
pub struct Activations {
    buffers: Vec<(usize, Precision, Buffer)>,
    pub view: View,
}

impl Activations {
    /// A new buffer gets room for `most_rows`, so that only the first step allocates.
    pub fn reshape(
        &mut self,
        gpu: &Arc<Gpu>,
        rows: usize,
        width: usize,
        precision: Precision,
        most_rows: usize,
    ) -> Result<View> {
        let view = View { address: 0, rows, width, precision };
        let fits = |entry: &&(usize, Precision, Buffer)| {
            (entry.0, entry.1) == (width, precision) && entry.2.bytes >= rows * view.row_bytes()
        };
        let address = match self.buffers.iter().find(fits) {
            Some((_, _, buffer)) => buffer.address,
            None => {
                self.buffers
                    .push_mut((width, precision, Buffer::zeroed(gpu, rows.max(most_rows) * view.row_bytes())?))
                    .2
                    .address
            }
        };
        self.view = View { address, ..view };
        Ok(self.view)
    }

    /// The buffer behind the view.
    pub fn buffer(&self) -> Option<&Buffer> {
        self.buffers.iter().map(|(_, _, buffer)| buffer).find(|buffer| buffer.address == self.view.address)
    }
}
