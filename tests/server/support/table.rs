//! Builds a real checkpoint that acts as a bigram model: the test sets the logits that follow each token, so the
//! expected results can be worked out by hand.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use serde_json::json;
use tokenizers::{AddedToken, Tokenizer};

use super::{Server, fixture};

/// The embedding is one-hot, so the final norm multiplies it by the square root of this.
const HIDDEN_SIZE: usize = 1024;
const NORM_GAIN: f32 = 32.0;
const VOCAB_SIZE: usize = 400;
const HEAD_DIM: usize = 64;
/// The logit of every token that the test does not list.
const DEFAULT_LOGIT: f32 = -30.0;

pub struct Table {
    tokenizer: Tokenizer,
    default_row: Vec<(u32, f32)>,
    rows: HashMap<u32, Vec<(u32, f32)>>,
    nan_token: Option<u32>,
}

impl Table {
    /// A model that gives the same logits after every token.
    pub fn constant(logits: &[(&str, f32)]) -> Self {
        let tokenizer = Tokenizer::from_file(fixture("qwen3/tokenizer.json")).unwrap();
        let mut table = Self { tokenizer, default_row: Vec::new(), rows: HashMap::new(), nan_token: None };
        table.default_row = table.row(logits);
        table
    }

    /// A model that generates `pieces` after any prompt, and then `<|im_end|>`. Each piece is one token, and all must
    /// differ.
    pub fn script(pieces: &[&str]) -> Self {
        Self::constant(&[]).reciting(pieces)
    }

    /// Like [`Self::script`], with this model's tokenizer.
    pub fn reciting(mut self, pieces: &[&str]) -> Self {
        self.default_row = self.row(&[(pieces[0], 30.0)]);
        let followers = pieces[1..].iter().chain(&["<|im_end|>"]);
        pieces.iter().zip(followers).fold(self, |table, (piece, next)| table.after(piece, &[(next, 30.0)]))
    }

    /// Sets the logits that follow the token `piece`.
    pub fn after(mut self, piece: &str, logits: &[(&str, f32)]) -> Self {
        let (id, row) = (self.id(piece), self.row(logits));
        self.rows.insert(id, row);
        self
    }

    /// Replaces the text of a token, so that the tokenizer no longer has `token`.
    pub fn rename_token(mut self, token: &str, other: &str) -> Self {
        self.tokenizer = self.tokenizer.to_string(false).unwrap().replace(token, other).parse().unwrap();
        self
    }

    /// Makes a token's embedding NaN.
    pub fn with_nan_embedding(mut self, piece: &str) -> Self {
        self.nan_token = Some(self.id(piece));
        self
    }

    fn row(&mut self, logits: &[(&str, f32)]) -> Vec<(u32, f32)> {
        logits.iter().map(|&(piece, logit)| (self.id(piece), logit)).collect()
    }

    /// The id of a piece. `#17` means the id 17. Any other text that is not yet a single token is added as one.
    fn id(&mut self, piece: &str) -> u32 {
        if let Some(id) = piece.strip_prefix('#') {
            return id.parse().unwrap();
        }
        if self.tokenizer.encode(piece, false).unwrap().len() != 1 {
            self.tokenizer.add_tokens([AddedToken::from(piece, false).normalized(false)]).unwrap();
        }
        self.tokenizer.encode(piece, false).unwrap().get_ids()[0]
    }

    /// Tokenizes `text`, and returns its ids as pieces of the form `#17`.
    pub fn pieces_of(text: &str) -> Vec<String> {
        let encoding = Self::constant(&[]).tokenizer.encode(text, false).unwrap();
        encoding.get_ids().iter().map(|id| format!("#{id}")).collect()
    }

    pub fn serve(&self, flags: &[&str]) -> Server {
        self.serve_with_config("", flags)
    }

    pub fn serve_with_config(&self, config: &str, flags: &[&str]) -> Server {
        let folder = tempfile::tempdir().unwrap();
        self.write(folder.path());
        Server::with_config(folder.path(), config, flags)
    }

    pub fn write(&self, folder: &Path) {
        let (mut embedding, mut head) =
            (vec![0.0; VOCAB_SIZE * HIDDEN_SIZE], vec![DEFAULT_LOGIT / NORM_GAIN; VOCAB_SIZE * HIDDEN_SIZE]);
        for token in 0..VOCAB_SIZE {
            embedding[token * HIDDEN_SIZE + token] = if self.nan_token == Some(token as u32) { f32::NAN } else { 1.0 };
            for &(next, logit) in self.rows.get(&(token as u32)).unwrap_or(&self.default_row) {
                head[next as usize * HIDDEN_SIZE + token] = logit / NORM_GAIN;
            }
        }
        let matrix = |values| Tensor::from_vec(values, (VOCAB_SIZE, HIDDEN_SIZE), &Device::Cpu).unwrap();
        let mut tensors = vec![("model.embed_tokens".to_owned(), matrix(embedding)), ("lm_head".into(), matrix(head))];
        for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
            tensors.push((format!("model.{name}"), Tensor::ones(HIDDEN_SIZE, DType::F32, &Device::Cpu).unwrap()));
        }
        for name in ["self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up", "self_attn.o", "mlp.down"] {
            let shape = if ["self_attn.o", "mlp.down"].contains(&name) {
                (HIDDEN_SIZE, HEAD_DIM)
            } else {
                (HEAD_DIM, HIDDEN_SIZE)
            };
            tensors
                .push((format!("model.layers.0.{name}_proj"), Tensor::zeros(shape, DType::F32, &Device::Cpu).unwrap()));
        }
        let narrowed =
            tensors.into_iter().map(|(name, tensor)| (name + ".weight", tensor.to_dtype(DType::BF16).unwrap()));
        candle_core::safetensors::save(&narrowed.collect(), folder.join("model.safetensors")).unwrap();

        let config = json!({
            "model_type": "llama", "vocab_size": VOCAB_SIZE, "hidden_size": HIDDEN_SIZE, "intermediate_size": HEAD_DIM, "head_dim": HEAD_DIM,
            "num_hidden_layers": 1, "num_attention_heads": 1, "rms_norm_eps": 0.0, "max_position_embeddings": 4096,
        });
        std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
        self.tokenizer.save(folder.join("tokenizer.json"), false).unwrap();
        std::fs::copy(fixture("qwen3/tokenizer_config.json"), folder.join("tokenizer_config.json")).unwrap();
        std::fs::copy(fixture("templates/json_calls.jinja"), folder.join("chat_template.jinja")).unwrap();
    }
}
