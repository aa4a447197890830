use std::path::Path;

use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Map, Value, json};

use super::header::{Header, TensorInfo};
use super::shards::{GgufFile, RawTensor, RawTensors};
use super::types::TensorType;
use super::weights::GgufWeights;
use crate::backend::Region;
use crate::fields::Fields;
use crate::model::WeightMap;
use crate::model::config::Config;
use crate::model::files::Folder;
use crate::model::rope::{Rope, RopeScaling};
use crate::model::weights::Weights;
use crate::text::Tokenizer;

const FIXTURES: &str = "tests/fixtures/gguf";

#[test]
fn random_blocks_of_every_type_have_the_values_that_the_gguf_package_gives() {
    let tensors = super::shards::open(&Folder::new(FIXTURES), "blocks.gguf").unwrap().tensors;
    let values = |name: &str| {
        let (tensor, kind) = (&tensors[name], TensorType::from_id(tensors[name].type_id).unwrap());
        kind.stored(tensor.region.clone(), &tensor.shape).unwrap().values().unwrap()
    };
    let names: Vec<_> = tensors.keys().filter_map(|name| name.strip_suffix(".values")).collect();
    assert_eq!(names.len(), 13);
    for name in names {
        assert_eq!(values(name), values(&format!("{name}.values")), "{name}");
    }
}

#[test]
fn fused_experts_and_experts_with_tensors_of_their_own_equal_stacked_ones() {
    let read = |edit: &dyn Fn(&mut RawTensors)| {
        let GgufFile { mut metadata, mut tensors, .. } =
            super::shards::open(&Folder::new(FIXTURES), "mixtral.gguf").unwrap();
        edit(&mut tensors);
        let (config, weights) = GgufWeights::open(&mut metadata, tensors).unwrap();
        let map = WeightMap::find(&config, &weights, false).unwrap();
        map.fused().flatten().map(|matrix| matrix.values().unwrap()).collect::<Vec<_>>()
    };
    let take_experts = |tensors: &mut RawTensors, name: &str| {
        let RawTensor { region, shape, type_id } = tensors.remove(&format!("blk.1.ffn_{name}_exps.weight")).unwrap();
        let bytes = TensorType::from_id(type_id).unwrap().bytes(&shape).unwrap() as usize;
        let experts: Vec<_> =
            region.read::<u8>(0..bytes).unwrap().chunks(bytes / shape[0]).map(<[u8]>::to_vec).collect();
        (experts, shape, type_id)
    };
    let fused = read(&|tensors| {
        let [(gates, mut shape, type_id), (ups, ..)] = ["gate", "up"].map(|name| take_experts(tensors, name));
        let region = Region::in_memory(gates.into_iter().zip(ups).flat_map(|(gate, up)| [gate, up].concat()).collect());
        shape[1] *= 2;
        tensors.insert("blk.1.ffn_gate_up_exps.weight".into(), RawTensor { region, shape, type_id });
    });
    let separate = read(&|tensors| {
        for name in ["gate", "up", "down"] {
            let (experts, shape, type_id) = take_experts(tensors, name);
            for (id, bytes) in experts.into_iter().enumerate() {
                let tensor = RawTensor { region: Region::in_memory(bytes), shape: shape[1..].into(), type_id };
                tensors.insert(format!("blk.1.ffn_{name}.{id}.weight"), tensor);
            }
        }
    });
    assert!(fused == separate && fused == read(&|_| ()));
}

#[test]
fn an_mtp_head_in_ollamas_older_layout_equals_one_in_llama_cpps() {
    for (file, block) in [("qwen3.5.gguf", "blk.4."), ("qwen3.5-moe.gguf", "blk.2.")] {
        let read = |edit: &dyn Fn(&mut RawTensors)| {
            let GgufFile { mut metadata, mut tensors, .. } = super::shards::open(&Folder::new(FIXTURES), file).unwrap();
            edit(&mut tensors);
            let (config, weights) = GgufWeights::open(&mut metadata, tensors).unwrap();
            let map = WeightMap::find(&config, &weights, true).unwrap();
            let (mtp, head_size) = (map.mtp.as_ref().unwrap(), config.attention.head_size);
            let norms = [("input_layernorm", config.hidden_size), ("self_attn.k_norm", head_size)]
                .map(|(name, width)| weights.tensor(&format!("mtp.layers.0.{name}.weight"), &[width]).unwrap());
            let norms = norms.iter().chain([&mtp.embedding_norm, &mtp.hidden_norm, &mtp.stack.norm]);
            let matrices = map.fused().flatten().flat_map(|matrix| matrix.values().unwrap());
            matrices.chain(norms.flat_map(|norm| norm.values().unwrap())).collect::<Vec<_>>()
        };
        let older = read(&|tensors| {
            let modules = tensors.keys().filter_map(|name| name.strip_prefix(block)?.strip_suffix(".weight"));
            for module in modules.map(String::from).collect::<Vec<_>>() {
                let mut tensor = tensors.remove(&format!("{block}{module}.weight")).unwrap();
                let kind = TensorType::from_id(tensor.type_id).unwrap();
                if module.ends_with("norm") {
                    let values = kind.stored(tensor.region.clone(), &tensor.shape).unwrap().values().unwrap();
                    let bytes = values.iter().flat_map(|weight| (weight - 1.0).to_le_bytes()).collect();
                    (tensor.region, tensor.type_id) = (Region::in_memory(bytes), 0);
                }
                if let Some(projection) = module.strip_prefix("ffn_").and_then(|rest| rest.strip_suffix("_exps")) {
                    let RawTensor { region, shape, type_id } = tensor;
                    let bytes = region.read::<u8>(0..kind.bytes(&shape).unwrap() as usize).unwrap();
                    for (id, expert) in bytes.chunks(bytes.len() / shape[0]).enumerate() {
                        let (region, shape) = (Region::in_memory(expert.to_vec()), shape[1..].into());
                        let name = format!("mtp.layers.0.mlp.experts.{id}.{projection}_proj.weight");
                        tensors.insert(name, RawTensor { region, shape, type_id });
                    }
                    continue;
                }
                let name = match module.as_str() {
                    "nextn.eh_proj" => "fc",
                    "nextn.enorm" => "pre_fc_norm_embedding",
                    "nextn.hnorm" => "pre_fc_norm_hidden",
                    "nextn.shared_head_norm" => "norm",
                    _ => &format!("layers.0.{module}"),
                };
                tensors.insert(format!("mtp.{name}.weight"), tensor);
            }
        });
        let newer = read(&|_| ());
        assert!(older.len() == newer.len() && older.iter().zip(newer).all(|(a, b)| (a - b).abs() < 1e-6), "{file}");
    }
}

/// Reads the config of a fixture, with the keys of `changes` replaced, or removed where they are null.
fn config_with(file: &str, changes: Value) -> anyhow::Result<Config> {
    let GgufFile { mut metadata, tensors, .. } = super::shards::open(&Folder::new(FIXTURES), file).unwrap();
    for (key, value) in changes.as_object().unwrap() {
        metadata.take_value(key);
        metadata.fill(key, value.clone());
    }
    Ok(super::config::read(&mut metadata, &tensors)?.0)
}

#[test]
fn ollamas_first_files_of_gemma_get_the_scaling_and_the_context_of_their_size() {
    for (layers, is_large) in [(26, false), (34, true), (48, true), (62, true)] {
        let changes = json!({
            "gemma3.block_count": layers, "gemma3.context_length": 8192, "gemma3.rope.local.freq_base": 1e4,
            "gemma3.rope.scaling.type": null, "gemma3.rope.scaling.factor": null,
        });
        let config = config_with("gemma3-multimodal.gguf", changes).unwrap();
        assert_eq!(matches!(config.ropes[0].scaling, RopeScaling::Linear { factor: 8.0 }), is_large);
        assert_eq!(config.max_context_len, if is_large { 131_072 } else { 8192 });
    }
    let short = json!({ "gemma3.attention.sliding_window_pattern": [true, false] });
    let error = config_with("gemma3-multimodal.gguf", short).err().unwrap();
    assert!(format!("{error:#}").contains("each of the 7 layers"));
}

#[test]
fn ollamas_rotary_keys_mean_what_they_do_in_transformers() {
    let unscaled = json!({
        "llama.rope.scaling.type": "", "llama.rope.scaling.factor": 0, "llama.rope.scaling.beta_fast": 0,
    });
    assert!(matches!(config_with("mistral.gguf", unscaled).unwrap().ropes[0].scaling, RopeScaling::None));
    let yarn = json!({ "factor": 4, "beta_fast": 8, "beta_slow": 2, "mscale": 1, "mscale_all_dim": 0.5 });
    let mut changes: Value = yarn
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| (format!("llama.rope.scaling.{key}"), value.clone()))
        .collect();
    changes["llama.rope.scaling.type"] = "yarn".into();
    let mut config = json!({ "rope_scaling": yarn, "rope_theta": 1e4 });
    config["rope_scaling"]["rope_type"] = "yarn".into();
    let expected = Rope::read(&mut serde_json::from_value(config).unwrap(), 4096, 64, false).unwrap();
    assert_eq!(config_with("mistral.gguf", changes).unwrap().ropes[0].scaling, expected.scaling);
}

/// Reads a SentencePiece vocabulary in which all pieces are marked normal, as Ollama does.
fn sentence_piece(architecture: &str, reserved: &[&str], template: Option<&str>) -> Tokenizer {
    let mut tokens = Vec::from_iter(reserved.iter().map(|&text| (text.to_owned(), 1)));
    tokens.splice(..0, [("<unk>".into(), 2), ("<s>".into(), 3)]);
    tokens.extend((0..=u8::MAX).map(|byte| (format!("<0x{byte:02X}>"), 6)));
    tokens.extend(["▁a", "▁", "a", "<unused99>"].map(|text| (text.into(), 1)));
    let (texts, types): (Vec<_>, Vec<_>) = tokens.into_iter().unzip();
    let mut metadata: Fields = serde_json::from_value(json!({
        "tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": texts, "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.scores": vec![0; texts.len()],
    }))
    .unwrap();
    metadata.fill("tokenizer.chat_template", template);
    super::tokenizer::read(&mut metadata, architecture).unwrap().0
}

fn assert_pieces(tokenizer: &Tokenizer, text: &str, pieces: &[&str]) {
    let expected: Vec<_> = pieces.iter().map(|piece| tokenizer.id(piece).unwrap()).collect();
    assert_eq!(tokenizer.encode(text, false).unwrap(), expected, "{text:?}");
}

#[test]
fn a_space_follows_a_special_token_unless_mistrals_template_writes_it() {
    for template in [None, Some("{{ bos_token }}{{ '[INST] ' + messages[0].content + ' [/INST]' }}")] {
        assert_pieces(&sentence_piece("llama", &[], template), "a<s>a<s> a", &["▁a", "<s>", "▁a", "<s>", "▁", "▁a"]);
    }
    for (reserved, template) in [
        (&[][..], Some("{{ bos_token }}{{ ' [INST] ' + messages[0].content + ' [/INST]' }}")),
        (&["[INST]"], Some("{{ bos_token }}{{ '[INST] ' + messages[0].content + '[/INST]' }}")),
        (&["[INST]"], None),
    ] {
        assert_pieces(&sentence_piece("llama", reserved, template), "a<s>a<s> a", &["▁a", "<s>", "a", "<s>", "▁a"]);
    }
}

#[test]
fn ollamas_gemma_has_no_space_prefix_and_matches_user_defined_pieces_whole() {
    let tokenizer = sentence_piece("gemma3", &["<start_of_turn>", "\n", "<table>"], None);
    assert_pieces(&tokenizer, "a<table>a\n<unused99>", &["a", "<table>", "a", "\n", "<unused99>"]);
    let is_special = |text| tokenizer.is_special(tokenizer.id(text).unwrap());
    assert_eq!(["<start_of_turn>", "<table>", "<unused99>"].map(is_special), [true, false, false]);
}

#[test]
fn ollamas_mistral_small_has_the_tekken_pre_tokenizer() {
    for name in [None, Some("default")] {
        let mut metadata: Fields = serde_json::from_value(json!({
            "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": ["a", "B", "aB"],
            "tokenizer.ggml.token_type": [1, 1, 1], "tokenizer.ggml.merges": ["a B"],
            "tokenizer.ggml.add_bos_token": false,
        }))
        .unwrap();
        metadata.fill("tokenizer.ggml.pre", name);
        // Only Tekken's regex starts a word at a capital letter.
        assert_pieces(&super::tokenizer::read(&mut metadata, "mistral3").unwrap().0, "aB", &["a", "B"]);
    }
}

#[test]
fn a_vocabulary_with_endless_merges_is_refused() {
    let tokens: Vec<String> = (1..600).map(|length| "~".repeat(length)).collect();
    let mut metadata = serde_json::from_value(json!({
        "tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": vec![1; 599], "tokenizer.ggml.scores": vec![0; 599],
    }));
    let result = super::tokenizer::read(metadata.as_mut().unwrap(), "llama");
    assert!(result.is_err_and(|error| error.to_string().contains("too many ways")));
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// Generates the bytes of a scalar of this type, and the JSON value that they encode.
fn scalar(value_type: u32) -> BoxedStrategy<(Vec<u8>, Value)> {
    macro_rules! number {
        ($type:ty) => {
            any::<$type>().prop_map(|number| (number.to_le_bytes().to_vec(), json!(number))).boxed()
        };
    }
    match value_type {
        0 => number!(u8),
        1 => number!(i8),
        2 => number!(u16),
        3 => number!(i16),
        4 => number!(u32),
        5 => number!(i32),
        6 => (-999..999)
            .prop_map(|cents| ((cents as f32 / 100.0).to_le_bytes().into(), json!(f64::from(cents) / 100.0)))
            .boxed(),
        7 => any::<bool>().prop_map(|flag| (vec![flag.into()], json!(flag))).boxed(),
        8 => "[a\\x00é猫 ]{0,9}".prop_map(|text| (string(&text), json!(text))).boxed(),
        10 => number!(u64),
        11 => number!(i64),
        _ => number!(f64),
    }
}

/// Generates the bytes of a type tag with its scalar or array, and the JSON value that they encode.
fn value() -> impl Strategy<Value = (Vec<u8>, Value)> {
    prop::sample::select(&[0u32, 1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 12][..]).prop_flat_map(|value_type| {
        let one = scalar(value_type)
            .prop_map(move |(bytes, value)| ([value_type.to_le_bytes().into(), bytes].concat(), value));
        let many = prop::collection::vec(scalar(value_type), 0..5).prop_map(move |items| {
            let (bytes, values): (Vec<_>, Vec<_>) = items.into_iter().unzip();
            let head =
                [&9u32.to_le_bytes()[..], &value_type.to_le_bytes(), &(values.len() as u64).to_le_bytes()].concat();
            ([head, bytes.concat()].concat(), values.into())
        });
        prop_oneof![one, many]
    })
}

proptest! {
    #![proptest_config(crate::testing::cases(300))]

    #[test]
    fn a_header_reads_as_it_was_written_and_no_shorter_file_does(
        values in prop::collection::vec(value(), 0..6), shapes in prop::collection::vec([1..4usize, 1..9], 1..4),
        alignment in prop::sample::select(&[1u32, 8, 32, 256][..]), cut: Index,
    ) {
        let mut metadata = Map::from_iter([("general.alignment".into(), alignment.into())]);
        let counts = [shapes.len() as u64, values.len() as u64 + 1].map(u64::to_le_bytes).concat();
        let first_key = [string("general.alignment"), [4, alignment].map(u32::to_le_bytes).concat()].concat();
        let mut file = [b"GGUF\x03\0\0\0".into(), counts, first_key].concat();
        for (index, (bytes, value)) in values.into_iter().enumerate() {
            file.extend([string(&format!("key {index}")), bytes].concat());
            metadata.insert(format!("key {index}"), value);
        }
        let (mut tensors, mut end) = (Vec::new(), 0u64);
        for (index, shape @ [rows, columns]) in shapes.into_iter().enumerate() {
            let (name, offset) = (format!("tensor {index}"), end.next_multiple_of(alignment.into()));
            let sizes = [columns as u64, rows as u64].map(u64::to_le_bytes).concat();
            file.extend([string(&name), vec![2, 0, 0, 0], sizes, vec![1, 0, 0, 0]].concat());
            file.extend(offset.to_le_bytes());
            tensors.push(TensorInfo { name, shape: shape.into(), type_id: 1, offset });
            end = offset + 2 * (rows * columns) as u64;
        }
        let data_start = file.len().next_multiple_of(alignment as usize);
        file.resize(data_start + end as usize, 0);
        tensors.iter_mut().for_each(|tensor| tensor.offset += data_start as u64);

        let header = Header::read(&file[..], file.len() as u64).unwrap();
        prop_assert_eq!((header.metadata, header.tensors), (metadata, tensors));
        let length = cut.index(file.len());
        prop_assert!(Header::read(&file[..length], length as u64).is_err());
    }

    /// If a damaged file still opens, neither reading its tensors nor running its tokenizer panics.
    #[test]
    fn a_damaged_header_never_panics(
        name in prop::sample::select(&["mixed", "recurrent", "sentencepiece", "experts", "gemma3-multimodal"][..]),
        damage in prop::collection::vec((any::<Index>(), prop_oneof![0..3u8, Just(255), any::<u8>()]), 1..3),
    ) {
        let mut file = std::fs::read(Path::new(FIXTURES).join(format!("{name}.gguf"))).unwrap();
        let data_start = Header::read(&file[..], file.len() as u64).unwrap().tensors[0].offset;
        damage.iter().for_each(|(place, byte)| file[place.index(data_start as usize)] = *byte);
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("damaged"), file).unwrap();
        if let Ok(checkpoint) = super::open(&Folder::new(folder.path()), "damaged") {
            let _ = checkpoint.tokenizer.encode("the cat 猫", true);
            for matrix in checkpoint.weight_map(false).unwrap().fused().flatten() {
                prop_assert!(matrix.values().map_or(true, |values| values.len() == matrix.count()));
            }
        }
    }
}
