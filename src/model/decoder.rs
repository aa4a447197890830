//! The decoder of every family, written once over [`Backend`].

use std::ops::Range;

use anyhow::{Context, Result};

use super::weights::Weights;
use super::{Config, LOGIT_ROWS, Model};
use crate::backend::{Backend, HeadNorms, Plan, Rotary, Row, Stored, StoredLinear};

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
    selected: Rows,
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
        let embedding = embedding.map(|weight| StoredLinear { weight, bias: None });
        Ok(Self {
            layers: (0..config.attention.layers)
                .map(|index| Layer::load(&backend, config, weights, index))
                .collect::<Result<_>>()?,
            final_norm: backend
                .load_norm(&weights.tensor("norm.weight", &[config.hidden])?, config.norm_epsilon as f32)?,
            embedding: embedding.map(|table| backend.load_linear(&[table])).transpose()?,
            head: backend.load_head(head)?,
            rotary: config.rope.rotary(config.attention.head_size),
            config: config.clone(),
            cache: None,
            rows: Activations::default(),
            backend,
        })
    }
}

impl<B: Backend> Model for Decoder<B> {
    fn page_bytes(&self) -> usize {
        self.backend.page_bytes(&self.config.attention)
    }

    fn spare_bytes(&self, tokens: usize, context: usize) -> Result<usize> {
        let Config { hidden, intermediate, vocabulary, attention, .. } = &self.config;
        let (query, kv) = self.config.query_and_kv_widths();
        // Twice the live values, for conversions and temporaries.
        let values = 2 * (tokens * (4 * hidden + 2 * query + 2 * kv + 2 * intermediate) + LOGIT_ROWS * vocabulary);
        let step = values * size_of::<f32>() + self.backend.attention_scratch_bytes(attention, tokens, context);
        Ok(self.backend.free_memory()?.saturating_sub(step))
    }

    fn allocate_cache(&mut self, pages: usize) -> Result<()> {
        self.cache = None;
        self.cache = Some(self.backend.new_cache(&self.config.attention, pages)?);
        Ok(())
    }

    fn submit(&mut self, plan: &Plan) -> Result<()> {
        let backend = &self.backend;
        let Activations { residual, update, normed, wide, attended, selected } = &mut self.rows;
        let cache = self.cache.as_mut().context("the cache is not allocated")?;
        let step = backend.begin(plan, &self.rotary, cache)?;
        backend.embed(self.embedding.as_ref().unwrap_or(&self.head), &plan.tokens, residual)?;
        for (index, layer) in self.layers.iter().enumerate() {
            backend.add_norm(residual, (index > 0).then_some(update), &layer.attention_norm, normed)?;
            backend.linear(normed, &layer.qkv, wide)?;
            backend.attention(&step, cache, index, layer.head_norms.as_ref(), wide, attended)?;
            // The cache is now complete, so the rest of the last layer matters only to the wanted rows.
            if index + 1 == self.layers.len() && plan.wanted.len() < plan.tokens.len() {
                if plan.wanted.is_empty() {
                    return Ok(());
                }
                for rows in [&mut *residual, &mut *attended] {
                    backend.select(rows, &plan.wanted, selected)?;
                    std::mem::swap(rows, selected);
                }
            }
            backend.linear(attended, &layer.output, update)?;
            backend.add_norm(residual, Some(update), &layer.mlp_norm, normed)?;
            backend.gated_linear(normed, &layer.gate_and_up, wide)?;
            backend.linear(wide, &layer.down, update)?;
        }
        backend.add_norm(residual, Some(update), &self.final_norm, normed)
    }

    fn collect(&mut self, wanted: Range<usize>) -> Result<Vec<Row<'_>>> {
        let wanted: Vec<u32> = wanted.map(|row| row as u32).collect();
        self.backend.select(&self.rows.normed, &wanted, &mut self.rows.selected)?;
        self.backend.head(&self.rows.selected, &self.head)
    }
}
