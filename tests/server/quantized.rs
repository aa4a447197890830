//! Quantised safetensors checkpoints, written by each format's own tools and compared with those tools' dequantisation.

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
        let names: std::collections::BTreeMap<_, _> =
            quantized.map(|matrix| (matrix.name.clone(), matrix.columns())).collect();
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

/// Calls `edit` with each tensor's name, header entry (dtype and shape) and bytes. A null entry removes the tensor.
fn edit_raw(model: &tempfile::TempDir, edit: impl Fn(&str, &mut Value, &mut Vec<u8>)) {
    let path = model.path().join("model.safetensors");
    let file = std::fs::read(&path).unwrap();
    let (mut header, mut data) = (json!({}), Vec::new());
    for (name, tensor) in safetensors::SafeTensors::deserialize(&file).unwrap().iter() {
        let (mut info, mut bytes) =
            (json!({ "dtype": tensor.dtype(), "shape": tensor.shape() }), tensor.data().to_vec());
        edit(name, &mut info, &mut bytes);
        if !info.is_null() {
            header[name] = with(&info, json!({ "data_offsets": [data.len(), data.len() + bytes.len()] }));
            data.extend(bytes);
        }
    }
    let header = header.to_string().into_bytes();
    std::fs::write(path, [(header.len() as u64).to_le_bytes().into(), header, data].concat()).unwrap();
}

fn values(model: &tempfile::TempDir) -> Vec<f32> {
    Checkpoint::open(model.path().to_str().unwrap()).unwrap().weight_map(false).unwrap().stack.layers[0]
        .down_proj
        .weight
        .values()
        .unwrap()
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
    let config = with(&read_json(model.path().join("config.json")), json!({ "quantization_config": null }));
    std::fs::write(model.path().join("config.json"), config.to_string()).unwrap();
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
