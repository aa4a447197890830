//! The sizes that matrices are padded to. Row counts take one of a few sizes, so that a device can replay a step that
//! it has seen before.

/// The sentinel for "none" in the kernels' data. It marks, for example, the rows and queries that only pad a step.
pub const PADDING: u32 = u32::MAX;
pub const PADDED_ROWS: [usize; 20] =
    [1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536, 1792, 2048];
pub const MAX_PADDED_ROWS: usize = PADDED_ROWS[PADDED_ROWS.len() - 1];
/// Every buffer of rows has room for a multiple of this many, and BLAS and the router may compute all of them.
pub const ROW_MULTIPLE: usize = 16;

/// Rounds up to the next of [`PADDED_ROWS`]. A larger count becomes a multiple of [`MAX_PADDED_ROWS`] plus one of those
/// sizes.
pub fn pad_rows(rows: usize) -> usize {
    let rest = rows % MAX_PADDED_ROWS;
    rows - rest + PADDED_ROWS.into_iter().find(|&size| rest > 0 && size >= rest).unwrap_or(0)
}

/// The most rows whose buffer, with all its padding, has no more than `limit` rows.
pub fn rows_that_fit(limit: usize) -> usize {
    let rest = limit % MAX_PADDED_ROWS;
    limit - rest + PADDED_ROWS.into_iter().rfind(|size| size.next_multiple_of(ROW_MULTIPLE) <= rest).unwrap_or(0)
}

pub fn pad_width(width: usize) -> usize {
    width.next_multiple_of(64)
}

/// The head size in the KV cache and the queries, which are padded with zeros to fit cooperative matrices.
pub fn pad_head(size: usize) -> usize {
    size.next_multiple_of(16)
}

/// Copies rows, and pads each with zeros to `width`.
pub fn pad_each<T: Copy + Default>(width: usize, rows: std::slice::Chunks<T>) -> Vec<T> {
    let mut padded = vec![T::default(); rows.len() * width];
    padded.chunks_mut(width).zip(rows).for_each(|(padded, row)| padded[..row.len()].copy_from_slice(row));
    padded
}
