//! Paged attention, built from gathers and batched matmuls.

use std::ops::Range;

use anyhow::{Result, ensure};
use candle_core::{D, DType, Device, Tensor};

use super::bytes::{from_bytes, to_bytes};
use super::metal_limits::{gather_rows, matmul, scatter_rows};
use super::norm::Norm;
use crate::backend::{AttentionLayer, AttentionShape, CacheSpec, PAGE_TOKENS, PageId, PageTable, Plan, Rotary, Window};

/// The maximum number of elements in a batch's keys or scores. A batch with a single query may exceed it.
const MAX_BATCH_VALUES: usize = 1 << 23;
/// The score of a masked position. It is finite because Metal compiles with fast math.
const MASKED: f32 = -1e30;

pub fn scratch_bytes(CacheSpec { shape, windows }: &CacheSpec, tokens: usize, context: usize) -> usize {
    let batch = MAX_BATCH_VALUES.max(context * shape.kv_heads * shape.head_size);
    // Nine buffers have a batch's size: three copies each of the keys and the values (gathered, converted to f32 and
    // transposed), and three of the scores (raw, masked and after softmax). The rest is for all masks and slots.
    let visible = windows.iter().map(|window| context.min(context - window.first_position(context) + tokens));
    (9 * batch + 2 * tokens * visible.sum::<usize>()) * size_of::<f32>()
}

/// The KV cache. Each layer of a page has one `[slots, kv heads × head size]` tensor for its keys, and one for its
/// values.
pub struct Cache {
    layers: Vec<[Tensor; 2]>,
    shape: AttentionShape,
    windows: Vec<Window>,
}

impl Cache {
    /// Allocates `pages` for each group.
    pub fn new(CacheSpec { shape, windows }: &CacheSpec, pages: usize, dtype: DType, device: &Device) -> Result<Self> {
        // On Metal, candle rounds the size of a zeroed buffer up to a power of two, but not that of an upload.
        let zeros_device = if device.is_metal() { &Device::Cpu } else { device };
        let size = (pages * windows.len() * PAGE_TOKENS, shape.kv_heads * shape.head_size);
        // candle's gather on CUDA has 32-bit offsets, which would wrap around into other sequences' pages.
        ensure!(
            !device.is_cuda() || size.0 * size.1 <= 1 << 32,
            "the portable back end cannot address so large a cache"
        );
        let zeros = || Tensor::zeros(size, dtype, zeros_device)?.to_device(device);
        let layers = (0..shape.layers).map(|_| Ok([zeros()?, zeros()?])).collect::<Result<_>>()?;
        Ok(Self { layers, shape: *shape, windows: windows.clone() })
    }

    /// Views of a page's keys and values in each of the first `layers`.
    fn page(&self, page: PageId, layers: usize) -> Result<Vec<Tensor>> {
        let tables = self.layers[..layers].iter().flatten();
        tables.map(|table| Ok(table.narrow(0, page as usize * PAGE_TOKENS, PAGE_TOKENS)?)).collect()
    }

    pub fn read_page(&self, page: PageId, layers: usize) -> Result<Vec<u8>> {
        to_bytes(&self.page(page, layers)?)
    }

    pub fn write_page(&mut self, page: PageId, layers: usize, bytes: &[u8]) -> Result<()> {
        let slots = page * PAGE_TOKENS as u32..(page + 1) * PAGE_TOKENS as u32;
        let ids = self.scatter_ids(&Tensor::from_iter(slots, self.layers[0][0].device())?)?;
        let mut parts = self.layers.iter().flatten().zip(from_bytes(bytes, &self.page(page, layers)?)?);
        parts.try_for_each(|(table, rows)| scatter_rows(table, &ids, &rows))
    }

    fn scatter_ids(&self, slots: &Tensor) -> Result<Tensor> {
        let width = self.shape.kv_heads * self.shape.head_size;
        Ok(slots.unsqueeze(1)?.broadcast_as((slots.elem_count(), width))?.contiguous()?)
    }

    fn copy_pages(&self, plan: &Plan, device: &Device) -> Result<()> {
        if plan.copies.is_empty() {
            return Ok(());
        }
        // All sources are read before any destination is written. This equals copying in the plan's order, because no
        // copy reads the result of another.
        let slots = |page: PageId| page * PAGE_TOKENS as u32..(page + 1) * PAGE_TOKENS as u32;
        let from = Tensor::from_iter(plan.copies.iter().flat_map(|copy| slots(copy.from)), device)?;
        let to = self.scatter_ids(&Tensor::from_iter(plan.copies.iter().flat_map(|copy| slots(copy.to)), device)?)?;
        self.layers.iter().flatten().try_for_each(|table| scatter_rows(table, &to, &gather_rows(table, &from)?))
    }
}

/// Consecutive query rows of one sequence.
struct QueryBlock<'a> {
    rows: Range<usize>,
    /// The positions that any of the rows attends to. The last is that of the last row.
    context: Range<usize>,
    table: &'a PageTable,
}

/// Query blocks of equal length that are computed in one batched matmul. All are padded to the longest context.
struct Batch {
    rows: Tensor,
    slots: Tensor,
    /// The additive mask of causality and the window, of shape `[blocks, 1, length, context]`.
    mask: Tensor,
}

impl Batch {
    fn new(blocks: &[QueryBlock], window: Window, device: &Device) -> Result<Self> {
        let length = blocks[0].rows.len();
        let context = blocks.iter().map(|block| block.context.len()).max().unwrap_or(0);
        let (mut slots, mut mask) = (Vec::new(), Vec::new());
        for block in blocks {
            slots.extend(block.context.clone().map(|at| block.table.slot(at) as u32));
            slots.extend((block.context.len()..context).map(|_| u32::MAX));
            for position in block.context.end - length..block.context.end {
                let (visible, all) = (window.first_position(position)..=position, block.context.start..);
                mask.extend(all.take(context).map(|at| if visible.contains(&at) { 0.0 } else { MASKED }));
            }
        }
        Ok(Self {
            rows: Tensor::from_iter(blocks.iter().flat_map(|block| block.rows.clone()).map(|row| row as u32), device)?,
            slots: Tensor::from_iter(slots, device)?,
            mask: Tensor::from_vec(mask, (blocks.len(), 1, length, context), device)?,
        })
    }

    /// `queries` is `[tokens, query heads, head size]`, and the result `[rows, query heads × head size]`.
    fn attend(&self, queries: &Tensor, [keys, values]: &[Tensor; 2], shape: &AttentionShape) -> Result<Tensor> {
        let AttentionShape { query_heads, kv_heads, head_size, .. } = *shape;
        let (blocks, _, length, context) = self.mask.dims4()?;
        let by_head = |rows: Tensor, heads: usize| -> Result<Tensor> {
            let rows = rows.to_dtype(DType::F32)?.reshape((blocks, (), heads, head_size))?;
            // The queries that share a KV head become the rows of one matmul, so keys and values are not repeated.
            Ok(rows.transpose(1, 2)?.contiguous()?.reshape((blocks * kv_heads, (), head_size))?)
        };
        let queries = by_head(gather_rows(queries, &self.rows)?, query_heads)?;
        let keys = by_head(gather_rows(keys, &self.slots)?, kv_heads)?;
        let values = by_head(gather_rows(values, &self.slots)?, kv_heads)?;

        let scores = matmul(&queries, &keys.t()?)?.reshape((blocks, query_heads, length, context))?;
        let weights = candle_nn::ops::softmax_last_dim(&scores.broadcast_add(&self.mask)?)?;
        let output = matmul(&weights.reshape((blocks * kv_heads, (), context))?, &values)?;
        let output = output.reshape((blocks, query_heads, length, head_size))?.transpose(1, 2)?;
        Ok(output.contiguous()?.reshape((blocks * length, ()))?)
    }
}

/// A step's metadata for one group of layers.
struct GroupStep {
    scatter_ids: Tensor,
    batches: Vec<Batch>,
    /// For each row of the step, its index in the concatenated outputs of the batches.
    order: Tensor,
}

impl GroupStep {
    fn new(plan: &Plan, group: usize, cache: &Cache, device: &Device) -> Result<Self> {
        let (AttentionShape { query_heads, kv_heads, head_size, .. }, window) = (cache.shape, cache.windows[group]);
        let mut blocks = Vec::new();
        for span in &plan.spans {
            let visible = span.positions().end - window.first_position(span.position);
            let length = (MAX_BATCH_VALUES / (query_heads * visible)).max(1);
            for start in span.rows.clone().step_by(length) {
                let (rows, position) =
                    (start..span.rows.end.min(start + length), span.position + start - span.rows.start);
                let context = window.first_position(position)..position + rows.len();
                blocks.push(QueryBlock { rows, context, table: &span.page_tables[group] });
            }
        }
        // Blocks are batched by bucket, so padding at most doubles a context or brings it to 256.
        let bucket = |block: &QueryBlock| (block.rows.len(), block.context.len().next_power_of_two().max(256));
        blocks.sort_by_key(bucket);
        let mut batches = Vec::new();
        for equals in blocks.chunk_by(|a, b| bucket(a) == bucket(b)) {
            let (length, context) = bucket(&equals[0]);
            let values = context * (kv_heads * head_size).max(query_heads * length);
            for batch in equals.chunks((MAX_BATCH_VALUES / values).max(1)) {
                batches.push(Batch::new(batch, window, device)?);
            }
        }
        let mut order = vec![0; plan.tokens.len()];
        for (row, index) in blocks.iter().flat_map(|block| block.rows.clone()).zip(0u32..) {
            order[row] = index;
        }
        let slots = Tensor::from_iter(plan.slots(group).map(|slot| slot as u32), device)?;
        Ok(Self { scatter_ids: cache.scatter_ids(&slots)?, batches, order: Tensor::from_iter(order, device)? })
    }
}

pub struct Step {
    /// The cosines and the sines of each rotary embedding.
    angles: Vec<[Tensor; 2]>,
    groups: Vec<GroupStep>,
}

impl Step {
    pub fn new(plan: &Plan, rotaries: &[Rotary], cache: &Cache, device: &Device) -> Result<Self> {
        cache.copy_pages(plan, device)?;
        let angles = |rotary: &Rotary| {
            let ((cosines, sines), shape) =
                (rotary.table(plan.positions()), (plan.tokens.len(), rotary.frequencies.len()));
            Ok([Tensor::from_vec(cosines, shape, device)?, Tensor::from_vec(sines, shape, device)?])
        };
        let groups = (0..cache.windows.len()).map(|group| GroupStep::new(plan, group, cache, device));
        Ok(Self { angles: rotaries.iter().map(angles).collect::<Result<_>>()?, groups: groups.collect::<Result<_>>()? })
    }

    pub fn attend(&self, cache: &Cache, layer: &AttentionLayer<Norm>, qkv: &Tensor) -> Result<Tensor> {
        let AttentionShape { query_heads, kv_heads, head_size, .. } = cache.shape;
        let (group, tables) = (&self.groups[layer.cache_group], &cache.layers[layer.cache_index]);
        let (norms, angles) = (layer.norms.as_ref(), layer.rotary.map(|index| &self.angles[index]));
        let heads = qkv.reshape((qkv.dim(0)?, (), head_size))?;
        let queries = norm_and_rope(&heads.narrow(1, 0, query_heads)?, norms.map(|norms| &norms.query), angles)?;
        let keys = norm_and_rope(&heads.narrow(1, query_heads, kv_heads)?, norms.map(|norms| &norms.key), angles)?;
        let values = heads.narrow(1, query_heads + kv_heads, kv_heads)?;
        for (table, rows) in tables.iter().zip([keys, values]) {
            let rows = rows.to_dtype(table.dtype())?.contiguous()?.flatten_from(D::Minus2)?;
            scatter_rows(table, &group.scatter_ids, &rows)?;
        }
        let queries = (queries * f64::from(layer.scale))?;
        let outputs = group.batches.iter().map(|batch| batch.attend(&queries, tables, &cache.shape));
        let output = gather_rows(&Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, 0)?, &group.order)?;
        if !layer.has_output_gate {
            return Ok(output);
        }
        let gates = qkv.narrow(1, cache.shape.qkv_width(), cache.shape.output_width())?.contiguous()?;
        Ok((output * candle_nn::ops::sigmoid(&gates)?)?)
    }
}

fn norm_and_rope(heads: &Tensor, norm: Option<&Norm>, angles: Option<&[Tensor; 2]>) -> Result<Tensor> {
    let heads = heads.contiguous()?;
    let heads = norm.map_or(Ok(heads.clone()), |norm| norm.apply(&heads))?;
    let Some([cosines, sines]) = angles else { return Ok(heads) };
    let (size, rotary_dim) = (heads.dim(2)?, 2 * cosines.dim(1)?);
    let rotated = heads.narrow(2, 0, rotary_dim)?.contiguous()?.unsqueeze(0)?;
    let rotated = candle_nn::rotary_emb::rope_thd(&rotated, cosines, sines)?.squeeze(0)?;
    if rotary_dim == size {
        return Ok(rotated);
    }
    Ok(Tensor::cat(&[rotated, heads.narrow(2, rotary_dim, size - rotary_dim)?.contiguous()?], 2)?)
}
