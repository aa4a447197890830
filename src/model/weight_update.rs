//! Opens the checkpoint of a weight update, and checks that it can replace the running model's weights.

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::config::Multipliers;
use super::files::Folder;
use super::location::{Format, find_on_disk};
use super::pooling::{Classifier, Pooling};
use super::rope::Rope;
use super::weight_finder::LM_HEAD;
use super::weights::Weights;
use super::{Checkpoint, Config, WeightMap, gguf, safetensors, saved_pooling};
use crate::backend::{AttentionShape, DeltaShape, ExpertsShape};

/// The folder that `--weights-root` names, and the properties of the served model that new weights must share.
pub struct WeightSource {
    /// It is canonical.
    pub root: PathBuf,
    config: Config,
    pooling: Option<Pooling>,
    has_own_head: bool,
    with_mtp: bool,
    encodings: String,
}

/// Summarises the matrices' encodings. An update must keep them, because the memory plan and the fingerprint depend on
/// them.
fn describe_encodings(weight_map: &WeightMap) -> String {
    if !weight_map.has_per_tensor_types {
        return "the floats of a plain checkpoint".into();
    }
    let bytes: usize = weight_map.fused().flatten().map(|matrix| matrix.encoding().bytes(matrix.count())).sum();
    format!("{bytes} bytes of {}", weight_map.encodings().join("+"))
}

impl WeightSource {
    pub fn new(root: &Path, served: &Checkpoint, with_mtp: bool) -> Result<Self> {
        let root = root.canonicalize().ok().filter(|root| root.is_dir());
        Ok(Self {
            root: root.context("--weights-root must be a folder that exists")?,
            config: served.config.clone(),
            pooling: served.pooling.clone().ok(),
            has_own_head: served.generates() && !served.config.tie_word_embeddings,
            encodings: describe_encodings(&served.weight_map(with_mtp)?),
            with_mtp,
        })
    }

    /// `path` is a folder or a GGUF file, and a relative path starts at the root. Every fault of a checkpoint except
    /// bad values and read errors is found here, while the old weights are still being served.
    pub fn open(&self, path: &Path) -> Result<WeightMap> {
        let path = self.root.join(path);
        // Any path outside the root gives the error of an empty folder, so that the error reveals nothing about it.
        let is_inside = path.canonicalize().is_ok_and(|path| path.starts_with(&self.root));
        let folder = Folder { path: path.clone(), root: Some(self.root.clone()) };
        let found = is_inside.then(|| find_on_disk(&path, Some(&self.root))).transpose()?;
        let ((config, weights), classifier) = match found {
            Some((folder, Format::Gguf(name))) => (gguf::open_weights(&folder, &name)?, None),
            _ => (safetensors::open_weights(&folder)?, Classifier::read(&folder)?),
        };
        check_same_config(&config, &self.config)?;
        check_same("classifier", &classifier.as_ref(), &self.pooling.as_ref().and_then(|own| own.classifier.as_ref()))?;
        ensure!(!self.has_own_head || weights.has(LM_HEAD), "it has no {LM_HEAD}, which the served model has");
        let pooling =
            self.pooling.as_ref().map(|served| updated_pooling(served, &folder, &config, &*weights)).transpose()?;
        let weight_map = WeightMap::find_pooled(&config, &*weights, pooling.as_ref(), self.with_mtp)?;
        let (new, served) = (describe_encodings(&weight_map), &self.encodings);
        ensure!(new == *served, "its weights are {new}, where the served ones are {served}");
        Ok(weight_map)
    }
}

/// If the served layers after pooling have weights, the update must have new ones.
fn updated_pooling(served: &Pooling, folder: &Folder, config: &Config, weights: &dyn Weights) -> Result<Pooling> {
    if !served.projection.has_weights() {
        return Ok(served.clone());
    }
    let new = saved_pooling::read(folder, config, weights)?.context("it lacks the served model's modules.json")?;
    let layout = |pooling: &Pooling| {
        (pooling.modes.clone(), pooling.width(config.hidden_size), pooling.projection.ends_normalized())
    };
    check_same("pooling", &layout(&new), &layout(served)).map(|()| new)
}

/// Fails with the name and both values of the first field that differs.
fn check_same_config(new: &Config, served: &Config) -> Result<()> {
    // The pattern has no `..`, so a new field must be listed here. The fields after `;` are compared separately.
    macro_rules! compare {
        ($new:expr, $served:expr, $type:ident { $($field:ident),* $(; $($nested:ident),*)? }) => {
            let $type { $($field,)* $($($nested: _,)*)? } = $new;
            $(check_same(stringify!($field), $field, &$served.$field)?;)*
        };
    }
    check_same("family", &new.family, &served.family)?;
    check_same("num_hidden_layers", &new.layers.len(), &served.layers.len())?;
    for (index, (new, served)) in new.layers.iter().zip(&served.layers).enumerate() {
        check_same(&format!("layers[{index}]"), new, served)?;
    }
    compare!(new, served, Config {
        vocab_size, hidden_size, intermediate_size, rms_norm_eps, max_context_len, tie_word_embeddings, qkv_bias,
        o_proj_bias, mlp_bias; family, layers, attention, delta, experts, ropes, multipliers
    });
    compare!(&new.attention, served.attention, AttentionShape { layers, query_heads, kv_heads, head_size });
    compare!(
        &new.multipliers,
        served.multipliers,
        Multipliers { embedding_multiplier, attention_multiplier, residual_multiplier, logits_scaling }
    );
    // The families and the layers are equal, so both configs have the same rotary embeddings and kinds of layers.
    for (new, served) in new.ropes.iter().zip(&served.ropes) {
        compare!(new, served, Rope { theta, scaling, rotary_dim });
    }
    if let (Some(new), Some(served)) = (&new.experts, &served.experts) {
        compare!(
            new,
            served,
            ExpertsShape { num_experts, top_k, hidden_size, intermediate_size, shared_intermediate_size, renormalize }
        );
    }
    if let (Some(new), Some(served)) = (&new.delta, &served.delta) {
        compare!(new, served, DeltaShape { layers, key_heads, value_heads, key_size, value_size, conv_kernel_size });
    }
    Ok(())
}

fn check_same<T: PartialEq + Debug>(name: &str, new: &T, served: &T) -> Result<()> {
    ensure!(new == served, "its config gives `{name}: {new:?}` where the served model has `{name}: {served:?}`");
    Ok(())
}
