//! Tests that apply only to the wgpu back end, on Metal or Vulkan.

use candle_core::Tensor;
use serde_json::json;

use crate::gpu::{allocates, gpu, log_of, replays, request, serve};
use crate::support::*;

const LOWEST_LIMIT: (&str, &str) = ("SCONCE_WGPU_BINDING_MIB", "2");

#[test]
fn the_fingerprint_names_the_device_and_the_kernels() {
    let names = ["", "0"].map(|matrices| {
        let server = serve("qwen3", &[("SCONCE_WGPU_MATRICES", matrices)], &[]);
        assert!(server.log().contains("bf16 weights, f16 cache"), "{}", server.log());
        server.ask(COMPLETIONS, &request(json!({})))["system_fingerprint"].as_str().unwrap().to_owned()
    });
    let form = regex::Regex::new(&format!(r"{}-tuned-[a-z0-9.-]+-wgpu-(plain|coop8|coop16)", gpu())).unwrap();
    assert!(names.iter().all(|name| form.is_match(name)) && names[1].contains("-wgpu-plain-"), "{names:?}");
}

#[test]
fn a_mistyped_variable_ends_start_up() {
    for (name, value, remedy) in [
        ("SCONCE_WGPU_MATRICES", "off", "0 or 1"),
        ("SCONCE_WGPU_TILE", "Large", "small or medium or large"),
        ("SCONCE_WGPU_BINDING_MIB", "1", "a whole number from 2"),
        ("SCONCE_WGPU_BINDING_MIB", "8M", "a whole number from 2"),
        ("SCONCE_WGPU_PROFILE", "no/such/folder/profile", "cannot write"),
    ] {
        let mut command = sconce("serve", fixture("qwen3"), &["--device", &gpu()]);
        command.env(name, value);
        assert_command_fails(command, &[name, value, remedy]);
    }
}

#[test]
fn a_profile_has_each_kernels_time_and_changes_no_answer() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let [plain, profiled] = ["", file.path().to_str().unwrap()].map(|path| {
        serve("qwen3", &[("SCONCE_WGPU_PROFILE", path)], &[]).ask(COMPLETIONS, &request(json!({})))["choices"].take()
    });
    let profile = std::fs::read_to_string(file.path()).unwrap();
    assert!(plain == profiled && profile.starts_with("# sconce wgpu profile 1\n"), "{profile}");
    for kernel in ["Matmul(", "Attention(Prefill)", "Attention(Decode)"] {
        let line = profile.lines().find(|line| line.starts_with(kernel)).unwrap();
        let figures: Vec<f64> = line.split('\t').skip(1).map(|figure| figure.parse().unwrap()).collect();
        assert!(figures.len() == 4 && figures.iter().all(|&figure| figure > 0.0), "{line}");
    }
}

#[test]
fn a_single_row_gets_a_timing_of_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let variables =
        [("SCONCE_WGPU_MATRICES", "0"), ("SCONCE_WGPU_TILE", ""), ("XDG_CACHE_HOME", folder.path().to_str().unwrap())];
    let log = serve("qwen3", &variables, &[]).log();
    assert!(log.contains("weights: [(1, "), "{log}");
}

#[test]
fn decoding_steps_of_every_kind_of_layer_are_recorded_ahead() {
    let request = request(json!({ "prompt": ids(50, 1), "n": 1, "max_tokens": 30 }));
    for model in ["qwen3.5-moe", "gemma3"] {
        let log = log_of(&serve(model, &[], &[]), &request);
        // A step has two submissions, and each must have been seen twice.
        assert!(replays(&log) >= 2 * 26 && !allocates(&log), "{log}");
    }
}

#[test]
fn the_cache_and_the_states_grow_as_they_fill_and_keep_what_they_hold() {
    let server = serve("qwen3.5", &[], &[]);
    let first = request(json!({ "prompt": ids(200, 1), "n": 1 }));
    let before = server.ask(COMPLETIONS, &first);
    let prompts = Vec::from_iter((2..40).map(|variant| ids(70, variant)));
    let log = log_of(&server, &request(json!({ "prompt": prompts, "max_tokens": 2 })));
    // A card's cache has all its memory from the start.
    let must_grow = gpu() == "metal" || server.log().contains("llvmpipe");
    assert!((log.contains("grew a buffer") || !must_grow) && !allocates(&log), "{log}");
    let after = server.ask(COMPLETIONS, &first);
    assert!(after["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() >= 128, "{after}");
    assert_eq!(after["choices"], before["choices"]);
}

#[test]
fn a_lowered_binding_limit_splits_the_head_and_changes_no_answer() {
    // Rows of zeros make the embedding and the MLP larger than a binding.
    let config = read_json(fixture("qwen3").join("config.json"));
    let (vocabulary, units) = (config["vocab_size"].as_u64().unwrap(), config["intermediate_size"].as_u64().unwrap());
    let model = copy_with_config("qwen3", &json!({ "vocab_size": 8192, "intermediate_size": 9000 }));
    edit_weights(model.path(), |tensors| {
        for (name, tensor) in tensors {
            let (side, old, new) = match name {
                _ if name.contains("embed_tokens") || name.contains("lm_head") => (0, vocabulary, 8192),
                _ if name.contains("down_proj") => (1, units, 9000),
                _ if name.contains("mlp") => (0, units, 9000),
                _ => continue,
            };
            // The old values go to the end of the MLP, so that they lie in its last part.
            let zeros = Tensor::pad_with_zeros(tensor, side, 0, (new - old) as usize).unwrap();
            *tensor = if new == 9000 { zeros.roll(-(old as i32), side).unwrap() } else { zeros };
        }
    });
    let request = request(json!({ "prompt": [ids(100, 1), ids(3, 2)], "echo": true }));
    let [whole, in_parts] = ["", LOWEST_LIMIT.1].map(|limit| {
        let mut command = sconce("serve", model.path(), &["--device", &gpu()]);
        command.env(LOWEST_LIMIT.0, limit);
        Server::spawn(command).ask(COMPLETIONS, &request)["choices"].take()
    });
    assert_eq!(whole, in_parts);
}

#[test]
fn a_flag_that_needs_more_than_a_binding_is_refused() {
    for (model, flag, value) in [
        ("qwen3", "--kv-cache-tokens", "100000"),
        ("qwen3", "--max-num-batched-tokens", "50000"),
        ("qwen3.5", "--state-cache-mib", "100"),
    ] {
        let mut command = sconce("serve", fixture(model), &["--device", &gpu(), flag, value]);
        command.envs([LOWEST_LIMIT]).env("RUST_LOG", "warn");
        assert_command_fails(command, &["largest buffer", flag, value]);
    }
}

#[cfg(feature = "vulkan")]
mod vulkan {
    use super::*;

    #[test]
    fn a_device_that_was_named_never_falls_back_to_the_cpu() {
        let flags = ["--device", "vulkan", "--backend", "portable"];
        assert_fails(fixture("qwen3"), &flags, &["does not run on Vulkan", "--device cpu"]);
        assert_fails(fixture("qwen3"), &["--device", "vulkan:99"], &["no vulkan:99", "use vulkan:0 ("]);
        let mut command = sconce("serve", fixture("qwen3"), &["--device", "vulkan"]);
        command.env("VK_DRIVER_FILES", "no-such-driver.json");
        assert_command_fails(command, &["no Vulkan device"]);
    }

    #[test]
    fn the_plain_kernels_serve_if_the_driver_refuses_the_matrices_that_it_lists() {
        // This gives lavapipe subgroups of 4 lanes, with which it does so. Other drivers ignore it.
        let server = serve("qwen3", &[("LP_NATIVE_VECTOR_WIDTH", "128"), ("SCONCE_WGPU_MATRICES", "")], &[]);
        let (log, expected) = (server.log(), read_json(fixture("qwen3").join("expected.json")));
        let has_fallen_back = log.contains("the driver does not open with") && log.contains("-wgpu-plain");
        assert_eq!(has_fallen_back, log.contains("-128-bits-llvmpipe"), "{log}");
        assert!(server.mean_logprob_error(&expected) < 2.0 * expected["mean_bf16_error"].as_f64().unwrap());
    }

    #[cfg(not(feature = "cuda"))]
    #[test]
    fn auto_takes_a_gpu_but_no_software_driver_and_falls_back_to_the_cpu() {
        let is_software = serve("qwen3", &[], &[]).log().contains("llvmpipe");
        let log = Server::start(fixture("qwen3"), &["--device", "auto"]).log();
        assert_eq!([log.contains("is a software driver"), log.contains("device cpu, ")], [is_software; 2], "{log}");
        let log = Server::start(fixture("qwen3"), &["--device", "auto", "--dtype", "f32"]).log();
        assert!(log.contains("serving on the CPU") && log.contains("device cpu, portable"), "{log}");
    }
}
