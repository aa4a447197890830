//! A checkpoint's tensors, arranged for the decoder. The matrices stay on disk until a back end loads them.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::layer_spec::LayerSpec;
use super::pooling::Projection;
use super::weights_digest::WeightFiles;
use crate::backend::{DeltaShape, HeadNorms, StoredDelta, StoredExperts, StoredLinear, StoredMlp, StoredTensor};

/// The weights of a layer's attention or Gated DeltaNet, apart from its input and output projections.
pub enum MixerWeights {
    Attention(Option<Box<HeadNorms<StoredTensor>>>),
    GatedDelta(DeltaShape, Box<StoredDelta>),
}

pub enum MlpWeights {
    Dense(Box<StoredMlp>),
    Experts(Box<StoredExperts>),
}

impl MlpWeights {
    /// The routed experts, and the MLP that every token goes through: the dense one, or the shared expert.
    fn routed_and_common(&self) -> (&[StoredMlp], Option<&StoredMlp>) {
        match self {
            Self::Dense(mlp) => (&[], Some(mlp)),
            Self::Experts(layer) => (&layer.experts, layer.shared.as_ref().map(|shared| &shared.mlp)),
        }
    }

    fn all_mut(&mut self) -> Vec<&mut StoredMlp> {
        match self {
            Self::Dense(mlp) => vec![mlp],
            Self::Experts(layer) => {
                layer.experts.iter_mut().chain(layer.shared.as_mut().map(|shared| &mut shared.mlp)).collect()
            }
        }
    }

    fn experts(&self) -> Option<&StoredExperts> {
        if let Self::Experts(layer) = self { Some(layer) } else { None }
    }
}

fn mlp_params(mlp: &StoredMlp) -> usize {
    3 * mlp.down.weight.count()
}

/// The parameters of the router, and of the shared expert's gate.
fn router_params(layer: &StoredExperts) -> usize {
    layer.router.count() + layer.shared.as_ref().map_or(0, |shared| shared.gate.count())
}

pub struct LayerWeights {
    pub spec: LayerSpec,
    pub input_norm: StoredTensor,
    /// The mixer's input projections, such as Q, K and V. A back end fuses them into one matrix, in this order.
    pub inputs: Vec<StoredLinear>,
    pub mixer: MixerWeights,
    pub output: StoredLinear,
    pub mlp_norm: StoredTensor,
    pub mlp: MlpWeights,
    /// Sandwich norms: one for the output of the mixer, and one for that of the MLP.
    pub output_norms: Option<[StoredTensor; 2]>,
}

impl LayerWeights {
    /// The layer's matrices, in the groups that a back end fuses.
    fn fused(&self) -> impl Iterator<Item = Vec<&StoredTensor>> {
        let (routed, common) = self.mlp.routed_and_common();
        let mlps = routed.iter().chain(common);
        let mlps = mlps.flat_map(|mlp| [vec![&mlp.gate.weight, &mlp.up.weight], vec![&mlp.down.weight]]);
        [self.inputs.iter().map(|input| &input.weight).collect(), vec![&self.output.weight]].into_iter().chain(mlps)
    }

    /// The number of parameters that one token reads.
    fn active_params(&self) -> usize {
        let mixer: usize = self.inputs.iter().chain([&self.output]).map(|linear| linear.weight.count()).sum();
        let chosen = |layer: &StoredExperts| router_params(layer) + layer.shape.top_k * mlp_params(&layer.experts[0]);
        mixer + self.mlp.routed_and_common().1.map_or(0, mlp_params) + self.mlp.experts().map_or(0, chosen)
    }

    /// Returns each matrix with its role. `layer` is this layer's index, and `layers` is the number of layers.
    fn matrices_mut(&mut self, layer: usize, layers: usize) -> impl Iterator<Item = (Role, &mut StoredTensor)> {
        let values = Role::Values { layer, layers };
        let roles = match self.mixer {
            MixerWeights::Attention(_) => [Role::Other, Role::Keys, values, Role::Other],
            // A Gated DeltaNet layer has its value projection in its first matrix, with the queries and keys.
            MixerWeights::GatedDelta(..) => [values, Role::Other, Role::Other, Role::Other],
        };
        let output = if self.spec.window().is_some() { Role::AttentionOutput } else { Role::Other };
        let mlps = self.mlp.all_mut().into_iter().flat_map(move |StoredMlp { gate, up, down }| {
            [(Role::Other, gate), (Role::Other, up), (Role::Down { layer, layers }, down)]
        });
        let all = roles.into_iter().zip(&mut self.inputs).chain([(output, &mut self.output)]).chain(mlps);
        all.map(|(role, matrix)| (role, &mut matrix.weight))
    }
}

/// A matrix's role in the model. `--quantize q4_k_m` gives more bits to some roles.
#[derive(Clone, Copy)]
pub enum Role {
    Head,
    Keys,
    Values { layer: usize, layers: usize },
    AttentionOutput,
    Down { layer: usize, layers: usize },
    Other,
}

/// A run of layers, and the final norm before the LM head.
pub struct StackWeights {
    pub layers: Vec<LayerWeights>,
    pub norm: StoredTensor,
}

/// The multi-token prediction (MTP) head. It drafts the next token from a token's embedding and the hidden state of the
/// position before that token.
pub struct MtpWeights {
    pub embedding_norm: StoredTensor,
    pub hidden_norm: StoredTensor,
    /// A projection of the embedding and the hidden state, concatenated in that order.
    pub fc: StoredTensor,
    pub stack: StackWeights,
}

pub struct WeightMap {
    /// `None` if the embedding is tied to the LM head.
    pub embedding: Option<StoredTensor>,
    pub stack: StackWeights,
    pub lm_head: StoredTensor,
    pub mtp: Option<MtpWeights>,
    /// The layers after pooling, if the model embeds or classifies.
    pub projection: Arc<Projection>,
    /// See [`super::weights::Weights::has_per_tensor_types`].
    pub has_per_tensor_types: bool,
    pub files: WeightFiles,
}

impl WeightMap {
    /// The layers of the main stack, and then that of the MTP head.
    pub fn all_layers(&self) -> impl Iterator<Item = &LayerWeights> {
        self.stack.layers.iter().chain(self.mtp.iter().flat_map(|mtp| &mtp.stack.layers))
    }

    /// All matrices but the routers, in the groups that a back end fuses. The LM head comes first.
    pub fn fused(&self) -> impl Iterator<Item = Vec<&StoredTensor>> {
        let unfused = [&self.lm_head].into_iter().chain(&self.embedding).chain(self.mtp.as_ref().map(|mtp| &mtp.fc));
        unfused.map(|matrix| vec![matrix]).chain(self.all_layers().flat_map(LayerWeights::fused))
    }

    /// All matrices but the routers, which no conversion applies to.
    pub fn matrices_mut(&mut self) -> impl Iterator<Item = (Role, &mut StoredTensor)> {
        let (fc, mtp_layers) = self.mtp.as_mut().map(|mtp| (&mut mtp.fc, &mut mtp.stack.layers)).unzip();
        // The MTP layer comes after the last layer but is left out of the count, so the other layers keep their roles.
        let count = self.stack.layers.len();
        let layers = self.stack.layers.iter_mut().chain(mtp_layers.into_iter().flatten()).enumerate();
        let others = self.embedding.iter_mut().chain(fc).map(|matrix| (Role::Other, matrix));
        let layers = layers.flat_map(move |(index, layer)| layer.matrices_mut(index, count));
        [(Role::Head, &mut self.lm_head)].into_iter().chain(others).chain(layers)
    }

    /// The sorted names of the encodings that the matrices have, without duplicates.
    pub fn encodings(&self) -> Vec<String> {
        let names: BTreeSet<_> = self.fused().flatten().map(|matrix| matrix.encoding().to_string()).collect();
        names.into_iter().collect()
    }

    pub fn is_quantized(&self) -> bool {
        self.fused().flatten().any(|matrix| matrix.encoding().is_quantized())
    }

    /// The number of parameters in the LM head, which every step reads.
    pub fn head_params(&self) -> usize {
        self.lm_head.count()
    }

    /// The number of parameters that one token reads in the main stack. Only its top k experts count.
    pub fn layer_params(&self) -> usize {
        self.stack.layers.iter().map(LayerWeights::active_params).sum()
    }

    /// Like [`WeightMap::layer_params`], for the MTP head.
    pub fn mtp_params(&self) -> usize {
        self.mtp.as_ref().map_or(0, |mtp| mtp.fc.count() + mtp.stack.layers[0].active_params())
    }

    /// The number of parameters in all routed experts of the main stack.
    pub fn routed_expert_params(&self) -> usize {
        self.stack.layers.iter().flat_map(|layer| layer.mlp.routed_and_common().0).map(mlp_params).sum()
    }

    /// The number of parameters in all routers, which every back end keeps in f32.
    pub fn router_params(&self) -> usize {
        self.all_layers().filter_map(|layer| layer.mlp.experts()).map(router_params).sum()
    }

    /// The number of routed experts in a layer that has any.
    pub fn num_experts(&self) -> usize {
        self.all_layers().find_map(|layer| layer.mlp.experts()).map_or(0, |layer| layer.shape.num_experts)
    }
}
