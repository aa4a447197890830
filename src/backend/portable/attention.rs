//! Paged attention, built from gathers and batched matmuls.

use std::ops::Range;

use anyhow::Result;
use candle_core::{D, DType, Device, Tensor};

use super::metal_limits::{gather_rows, matmul, scatter_rows};
use super::norm::Norm;
use crate::backend::plan::slot;
use crate::backend::{AttentionShape, HeadNorms, PAGE_TOKENS, PageId, Plan, Rotary};

/// The maximum number of elements in a batch's keys or scores. A batch with a single query may exceed it.
const MAX_BATCH_VALUES: usize = 1 << 23;
/// The score of a masked position. It is finite because Metal compiles with fast math.
const MASKED: f32 = -1e30;

pub fn scratch_bytes(shape: &AttentionShape, tokens: usize, context: usize) -> usize {
    let batch = MAX_BATCH_VALUES.max(context * shape.kv_heads * shape.head_size);
    // Nine buffers have a batch's size: three copies each of the keys and the values (gathered, converted to f32 and
    // transposed), and three of the scores (raw, masked and after softmax). The rest is for all masks and slots.
    (9 * batch + 2 * tokens * context) * size_of::<f32>()
}

/// The KV cache. Each layer has one `[slots, kv heads × head size]` tensor for its keys, and one for its values.
pub struct Cache {
    layers: Vec<[Tensor; 2]>,
    shape: AttentionShape,
}

impl Cache {
    pub fn new(shape: AttentionShape, pages: usize, dtype: DType, device: &Device) -> Result<Self> {
        // On Metal, candle rounds the size of a zeroed buffer up to a power of two, but not that of an upload.
        let zeros_device = if device.is_metal() { &Device::Cpu } else { device };
        let size = (pages * PAGE_TOKENS, shape.kv_heads * shape.head_size);
        let zeros = || Tensor::zeros(size, dtype, zeros_device)?.to_device(device);
        let layers = (0..shape.layers).map(|_| Ok([zeros()?, zeros()?])).collect::<Result<_>>()?;
        Ok(Self { layers, shape })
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
        let slots = |page: PageId| (0..PAGE_TOKENS).map(move |position| slot(&[page], position) as u32);
        let from = Tensor::from_iter(plan.copies.iter().flat_map(|copy| slots(copy.from)), device)?;
        let to = self.scatter_ids(&Tensor::from_iter(plan.copies.iter().flat_map(|copy| slots(copy.to)), device)?)?;
        self.layers.iter().flatten().try_for_each(|table| scatter_rows(table, &to, &gather_rows(table, &from)?))
    }
}

/// Consecutive query rows of one sequence.
struct QueryBlock<'a> {
    rows: Range<usize>,
    /// The number of positions that the last row attends to.
    context: usize,
    pages: &'a [PageId],
}

/// Query blocks of equal length that are computed in one batched matmul. All are padded to the longest context.
struct Batch {
    rows: Tensor,
    slots: Tensor,
    /// The additive causal mask, of shape `[blocks, 1, length, context]`.
    mask: Tensor,
}

impl Batch {
    fn new(blocks: &[QueryBlock], device: &Device) -> Result<Self> {
        let length = blocks[0].rows.len();
        let context = blocks.iter().map(|block| block.context).max().unwrap_or(0);
        let (mut slots, mut mask) = (Vec::new(), Vec::new());
        for block in blocks {
            slots.extend((0..block.context).map(|at| slot(block.pages, at) as u32));
            slots.extend((block.context..context).map(|_| u32::MAX));
            for position in block.context - length..block.context {
                mask.extend((0..context).map(|at| if at <= position { 0.0 } else { MASKED }));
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

pub struct Step {
    cosines: Tensor,
    sines: Tensor,
    scatter_ids: Tensor,
    batches: Vec<Batch>,
    /// For each row of the step, its index in the concatenated outputs of the batches.
    order: Tensor,
}

impl Step {
    pub fn new(plan: &Plan, rotary: &Rotary, cache: &Cache, device: &Device) -> Result<Self> {
        cache.copy_pages(plan, device)?;
        let AttentionShape { query_heads, kv_heads, head_size, .. } = cache.shape;
        let mut blocks = Vec::new();
        for span in &plan.spans {
            let length = (MAX_BATCH_VALUES / (query_heads * span.positions().end)).max(1);
            for start in span.rows.clone().step_by(length) {
                let rows = start..span.rows.end.min(start + length);
                let context = span.position + rows.end - span.rows.start;
                blocks.push(QueryBlock { rows, context, pages: &span.pages });
            }
        }
        // Blocks are batched by bucket, so padding at most doubles a context or brings it to 256.
        let bucket = |block: &QueryBlock| (block.rows.len(), block.context.next_power_of_two().max(256));
        blocks.sort_by_key(bucket);
        let mut batches = Vec::new();
        for group in blocks.chunk_by(|a, b| bucket(a) == bucket(b)) {
            let (length, context) = bucket(&group[0]);
            let values = context * (kv_heads * head_size).max(query_heads * length);
            for batch in group.chunks((MAX_BATCH_VALUES / values).max(1)) {
                batches.push(Batch::new(batch, device)?);
            }
        }
        let mut order = vec![0; plan.tokens.len()];
        for (row, index) in blocks.iter().flat_map(|block| block.rows.clone()).zip(0u32..) {
            order[row] = index;
        }
        let (cosines, sines) = rotary.table(plan.positions());
        let angles = (plan.tokens.len(), rotary.frequencies.len());
        Ok(Self {
            cosines: Tensor::from_vec(cosines, angles, device)?,
            sines: Tensor::from_vec(sines, angles, device)?,
            scatter_ids: cache.scatter_ids(&Tensor::from_iter(plan.slots().map(|slot| slot as u32), device)?)?,
            batches,
            order: Tensor::from_iter(order, device)?,
        })
    }

    pub fn attend(&self, cache: &Cache, layer: usize, norms: Option<&HeadNorms<Norm>>, qkv: &Tensor) -> Result<Tensor> {
        let AttentionShape { query_heads, kv_heads, head_size, .. } = cache.shape;
        let tokens = qkv.dim(0)?;
        let heads = qkv.reshape((tokens, (), head_size))?;
        let queries = self.apply_rope(&heads.narrow(1, 0, query_heads)?, norms.map(|norms| &norms.query))?;
        let keys = self.apply_rope(&heads.narrow(1, query_heads, kv_heads)?, norms.map(|norms| &norms.key))?;
        let values = heads.narrow(1, query_heads + kv_heads, kv_heads)?;
        let tables = &cache.layers[layer];
        for (table, rows) in tables.iter().zip([keys, values]) {
            let rows = rows.to_dtype(table.dtype())?.contiguous()?.flatten_from(D::Minus2)?;
            scatter_rows(table, &self.scatter_ids, &rows)?;
        }
        let queries = (queries / (head_size as f64).sqrt())?;
        let outputs = self.batches.iter().map(|batch| batch.attend(&queries, tables, &cache.shape));
        let output = gather_rows(&Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, 0)?, &self.order)?;
        if qkv.dim(1)? == cache.shape.qkv_width() {
            return Ok(output);
        }
        let gates = qkv.narrow(1, cache.shape.qkv_width(), cache.shape.output_width())?.contiguous()?;
        Ok((output * candle_nn::ops::sigmoid(&gates)?)?)
    }

    fn apply_rope(&self, heads: &Tensor, norm: Option<&Norm>) -> Result<Tensor> {
        let heads = heads.contiguous()?;
        let heads = norm.map_or(Ok(heads.clone()), |norm| norm.apply(&heads))?;
        let (size, rotary_dim) = (heads.dim(2)?, 2 * self.cosines.dim(1)?);
        let rotated = heads.narrow(2, 0, rotary_dim)?.contiguous()?.unsqueeze(0)?;
        let rotated = candle_nn::rotary_emb::rope_thd(&rotated, &self.cosines, &self.sines)?.squeeze(0)?;
        if rotary_dim == size {
            return Ok(rotated);
        }
        Ok(Tensor::cat(&[rotated, heads.narrow(2, rotary_dim, size - rotary_dim)?.contiguous()?], 2)?)
    }
}
