//! Runs the kernel tests on CUDA. These tests need a GPU, or an emulator of one.

use std::process::Command;
use std::sync::LazyLock;

use super::compile::{Compiler, format_source, model_source};
use super::*;
use crate::backend::conformance::{self, ensure_close};
use crate::backend::encoding::Encoding;
use crate::backend::gpu::blas_probe::BlasUse;
use crate::backend::gpu::kernel_tests::{DELTA_SHAPES, backend_on, config, kernel_tests, schemes, shapes};
use crate::backend::*;

fn open_device(config: &KernelConfig) -> Arc<dyn Device> {
    // A new context waits for the whole card, which would break the capture of another test's graph.
    static CONTEXT: LazyLock<Arc<CudaContext>> = LazyLock::new(|| CudaContext::new(0).unwrap());
    Arc::new(super::device::Cuda::open(&CONTEXT, config, true, DiskCache::of_user()).unwrap())
}

kernel_tests!(open_device);

#[test]
fn cublas_agrees_at_any_number_of_rows() {
    for (seed, (shape, half_type)) in (0..2).zip(shapes()) {
        let mut gpu = backend_on(&open_device(&config(shape, None, half_type)), BlasUse::Always, None);
        let _matrix = gpu.load_head(&conformance::Random::new(0).tensor(&[20, 64])).unwrap();
        gpu.finish_loading().unwrap();
        assert!(gpu.variant().contains("-cublas-"));
        for count in [1, 2100] {
            let (float, tokens) =
                ([Encoding::Float(half_type.dtype())], Vec::from_iter((0..count).map(|row| row % 40)));
            let expected =
                conformance::mlp(&mut conformance::portable(Isa::best()), seed, [203, 141, 5], &tokens, &float);
            let rows = conformance::mlp(&mut gpu, seed, [203, 141, 5], &tokens, &float).unwrap();
            ensure_close(half_type, &rows, &expected.unwrap()).unwrap();
        }
    }
}

#[test]
fn no_kernel_spills_registers() {
    let (folder, compiler) = (tempfile::tempdir().unwrap(), Compiler::new(DiskCache::of_user()).unwrap());
    // The groups of Qwen3-8B, Qwen2.5-7B and Qwen3.5 come on top.
    let published = [(128, 8, 4), (128, 4, 7), (256, 2, 8)].map(|(head_size, kv_heads, group)| {
        (AttentionShape { layers: 2, query_heads: kv_heads * group, kv_heads, head_size }, HalfType::Bf16)
    });
    let models = shapes().chain(published).zip(DELTA_SHAPES.iter().cycle());
    let models = models.map(|((shape, half_type), delta)| model_source(&config(shape, Some(*delta), half_type)));
    let formats = [HalfType::Bf16, HalfType::F16].into_iter().flat_map(|half_type| {
        let encodings = schemes().into_iter().map(Encoding::Quantized).chain([Encoding::Float(half_type.dtype())]);
        encodings.map(move |encoding| format_source(encoding, half_type))
    });
    for source in models.chain(formats) {
        let ptx = compiler.compile(&source).unwrap();
        std::fs::write(folder.path().join("kernels.ptx"), &ptx).unwrap();
        for card in ["sm_80", "sm_89", "sm_90"] {
            let output = Command::new("ptxas").args(["-v", "-arch", card, "kernels.ptx"]).current_dir(&folder).output();
            let report = String::from_utf8(output.expect("the toolkit's ptxas is on the PATH").stderr).unwrap();
            let spills: Vec<_> = report.lines().filter(|line| line.contains("spill")).collect();
            assert!(
                spills.len() >= ptx.matches(".entry ").count().max(5)
                    && spills.iter().all(|line| line.contains(" 0 bytes spill stores, 0 bytes spill loads")),
                "{}: {report}",
                &source[..400]
            );
        }
    }
}
