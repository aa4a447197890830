//! Reads what differs between a model's layers: the mixer, the window, the rotary embedding and the kind of MLP.

use std::collections::HashSet;

use super::family::{Family, Rotaries, Windows};
use crate::backend::Window;
use crate::fields::{FieldError, Fields};

const MAX_LAYERS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerSpec {
    pub mixer: MixerSpec,
    /// Whether the MLP is a mixture of experts.
    pub has_experts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MixerSpec {
    Attention {
        window: Window,
        /// An index into the config's rotary embeddings, or `None` for a layer without RoPE.
        rotary: Option<usize>,
    },
    GatedDelta,
}

/// An entry of transformers' `layer_types`.
#[derive(Clone, Copy)]
enum LayerType {
    Full,
    Sliding(usize),
    Linear,
}

impl LayerSpec {
    /// The layer's window, or `None` if it has no attention.
    pub fn window(&self) -> Option<Window> {
        match self.mixer {
            MixerSpec::Attention { window, .. } => Some(window),
            MixerSpec::GatedDelta => None,
        }
    }

    /// Reads all layers. A window that covers the longest `context` hides nothing, so it becomes [`Window::Full`].
    pub fn read_all(fields: &mut Fields, family: &Family, context: usize) -> Result<Vec<Self>, FieldError> {
        const COUNT: &str = "num_hidden_layers";
        let count = fields.take_in(COUNT, 1..=MAX_LAYERS)?.ok_or_else(|| FieldError::missing(COUNT))?;
        let has_rope = read_rope_layers(fields, family, count)?;
        let types = read_layer_types(fields, family, &has_rope)?;
        let has_experts = read_expert_layers(fields, family, count)?;
        let local_rotary = usize::from(family.rotaries == Rotaries::GlobalAndLocal);
        let layer = |index: usize| {
            let attention = |window, rotary| MixerSpec::Attention { window, rotary: has_rope[index].then_some(rotary) };
            let mixer = match types[index] {
                LayerType::Full => attention(Window::Full, 0),
                LayerType::Sliding(size) if size >= context => attention(Window::Full, local_rotary),
                LayerType::Sliding(size) => attention(Window::Sliding(size), local_rotary),
                LayerType::Linear => MixerSpec::GatedDelta,
            };
            Self { mixer, has_experts: has_experts[index] }
        };
        let layers: Vec<_> = (0..count).map(layer).collect();
        match layers.iter().any(|layer| layer.window().is_some()) {
            true => Ok(layers),
            false => Err(FieldError::new("layer_types", "must have at least one full_attention")),
        }
    }
}

/// Reads a period, and returns for each layer whether it is the last of its period.
fn read_period(fields: &mut Fields, key: &str, default: usize, count: usize) -> Result<Vec<bool>, FieldError> {
    let period = fields.take_in(key, 1..=MAX_LAYERS)?.unwrap_or(default);
    Ok((1..=count).map(|nth| nth % period == 0).collect())
}

fn inverted(flags: &[bool]) -> Vec<bool> {
    flags.iter().map(|flag| !flag).collect()
}

fn read_rope_layers(fields: &mut Fields, family: &Family, count: usize) -> Result<Vec<bool>, FieldError> {
    if family.rotaries != Rotaries::SomeLayers {
        return Ok(vec![true; count]);
    }
    // Despite its name, this list has a 1 for each layer that has RoPE.
    match fields.take::<Vec<u8>>("no_rope_layers")? {
        Some(flags) if flags.len() < count => {
            Err(FieldError::new("no_rope_layers", "must have an entry for each layer"))
        }
        Some(flags) => Ok(flags[..count].iter().map(|&flag| flag != 0).collect()),
        None => Ok(inverted(&read_period(fields, "no_rope_layer_interval", 4, count)?)),
    }
}

fn read_layer_types(fields: &mut Fields, family: &Family, has_rope: &[bool]) -> Result<Vec<LayerType>, FieldError> {
    let count = has_rope.len();
    let may_slide = family.windows != Windows::Never
        && (!family.has_window_switch || fields.take_or("use_sliding_window", false)?);
    let sliding =
        if may_slide { fields.take_in("sliding_window", 1..=usize::MAX)? } else { None }.map(LayerType::Sliding);
    if let Some(names) = fields.take::<Vec<String>>("layer_types")? {
        let parse = |name: &String| match name.as_str() {
            "full_attention" => Ok(LayerType::Full),
            "linear_attention" if family.has_linear_attention => Ok(LayerType::Linear),
            "sliding_attention" if family.windows != Windows::Never => {
                let key = if may_slide { "a sliding_window" } else { "use_sliding_window" };
                sliding.ok_or_else(|| FieldError::new("layer_types", format!("{name:?} needs {key}")))
            }
            _ => Err(FieldError::new("layer_types", format!("{name:?} is not supported in a {family:?} model"))),
        };
        let mut types = names.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
        if types.len() < count && (family.windows != Windows::Never || family.has_linear_attention) {
            return Err(FieldError::new("layer_types", format!("must have an entry for each of the {count} layers")));
        }
        types.resize(count, LayerType::Full);
        return Ok(types);
    }
    let is_full = match family.windows {
        _ if family.has_linear_attention => read_period(fields, "full_attention_interval", 4, count)?,
        Windows::Never | Windows::AllLayers => vec![false; count],
        Windows::LastLayers => {
            let first: i64 = fields.take_or("max_window_layers", 28)?;
            (0..count as i64).map(|index| index < first).collect()
        }
        Windows::NopeLayers => has_rope.to_vec(),
        Windows::Pattern => read_period(fields, "sliding_window_pattern", 6, count)?,
    };
    let other = if family.has_linear_attention { LayerType::Linear } else { sliding.unwrap_or(LayerType::Full) };
    Ok(is_full.into_iter().map(|is_full| if is_full { LayerType::Full } else { other }).collect())
}

fn read_expert_layers(fields: &mut Fields, family: &Family, count: usize) -> Result<Vec<bool>, FieldError> {
    if !family.experts.as_ref().is_some_and(|experts| experts.has_dense_layers) {
        return Ok(vec![family.experts.is_some(); count]);
    }
    let dense: HashSet<usize> = fields.take_or("mlp_only_layers", HashSet::new())?;
    let is_sparse = read_period(fields, "decoder_sparse_step", 1, count)?;
    Ok((0..count).map(|index| is_sparse[index] && !dense.contains(&index)).collect())
}
