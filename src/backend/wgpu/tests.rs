//! Runs the kernel tests with each set of kernels. These tests need a GPU, or a software driver for Vulkan.

use std::sync::LazyLock;

use super::commands::{UNIT_OPERATIONS, Work};
use super::*;
use crate::backend::conformance::{self, Random, ensure_close};
use crate::backend::encoding::{Encoding, Scheme};
use crate::backend::gpu::kernel_tests::{EXPERTS_SHAPES, backend_on, check_attention, config, kernel_tests, shapes};
use crate::backend::gpu::ops::{AttentionKernel, AttentionOutput, CacheLayer, Cost, List, Op};
use crate::backend::*;

static ADAPTER: LazyLock<Adapter> = LazyLock::new(|| {
    #[cfg(feature = "metal")]
    let adapter = Adapter::metal();
    #[cfg(not(feature = "metal"))]
    let adapter = Adapter::vulkan(0);
    adapter.unwrap()
});

fn open_with(kernels: KernelSet, limit: usize, config: &KernelConfig) -> Arc<dyn Device> {
    Arc::new(Wgpu::open(&ADAPTER, kernels, limit, config).unwrap())
}

/// The kernels that multiply any number of rows on cooperative matrices, or the plain ones if the GPU has none.
fn cooperative() -> KernelSet {
    ADAPTER.matrices().and_then(|matrices| matrices.kernel_sets().pop()).unwrap_or(KernelSet::PLAIN)
}

/// The kernels of a card with matrices of 16 × 16 and the widest subgroups. Metal cannot load matrices from the vectors
/// that these stage.
#[cfg(not(feature = "metal"))]
mod cards {
    use super::*;

    fn kernels() -> KernelSet {
        ADAPTER.matrices().map_or(KernelSet::PLAIN, |_| Matrices { size: 16, max_lanes: 64 }.kernel_sets()[0])
    }

    kernel_tests!(|config| open_with(kernels(), usize::MAX, config));
}

mod plain {
    use super::*;
    kernel_tests!(|config| open_with(KernelSet::PLAIN, usize::MAX, config));
}

mod cooperative {
    use super::*;
    kernel_tests!(|config| open_with(cooperative(), usize::MAX, config));
}

fn first_config() -> KernelConfig {
    let (shape, half_type) = shapes().next().unwrap();
    config(shape, None, half_type)
}

#[test]
fn inputs_beyond_the_range_of_f16_are_multiplied_and_larger_ones_become_nan() {
    let (config, weights) = (first_config(), Random::new(0).tensor(&[40, 128]));
    for kernels in [KernelSet::PLAIN, cooperative()] {
        let device = open_with(kernels, usize::MAX, &config);
        let open = |tile| Ok(backend_on(&device, BlasUse::Never, Some(tile)));
        self_check::check_tiles(open, &weights, 500_000.0, HalfType::F16, Isa::best()).unwrap();
        let logits = conformance::tied_head(&mut backend_on(&device, BlasUse::Never, None), &weights, &[1], 1e7);
        assert!(logits.unwrap()[0].iter().all(|logit| logit.is_nan()));
    }
}

#[test]
fn heads_of_any_size_agree() {
    for (seed, head_size) in (0..).zip([10, 24, 96]) {
        let shape = AttentionShape { layers: 2, query_heads: 6, kv_heads: 2, head_size };
        let config = config(shape, None, HalfType::F16);
        for kernels in [KernelSet::PLAIN, cooperative()] {
            let mut gpu = backend_on(&open_with(kernels, usize::MAX, &config), BlasUse::Never, None);
            check_attention((&mut gpu, HalfType::F16), seed, shape, Window::Full, &[260, 3], &[37]);
        }
    }
}

#[test]
fn weights_that_are_larger_than_a_binding_give_the_same_bits_in_parts() {
    let experts = ExpertsShape { num_experts: 9, hidden_size: 512, intermediate_size: 500, ..EXPERTS_SHAPES[0] };
    let config = KernelConfig { experts: Some(experts), ..first_config() };
    let [whole, in_parts] = [usize::MAX, 2 << 20].map(|limit| open_with(cooperative(), limit, &config));
    assert!(in_parts.allocate(3 << 20).is_err_and(|error| error.to_string().contains("2 MiB at most")));
    let (float, q8_0) = (Encoding::Float(DType::BF16), Encoding::Quantized(Scheme::Q8_0));
    // With seed 7 the columns are out of order, and seed 0 has biases. Mixed parts do not share a matmul.
    for (encodings, seed) in [(&[float][..], 0), (&[q8_0], 7), (&[float, q8_0], 0)] {
        let [first, second] = [&whole, &in_parts].map(|device| {
            let gpu = &mut backend_on(device, BlasUse::Never, None);
            let dense = conformance::mlp(gpu, seed, [600, 3700, 5], &[3, 1, 4], encodings).unwrap();
            (dense, conformance::experts(gpu, seed, experts, &[3, 1, 4, 5, 9], encodings).unwrap())
        });
        assert!(first == second, "{encodings:?}");
    }
    let (table, tokens) = (Random::new(0).tensor(&[5000, 512]), [0, 2015, 2016, 2047, 4999]);
    let logits = conformance::tied_head(&mut backend_on(&in_parts, BlasUse::Never, None), &table, &tokens, 1.0);
    let expected = conformance::tied_head(&mut conformance::portable(Isa::best()), &table, &tokens, 1.0);
    ensure_close(HalfType::F16, &logits.unwrap(), &expected.unwrap()).unwrap();
}

#[test]
fn a_lost_device_fails_every_later_call() {
    let wgpu = Arc::new(Wgpu::open(&ADAPTER, KernelSet::PLAIN, usize::MAX, &first_config()).unwrap());
    let (mut gpu, weights) = (backend_on(&(wgpu.clone() as _), BlasUse::Never, None), Random::new(0).tensor(&[40, 64]));
    conformance::tied_head(&mut gpu, &weights, &[1], 1.0).unwrap();
    wgpu.connection.device.destroy();
    assert!(gpu.submit().and_then(|()| gpu.wait()).is_err());
    let _ = wgpu.connection.run(|| wgpu.connection.finish());
    let error = conformance::tied_head(&mut gpu, &weights, &[1], 1.0).unwrap_err();
    assert!(format!("{error:#}").contains("the GPU has been lost"), "{error:#}");
}

#[test]
fn long_work_is_cut_into_command_buffers_and_long_attention_into_shares() {
    let at = Default::default();
    let short = Op::AddBias { rows: Default::default(), bias: at };
    let attention = Op::Attention {
        kernel: AttentionKernel::Prefill,
        jobs: List { data: at, header: at },
        has_splits: false,
        queries: at,
        cache: CacheLayer { at, page_bytes: 0 },
        scale: 1.0.into(),
        window: 1,
        output: AttentionOutput { partials: at, gates: None, values: Default::default() },
    };
    let shares = |ops: &[Op], operations: &[usize]| -> Vec<Vec<_>> {
        let costs = Vec::from_iter(operations.iter().map(|&operations| Cost { bytes: 0, operations }));
        let work = Work::new(ops, &costs, UNIT_OPERATIONS);
        work.cut().iter().map(|buffer| buffer.iter().map(|(_, share)| (share.index, share.count)).collect()).collect()
    };
    // A command buffer takes 2³⁸ operations.
    assert_eq!(shares(&[short; 300], &[1 << 20; 300]), [vec![(0, 1); 300]]);
    assert_eq!(shares(&[short; 5], &[1 << 37; 5]), [vec![(0, 1); 2], vec![(0, 1); 2], vec![(0, 1)]]);
    assert_eq!(shares(&[attention, short], &[3 << 38, 1]), [vec![(0, 3)], vec![(1, 3)], vec![(2, 3), (0, 1)]]);
}

#[test]
fn attention_in_shares_and_several_submissions_gives_the_same_bits() {
    let config = first_config();
    let [whole, in_shares] = [UNIT_OPERATIONS, 1 << 18].map(|unit_operations| {
        let mut wgpu = Wgpu::open(&ADAPTER, cooperative(), usize::MAX, &config).unwrap();
        wgpu.unit_operations = unit_operations;
        let mut gpu = backend_on(&(Arc::new(wgpu) as _), BlasUse::Never, None);
        conformance::attention(&mut gpu, 0, config.attention, Window::Full, &[300, 9], 299).unwrap()
    });
    assert!(whole == in_shares);
}

#[test]
fn a_pass_that_did_not_finish_fails_its_step_only() {
    let connection = connection::Connection::open(&ADAPTER, KernelSet::PLAIN).unwrap();
    let mut memory = memory::Memory::new(&connection, usize::MAX).unwrap();
    let mut transfers = transfers::Transfers::new(&connection, &mut memory).unwrap();
    transfers.count_pass();
    let outcomes = [(); 2].map(|()| {
        connection.queue.submit([transfers.download(&connection, &memory, None)]);
        transfers.finish(&connection, &mut []).map_err(|error| error.to_string())
    });
    assert_eq!(outcomes, [Err("the system has aborted the GPU's work".into()), Ok(())]);
}
