use std::path::Path;

use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Map, Value, json};

use super::header::{Header, TensorInfo};
use super::shards::{GgufFile, RawTensor, RawTensors};
use super::types::TensorType;
use super::weights::GgufWeights;
use crate::backend::Region;
use crate::model::WeightMap;
use crate::model::files::Folder;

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
fn a_vocabulary_with_endless_merges_is_refused() {
    let tokens: Vec<String> = (1..600).map(|length| "~".repeat(length)).collect();
    let mut metadata = serde_json::from_value(json!({
        "tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": vec![1; 599], "tokenizer.ggml.scores": vec![0; 599],
    }));
    let result = super::tokenizer::read(metadata.as_mut().unwrap());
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
