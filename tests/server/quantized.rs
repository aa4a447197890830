//! Quantised safetensors checkpoints, written by each format's own tools and compared with those tools' dequantisation.

use std::collections::BTreeMap;

use candle_core::{DType, Tensor};
use sconce::internals::Checkpoint;
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn every_weight_matches_the_dequantization_of_the_formats_own_tools() {
    for name in QUANTIZED {
        let (model, expected) = (copy_quantized(name), read_json(fixture(&format!("quantized/{name}/expected.json"))));
        let checkpoint = Checkpoint::open(model.path().to_str().unwrap()).unwrap();
        let parts = checkpoint.weight_map(false).unwrap();
        let quantized = parts.fused().flatten().filter(|matrix| matrix.encoding().is_quantized());
        let names: BTreeMap<_, _> = quantized.map(|matrix| (matrix.name.clone(), matrix.columns())).collect();
        let projections = expected["projections"].as_object().unwrap();
        assert_eq!(names.len(), projections.len(), "{name}");
        for (tensor, sums) in projections {
            let (tensor, sums) = (tensor.rsplit("model.").next().unwrap(), numbers(sums));
            let module = tensor.strip_suffix("weight").unwrap();
            let columns = *names.iter().find(|(stored, _)| stored.contains(module)).unwrap().1;
            let weights = checkpoint.weights.tensor(tensor, &[sums.len(), columns]).unwrap().values().unwrap();
            let project =
                |row: &[f32]| row.iter().zip(1..).map(|(&weight, at)| f64::from(weight) * f64::from(at).sin()).sum();
            assert_close(&weights.chunks(columns).map(project).collect::<Vec<_>>(), &sums, 1e-5);
        }
    }
}

#[test]
fn every_format_matches_transformers() {
    for name in QUANTIZED {
        let expected = read_json(fixture(&format!("quantized/{name}/expected.json")));
        assert_matches_on_every_back_end(copy_quantized(name).path(), &expected);
    }
    let server = Server::start(copy_quantized("ct-w4").path(), &["--device", "cpu"]);
    assert!(server.log().contains("bf16+int4 weights"), "{}", server.log());
}

/// A copy of a fixture in which `change` is merged into `quantization_config` at the JSON pointer `pointer`.
fn with_config(name: &str, pointer: &str, change: Value) -> tempfile::TempDir {
    let model = copy_quantized(name);
    let mut config = read_json(model.path().join("config.json"));
    let place = config.pointer_mut(&format!("/quantization_config{pointer}")).unwrap();
    *place = with(place, change);
    config.as_object_mut().unwrap().remove("quantization");
    std::fs::write(model.path().join("config.json"), config.to_string()).unwrap();
    model
}

/// Each tensor's header entry (dtype and shape) and bytes, by its name.
type RawTensors = BTreeMap<String, (Value, Vec<u8>)>;

/// A tensor whose entry becomes null is removed.
fn edit_tensors(model: &tempfile::TempDir, edit: impl FnOnce(&mut RawTensors)) {
    let path = model.path().join("model.safetensors");
    let (file, mut tensors) = (std::fs::read(&path).unwrap(), RawTensors::new());
    for (name, tensor) in safetensors::SafeTensors::deserialize(&file).unwrap().iter() {
        tensors
            .insert(name.into(), (json!({ "dtype": tensor.dtype(), "shape": tensor.shape() }), tensor.data().into()));
    }
    edit(&mut tensors);
    let (mut header, mut data) = (json!({}), Vec::new());
    for (name, (info, bytes)) in tensors.into_iter().filter(|(_, (info, _))| !info.is_null()) {
        header[name] = with(&info, json!({ "data_offsets": [data.len(), data.len() + bytes.len()] }));
        data.extend(bytes);
    }
    let header = header.to_string().into_bytes();
    std::fs::write(path, [(header.len() as u64).to_le_bytes().into(), header, data].concat()).unwrap();
}

/// Calls `edit` with each tensor's name, header entry and bytes.
fn edit_raw(model: &tempfile::TempDir, edit: impl Fn(&str, &mut Value, &mut Vec<u8>)) {
    edit_tensors(model, |tensors| tensors.iter_mut().for_each(|(name, (info, bytes))| edit(name, info, bytes)));
}

/// The weights of the MLP's gate, up or down projection.
fn mlp_values(model: &tempfile::TempDir, name: &str) -> Vec<f32> {
    let weights = Checkpoint::open(model.path().to_str().unwrap()).unwrap().weights;
    let shape = if name == "down" { [128, 256] } else { [256, 128] };
    weights.tensor(&format!("layers.0.mlp.{name}_proj.weight"), &shape).unwrap().values().unwrap()
}

fn values(model: &tempfile::TempDir) -> Vec<f32> {
    mlp_values(model, "down")
}

/// The dense MLP's projections that serve as the gate, up and down projection of each expert in [`as_mixtral`].
const EXPERTS: [[&str; 3]; 3] = [["gate", "up", "down"], ["up", "gate", "down"], ["up", "up", "down"]];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    Dequantized,
    PerExpert,
    Stacked,
    Fused,
}

fn floats(values: &[f32], shape: &[usize]) -> (Value, Vec<u8>) {
    (json!({ "dtype": "F32", "shape": shape }), values.iter().flat_map(|value| value.to_le_bytes()).collect())
}

/// Turns a quantised fixture into a Mixtral with [`EXPERTS`]. A token takes them all, so rounding changes no route.
fn as_mixtral(name: &str, layout: Layout) -> tempfile::TempDir {
    const MLP: &str = "model.layers.0.mlp";
    let model = copy_quantized(name);
    edit_tensors(&model, |tensors| {
        let dense = tensors.clone();
        let router: Vec<_> = (0..3 * 128).map(|at| ((at * at) as f32).sin() / 8.0).collect();
        tensors.insert(format!("{MLP}.gate.weight"), floats(&router, &[3, 128]));
        for (index, projection) in ["gate", "up", "down"].into_iter().enumerate() {
            let prefix = format!("{MLP}.{projection}_proj.");
            for suffix in dense.keys().filter_map(|name| name.strip_prefix(&prefix)) {
                let part = |source: &str| &dense[&format!("{MLP}.{source}_proj.{suffix}")];
                // Stacks the experts, each of which is made of the rows of these projections.
                let stack = |projections: &[usize]| {
                    let (info, mut shape) = (&part(projection).0, list(&part(projection).0["shape"]).to_vec());
                    let rows = shape.drain(..shape.len().min(1)).next().map_or(1, |rows| rows.as_u64().unwrap());
                    shape.splice(..0, [json!(3), json!(rows * projections.len() as u64)]);
                    let sources = EXPERTS.iter().flat_map(|expert| projections.iter().map(|&index| expert[index]));
                    (with(info, json!({ "shape": shape })), sources.flat_map(|source| part(source).1.clone()).collect())
                };
                let bare = suffix.trim_start_matches("weight");
                let per_expert = |id: usize, suffix: &str| format!("{MLP}.experts.{id}.{projection}_proj.{suffix}");
                let shape = if index == 2 { [128, 256] } else { [256, 128] };
                let dequantized = |id: usize| floats(&mlp_values(&model, EXPERTS[id][index]), &shape);
                tensors.extend(match (layout, projection) {
                    (Layout::Dequantized, _) => (0..3).map(|id| (per_expert(id, "weight"), dequantized(id))).collect(),
                    (Layout::PerExpert, _) => {
                        (0..3).map(|id| (per_expert(id, suffix), part(EXPERTS[id][index]).clone())).collect()
                    }
                    (Layout::Stacked, _) => {
                        vec![(format!("{MLP}.switch_mlp.{projection}_proj.{suffix}"), stack(&[index]))]
                    }
                    (Layout::Fused, "down") => vec![(format!("{MLP}.experts.down_proj{bare}"), stack(&[2]))],
                    (Layout::Fused, _) => vec![(format!("{MLP}.experts.gate_up_proj{bare}"), stack(&[0, 1]))],
                });
            }
        }
    });
    let path = model.path().join("config.json");
    let change = json!({ "model_type": "mixtral", "architectures": null, "num_experts": 3, "num_experts_per_tok": 3 });
    edit_json(path, change);
    model
}

#[test]
fn experts_have_their_weights_in_every_format_and_layout() {
    for name in QUANTIZED.into_iter().filter(|name| !name.contains("qwen3.5")) {
        let dense = copy_quantized(name);
        let expected: Vec<_> = EXPERTS.as_flattened().iter().map(|source| mlp_values(&dense, source)).collect();
        let fused = (name.starts_with("ct-") || name.starts_with("fp8")).then_some(Layout::Fused);
        for layout in [Layout::PerExpert, Layout::Stacked].into_iter().chain(fused) {
            let model = as_mixtral(name, layout);
            let weights = Checkpoint::open(model.path().to_str().unwrap()).unwrap().weight_map(false).unwrap();
            // The experts' matrices come last.
            let matrices: Vec<_> = weights.fused().flatten().collect();
            let experts = &matrices[matrices.len() - expected.len()..];
            assert!(experts.iter().all(|matrix| matrix.encoding().is_quantized()), "{name} {layout:?}");
            let values: Vec<_> = experts.iter().map(|matrix| matrix.values().unwrap()).collect();
            assert!(values == expected, "{name} {layout:?}");
        }
    }
}

#[test]
fn quantized_experts_give_the_logprobs_of_their_dequantized_twins() {
    let request = json!({ "prompt": ids(64, 1), "echo": true, "logprobs": 0, "max_tokens": 0 });
    for (name, layout) in [
        ("awq", Layout::PerExpert),
        ("gptq-desc-act", Layout::PerExpert),
        ("fp8-block", Layout::Fused),
        ("mlx-4bit", Layout::Stacked),
    ] {
        let twin = Server::start(as_mixtral(name, Layout::Dequantized).path(), &["--dtype", "f32"]).choice(&request);
        let logprobs = &list(&twin["logprobs"]["token_logprobs"])[1..];
        let expected = json!({ "prompt": request["prompt"], "logprobs": logprobs });
        assert_matches_on_every_back_end(as_mixtral(name, layout).path(), &expected);
    }
    let model = as_mixtral("fp8-block", Layout::Fused);
    edit_tensors(&model, |tensors| drop(tensors.remove("model.layers.0.mlp.experts.down_proj_scale_inv")));
    assert_fails(model.path(), &[], &["no tensor", "experts.down_proj.weight_scale"]);
}

#[test]
fn q4_k_m_gives_attention_more_bits_beside_eight_experts_and_leaves_routers_alone() {
    for (count, types) in [(7, " q4_k+q6_k weights"), (8, " q4_k+q5_k+q6_k+q8_0 weights")] {
        let model = copy_fixture("mixtral");
        let config = json!({
            "model_type": "mixtral", "vocab_size": 341, "hidden_size": 256, "intermediate_size": 256,
            "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4, "tie_word_embeddings": true,
            "num_local_experts": count, "num_experts_per_tok": count, "max_position_embeddings": 256,
        });
        std::fs::write(model.path().join("config.json"), config.to_string()).unwrap();
        edit_tensors(&model, |tensors| {
            tensors.clear();
            let mut add = |name: &str, shape: &[usize]| {
                let (size, seed) = (if shape.len() == 1 { 1.0 } else { 0.1 }, tensors.len());
                let random = |at: usize| size * ((at * at + seed * at) as f64).sin() as f32;
                tensors.insert(name.into(), floats(&Vec::from_iter((0..shape.iter().product()).map(random)), shape));
            };
            add("embed_tokens.weight", &[341, 256]);
            for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
                add(&format!("{name}.weight"), &[256]);
            }
            for name in ["q", "k", "v", "o"] {
                add(&format!("layers.0.self_attn.{name}_proj.weight"), &[256, 256]);
            }
            add("layers.0.mlp.gate.weight", &[count, 256]);
            add("layers.0.mlp.experts.gate_up_proj", &[count, 512, 256]);
            add("layers.0.mlp.experts.down_proj", &[count, 256, 256]);
        });
        let request = json!({ "prompt": ids(64, 1), "echo": true, "logprobs": 0, "max_tokens": 0 });
        let exact = Server::start(model.path(), &["--dtype", "f32"]).choice(&request);
        let logprobs = &list(&exact["logprobs"]["token_logprobs"])[1..];
        let server = Server::start(model.path(), &["--quantize", "q4_k_m"]);
        let error = server.mean_logprob_error(&json!({ "prompt": request["prompt"], "logprobs": logprobs }));
        assert!(server.log().contains(types) && error < 0.2, "{error}: {}", server.log());
        // This also runs candle-transformers' Mixtral.
        assert!(sconce("check", model.path(), &["--quantize", "q4_k_m"]).output().unwrap().status.success());
    }
}

#[test]
fn gptq_v2_and_other_fp8_scale_types_follow_their_specifications() {
    // GPTQ v2 stores the zero points without v1's offset of 1. In this fixture they are all 8.
    let version_2 = with_config("gptq", "", json!({ "checkpoint_format": "gptq_v2" }));
    edit_raw(&version_2, |name, _, bytes| {
        bytes.iter_mut().filter(|_| name.ends_with("qzeros")).for_each(|byte| *byte = 0x88)
    });
    assert!(values(&version_2) == values(&copy_quantized("gptq")));

    // Compare f32 scales of 1 with E8M0 scales of 2^(125 - 127) = 1/4.
    let scaled = |dtype: &str, scale: &[u8]| {
        let model = copy_quantized("fp8-block");
        edit_raw(&model, |name, info, bytes| {
            if name.ends_with("weight_scale_inv") {
                (info["dtype"], *bytes) = (dtype.into(), scale.repeat(bytes.len() / 2));
            }
        });
        values(&model)
    };
    let quarters: Vec<f32> = scaled("F32", &1f32.to_le_bytes()).iter().map(|weight| weight / 4.0).collect();
    assert!(scaled("F8_E8M0", &[125]) == quarters && quarters.contains(&112.0));
}

#[test]
fn an_unsupported_or_incomplete_checkpoint_fails_with_a_one_line_error() {
    for (name, pointer, change, word) in [
        ("awq", "", json!({ "quant_method": "bitsandbytes" }), "bitsandbytes"),
        ("awq", "", json!({ "version": "gemv" }), "gemv"),
        ("gptq", "", json!({ "bits": 3 }), "bits"),
        ("gptq", "", json!({ "checkpoint_format": "marlin" }), "marlin"),
        ("ct-w4", "", json!({ "format": "nvfp4-pack-quantized" }), "nvfp4"),
        ("ct-w4", "", json!({ "transform_config": { "config_groups": {} } }), "transform_config"),
        ("ct-w4", "", json!({ "sparsity_config": { "format": "sparse-24-bitmask" } }), "sparse-24"),
        ("ct-w4", "/config_groups/group_0/weights", json!({ "type": "float" }), "num_bits"),
        ("fp8-block", "", json!({ "fmt": "e5m2" }), "e5m2"),
        ("mlx-4bit", "", json!({ "mode": "mxfp4" }), "mxfp4"),
    ] {
        assert_fails(with_config(name, pointer, change).path(), &[], &["quantization_config", word]);
    }
    for (name, tensor) in [
        ("awq", "qzeros"),
        ("gptq", "scales"),
        ("ct-w4", "weight_scale"),
        ("ct-fp8", "weight_scale"),
        ("mlx-4bit", "biases"),
    ] {
        let model = copy_quantized(name);
        edit_raw(&model, |name, info, _| _ = name.ends_with(&format!("down_proj.{tensor}")).then(|| info.take()));
        assert_fails(model.path(), &[], &["no tensor", &format!("down_proj.{tensor}")]);
    }
    for (name, tensor, byte, word) in [
        ("gptq-desc-act", "g_idx", 0, "each group"),
        ("ct-fp8", "weight", 0xff, "not finite"),
        ("awq", "scales", 0xff, "not finite"),
    ] {
        let model = copy_quantized(name);
        edit_raw(&model, |name, _, bytes| {
            bytes.iter_mut().filter(|_| name.ends_with(&format!("down_proj.{tensor}"))).for_each(|own| *own = byte)
        });
        assert_fails(model.path(), &["--device", "cpu"], &["down_proj", word]);
        assert_fails(model.path(), &["--device", "cpu", "--dtype", "f32"], &["down_proj", word]);
    }
    // Loading an FP8 checkpoint without applying its scales would silently give wrong output.
    let model = copy_quantized("fp8-block");
    edit_json(model.path().join("config.json"), json!({ "quantization_config": null }));
    assert_fails(model.path(), &[], &["F8_E4M3", "config.json"]);
}

#[test]
fn q4_k_m_gives_each_matrix_the_type_that_llama_cpp_does() {
    // The head and the last eighth of the layers get more bits. Rows of 128 weights are too short for K-quants.
    let model = copy_quantized("ct-w4");
    let config = with(&read_json(model.path().join("config.json")), json!({ "quantization_config": null }));
    let parts = Checkpoint::open(model.path().to_str().unwrap()).unwrap();
    let read = |name: &str, shape: &[usize]| {
        (format!("model.{name}"), parts.weights.tensor(name, shape).unwrap().read(DType::BF16).unwrap())
    };
    let mut tensors = vec![read("embed_tokens.weight", &[341, 128]), read("norm.weight", &[128])];
    for (module, shape) in [
        ("input_layernorm", &[128][..]),
        ("post_attention_layernorm", &[128]),
        ("self_attn.q_norm", &[64]),
        ("self_attn.k_norm", &[64]),
        ("self_attn.q_proj", &[128, 128]),
        ("self_attn.k_proj", &[64, 128]),
        ("self_attn.v_proj", &[64, 128]),
        ("self_attn.o_proj", &[128, 128]),
        ("mlp.gate_proj", &[256, 128]),
        ("mlp.up_proj", &[256, 128]),
        ("mlp.down_proj", &[128, 256]),
    ] {
        let (name, tensor): (_, Tensor) = read(&format!("layers.0.{module}.weight"), shape);
        tensors.extend([(name.replace("layers.0", "layers.1"), tensor.clone()), (name, tensor)]);
    }
    let plain = copy_fixture("qwen3");
    candle_core::safetensors::save(&tensors.into_iter().collect(), plain.path().join("model.safetensors")).unwrap();
    let config = with(&config, json!({ "num_hidden_layers": 2, "layer_types": null }));
    std::fs::write(plain.path().join("config.json"), config.to_string()).unwrap();

    let request = json!({ "prompt": ids(64, 1), "echo": true, "logprobs": 0, "max_tokens": 0 });
    let exact = Server::start(plain.path(), &["--dtype", "f32"]).choice(&request);
    let expected = json!({ "prompt": request["prompt"], "logprobs": list(&exact["logprobs"]["token_logprobs"])[1..] });
    let server = Server::with_config(plain.path(), "quantize = \"q4_k_m\"", &[]);
    assert!(server.log().contains("q4_k+q5_0+q6_k+q8_0 weights"), "{}", server.log());
    let error = server.mean_logprob_error(&expected);
    assert!(error > 0.02 && error < 0.5, "{error}");
    assert!(sconce("check", plain.path(), &["--quantize", "q4_k_m"]).output().unwrap().status.success());
}
