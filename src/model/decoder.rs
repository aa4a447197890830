//! The decoder of every family, written once over [`Backend`].

use anyhow::{Context, Result};

use super::weights::Weights;
use super::{Config, Model};
use crate::backend::{Backend, Capacity, HeadNorms, Plan, Query, Rotary, Row, Stored};

struct Layer<B: Backend> {
    attention_norm: B::Norm,
    qkv: B::Matrix,
    head_norms: Option<HeadNorms<B::Norm>>,
    output: B::Matrix,
    mlp_norm: B::Norm,
    gate_and_up: B::Matrix,
    down: B::Matrix,
}

impl<B: Backend> Layer<B> {
    fn load(backend: &B, config: &Config, weights: &Weights, index: usize) -> Result<Self> {
        let &Config { hidden, intermediate, qkv_bias, mlp_bias, .. } = config;
        let (query, kv) = config.query_and_kv_widths();
        let linear =
            |name, outputs, inputs, bias| weights.linear(&format!("layers.{index}.{name}"), outputs, inputs, bias);
        let norm = |name, width| {
            backend.load_norm(
                &weights.tensor(&format!("layers.{index}.{name}.weight"), &[width])?,
                config.norm_epsilon as f32,
            )
        };
        let head_norms = || -> Result<_> {
            let size = config.attention.head_size;
            Ok(HeadNorms { query: norm("self_attn.q_norm", size)?, key: norm("self_attn.k_norm", size)? })
        };
        Ok(Self {
            attention_norm: norm("input_layernorm", hidden)?,
            qkv: backend.load_linear(&[
                linear("self_attn.q_proj", query, hidden, qkv_bias)?,
                linear("self_attn.k_proj", kv, hidden, qkv_bias)?,
                linear("self_attn.v_proj", kv, hidden, qkv_bias)?,
            ])?,
            head_norms: config.head_norms.then(head_norms).transpose()?,
            output: backend.load_linear(&[linear("self_attn.o_proj", hidden, query, config.output_bias)?])?,
            mlp_norm: norm("post_attention_layernorm", hidden)?,
            gate_and_up: backend.load_gated(
                &linear("mlp.gate_proj", intermediate, hidden, mlp_bias)?,
                &linear("mlp.up_proj", intermediate, hidden, mlp_bias)?,
            )?,
            down: backend.load_linear(&[linear("mlp.down_proj", hidden, intermediate, mlp_bias)?])?,
        })
    }
}

/// Kept from step to step, so that their memory is reused.
#[derive(Default)]
struct Activations<Rows> {
    residual: Rows,
    /// What the last block adds to the residual.
    update: Rows,
    normed: Rows,
    /// Queries, keys and values, or the MLP's inner rows.
    wide: Rows,
    attended: Rows,
    /// The wanted rows of `residual` and `attended`, in the last layer.
    wanted: [Rows; 2],
    head_input: Rows,
}

pub struct Decoder<B: Backend> {
    backend: B,
    config: Config,
    rotary: Rotary,
    /// `None` when the head serves as the embedding.
    embedding: Option<B::Matrix>,
    layers: Vec<Layer<B>>,
    final_norm: B::Norm,
    head: B::Matrix,
    cache: Option<B::Cache>,
    rows: Activations<B::Rows>,
}

impl<B: Backend> Decoder<B> {
    pub fn load(
        backend: B,
        config: &Config,
        weights: &Weights,
        head: &Stored,
        embedding: Option<Stored>,
    ) -> Result<Self> {
        let mut decoder = Self {
            layers: (0..config.attention.layers)
                .map(|index| Layer::load(&backend, config, weights, index))
                .collect::<Result<_>>()?,
            final_norm: backend
                .load_norm(&weights.tensor("norm.weight", &[config.hidden])?, config.norm_epsilon as f32)?,
            embedding: embedding.map(|table| backend.load_embedding(&table)).transpose()?,
            head: backend.load_head(head)?,
            rotary: config.rope.rotary(config.attention.head_size),
            config: config.clone(),
            cache: None,
            rows: Activations::default(),
            backend,
        };
        decoder.backend.finish_loading().map(|()| decoder)
    }

    pub fn variant(&self) -> String {
        self.backend.variant()
    }
}

impl<B: Backend> Model for Decoder<B> {
    fn page_bytes(&self) -> usize {
        self.backend.page_bytes(&self.config.attention)
    }

    fn step_bytes(&self, capacity: Capacity) -> usize {
        let Config { hidden, intermediate, vocabulary, attention, .. } = &self.config;
        let (query, kv) = self.config.query_and_kv_widths();
        // Twice the live values, for conversions and temporaries.
        let values =
            2 * (capacity.tokens * (4 * hidden + 2 * query + 2 * kv + 3 * intermediate) + B::LOGIT_ROWS * vocabulary);
        values * size_of::<f32>() + self.backend.attention_scratch_bytes(attention, capacity)
    }

    fn allocate_cache(&mut self, capacity: Capacity) -> Result<()> {
        self.cache = None;
        self.cache = Some(self.backend.new_cache(&self.config.attention, capacity)?);
        Ok(())
    }

    fn submit(&mut self, plan: &Plan) -> Result<()> {
        let backend = &self.backend;
        let Activations { residual, update, normed, wide, attended, wanted, .. } = &mut self.rows;
        let cache = self.cache.as_mut().context("the cache is not allocated")?;
        let step = backend.begin(plan, &self.rotary, cache)?;
        backend.embed(self.embedding.as_ref().unwrap_or(&self.head), &plan.tokens, residual)?;
        for (index, layer) in self.layers.iter().enumerate() {
            backend.add_norm(residual, (index > 0).then_some(update), &layer.attention_norm, normed)?;
            backend.linear(normed, &layer.qkv, wide)?;
            backend.attention(&step, cache, index, layer.head_norms.as_ref(), wide, attended)?;
            let is_last = index + 1 == self.layers.len();
            // The cache is now complete, so the rest of the last layer matters only to the wanted rows.
            let [residual, attended] = match plan.wanted.len() {
                0 if is_last => return backend.finish_without_head(),
                count if is_last && count < plan.tokens.len() => {
                    backend.select(residual, &plan.wanted, &mut wanted[0])?;
                    backend.select(attended, &plan.wanted, &mut wanted[1])?;
                    wanted.each_mut()
                }
                _ => [&mut *residual, &mut *attended],
            };
            backend.linear(attended, &layer.output, update)?;
            backend.add_norm(residual, Some(update), &layer.mlp_norm, normed)?;
            backend.gated_linear(normed, &layer.gate_and_up, wide)?;
            backend.linear(wide, &layer.down, update)?;
            if is_last {
                backend.add_norm(residual, Some(update), &self.final_norm, normed)?;
            }
        }
        Ok(())
    }

    fn max_queries(&self) -> usize {
        B::LOGIT_ROWS
    }

    fn prepares_rows(&self) -> bool {
        B::PREPARES_ROWS
    }

    fn collect(&mut self, mut queries: Vec<Query>) -> Result<Vec<Row<'_>>> {
        let (first, last) =
            queries.first().zip(queries.last()).map(|(a, b)| (a.row, b.row)).context("no row is wanted")?;
        let rows: Vec<u32> = (first as u32..=last as u32).collect();
        queries.iter_mut().for_each(|query| query.row -= first);
        self.backend.select(&self.rows.normed, &rows, &mut self.rows.head_input)?;
        self.backend.head(&self.rows.head_input, &self.head, &queries)
    }
}
