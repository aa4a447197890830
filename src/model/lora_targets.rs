//! The linear layers of a model that adapters can change, under transformers' names.

use crate::backend::LoraTarget;
use crate::model::weight_finder::gated_query_rows;
use crate::model::{Config, MixerSpec};

/// The fused matrices of a layer.
#[derive(Clone, Copy)]
pub enum LayerMatrix {
    Input,
    Output,
    GateUp,
    Down,
}

impl LayerMatrix {
    /// Its index among the model's targets.
    pub fn target(self, layer: usize) -> usize {
        4 * layer + self as usize
    }
}

/// One part of a fused matrix.
pub struct Part {
    /// A module's name, such as `layers.0.self_attn.q_proj`.
    pub module: String,
    pub module_outputs: usize,
    /// The module's outputs that belong to this part, unless all do.
    pub rows: Option<Vec<usize>>,
}

pub struct Target {
    pub inputs: usize,
    /// In the order in which [`crate::model::WeightMap`] fuses them. A layer of experts has none.
    pub parts: Vec<Part>,
}

impl Target {
    /// All targets, in the order of [`LayerMatrix::target`].
    pub fn all_of(config: &Config) -> Vec<Self> {
        let (hidden, inner, (query, kv)) = (config.hidden_size, config.intermediate_size, config.query_and_kv_widths());
        let mut targets = Vec::new();
        for (layer, spec) in config.layers.iter().enumerate() {
            let part = |name: &str, module_outputs| Part {
                module: format!("layers.{layer}.{name}"),
                module_outputs,
                rows: None,
            };
            if let Some(delta) = config.delta.filter(|_| spec.mixer == MixerSpec::GatedDelta) {
                let (values, heads) = (delta.output_width(), delta.value_heads);
                let parts = [("qkv", delta.channels()), ("z", values), ("b", heads), ("a", heads)]
                    .map(|(name, outputs)| part(&format!("linear_attn.in_proj_{name}"), outputs));
                targets.push(Self { inputs: hidden, parts: parts.into() });
                targets.push(Self { inputs: values, parts: vec![part("linear_attn.out_proj", hidden)] });
            } else {
                let mut parts =
                    vec![part("self_attn.q_proj", query), part("self_attn.k_proj", kv), part("self_attn.v_proj", kv)];
                if config.family.has_output_gate {
                    let [queries, gates] = gated_query_rows(config)
                        .map(|rows| Part { rows: Some(rows), ..part("self_attn.q_proj", 2 * query) });
                    parts[0] = queries;
                    parts.push(gates);
                }
                targets.push(Self { inputs: hidden, parts });
                targets.push(Self { inputs: query, parts: vec![part("self_attn.o_proj", hidden)] });
            }
            let if_dense = |parts| if spec.has_experts { Vec::new() } else { parts };
            targets.push(Self {
                inputs: hidden,
                parts: if_dense(vec![part("mlp.gate_proj", inner), part("mlp.up_proj", inner)]),
            });
            targets.push(Self { inputs: inner, parts: if_dense(vec![part("mlp.down_proj", hidden)]) });
        }
        targets
    }

    pub fn sizes(&self) -> LoraTarget {
        let outputs = |part: &Part| part.rows.as_ref().map_or(part.module_outputs, Vec::len);
        LoraTarget { inputs: self.inputs, parts: self.parts.iter().map(outputs).collect() }
    }
}
