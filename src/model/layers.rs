//! A model's weights, loaded onto a back end.

use anyhow::Result;

use super::weight_map::{LayerParts, MixerParts, MtpParts, StackParts, WeightMap};
use crate::backend::{Backend, HeadNorms, Stored, StoredLinear};

pub enum Mixer<B: Backend> {
    Attention(Option<HeadNorms<B::Norm>>),
    Delta(B::Delta),
}

pub struct Layer<B: Backend> {
    pub mixer_norm: B::Norm,
    pub input: B::Matrix,
    pub mixer: Mixer<B>,
    /// Its number among the layers with this kind of mixer, which is its place in the pages or in the states.
    pub number: usize,
    pub output: B::Matrix,
    pub mlp_norm: B::Norm,
    pub gate_and_up: B::Matrix,
    pub down: B::Matrix,
}

pub struct Stack<B: Backend> {
    pub layers: Vec<Layer<B>>,
    pub norm: B::Norm,
}

pub struct Mtp<B: Backend> {
    /// A norm and a matrix for the embedding, and then for the hidden state. The sum of their results enters the stack.
    pub inputs: [(B::Norm, B::Matrix); 2],
    pub stack: Stack<B>,
}

pub struct Network<B: Backend> {
    embedding: Option<B::Matrix>,
    pub stack: Stack<B>,
    pub head: B::Matrix,
    pub mtp: Option<Mtp<B>>,
}

impl<B: Backend> Network<B> {
    pub fn load(backend: &B, parts: &WeightMap, epsilon: f32) -> Result<Self> {
        let mut loader = Loader { backend, epsilon, attention_layers: 0, delta_layers: 0 };
        Ok(Self {
            stack: loader.stack(&parts.stack)?,
            mtp: parts.mtp.as_ref().map(|mtp| loader.mtp(mtp)).transpose()?,
            embedding: parts.embedding.as_ref().map(|table| backend.load_embedding(table)).transpose()?,
            head: backend.load_head(&parts.head)?,
        })
    }

    pub fn embedding(&self) -> &B::Matrix {
        self.embedding.as_ref().unwrap_or(&self.head)
    }
}

struct Loader<'a, B> {
    backend: &'a B,
    epsilon: f32,
    attention_layers: usize,
    delta_layers: usize,
}

impl<B: Backend> Loader<'_, B> {
    fn norm(&self, weight: &Stored) -> Result<B::Norm> {
        self.backend.load_norm(weight, self.epsilon)
    }

    fn linear(&self, layer: &StoredLinear) -> Result<B::Matrix> {
        self.backend.load_linear(std::slice::from_ref(layer))
    }

    fn stack(&mut self, parts: &StackParts) -> Result<Stack<B>> {
        let layers = parts.layers.iter().map(|layer| self.layer(layer)).collect::<Result<_>>()?;
        Ok(Stack { layers, norm: self.norm(&parts.norm)? })
    }

    fn layer(&mut self, parts: &LayerParts) -> Result<Layer<B>> {
        let (mixer, count) = match &parts.mixer {
            MixerParts::Attention(norms) => {
                let load = |norms: &HeadNorms<Stored>| {
                    anyhow::Ok(HeadNorms { query: self.norm(&norms.query)?, key: self.norm(&norms.key)? })
                };
                (Mixer::Attention(norms.as_deref().map(load).transpose()?), &mut self.attention_layers)
            }
            MixerParts::Delta(shape, weights) => {
                (Mixer::Delta(self.backend.load_delta(shape, weights)?), &mut self.delta_layers)
            }
        };
        Ok(Layer {
            number: std::mem::replace(count, *count + 1),
            mixer,
            mixer_norm: self.norm(&parts.mixer_norm)?,
            input: self.backend.load_linear(&parts.inputs)?,
            output: self.linear(&parts.output)?,
            mlp_norm: self.norm(&parts.mlp_norm)?,
            gate_and_up: self.backend.load_gated(&parts.gate, &parts.up)?,
            down: self.linear(&parts.down)?,
        })
    }

    fn mtp(&mut self, parts: &MtpParts) -> Result<Mtp<B>> {
        let hidden = parts.join.rows();
        let input = |half: usize, norm: &Stored| {
            let columns = parts.join.read_columns(half * hidden..(half + 1) * hidden)?;
            anyhow::Ok((self.norm(norm)?, self.linear(&(&columns).into())?))
        };
        let inputs = [input(0, &parts.embedding_norm)?, input(1, &parts.hidden_norm)?];
        Ok(Mtp { inputs, stack: self.stack(&parts.stack)? })
    }
}
