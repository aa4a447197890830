//! Translates every kernel to Metal's language as wgpu does on a Mac, and checks it against Apple's limits. It needs no
//! GPU, and cannot tell whether Apple's compiler takes the result.

use naga::back::msl;
use naga::valid::{Capabilities, ValidationFlags, Validator};
use naga::{AddressSpace, TypeInner};

use super::dispatch::MAX_PARAMS;
use super::geometry::{KernelSet, Matrices};
use super::source::{Source, Sources};
use crate::backend::encoding::Encoding;
use crate::backend::gpu::kernel_tests::{DELTA_SHAPES, EXPERTS_SHAPES, schemes};
use crate::backend::{AttentionShape, DType, DeltaShape, HalfType, KernelConfig};

const APPLE_MATRICES: Matrices = Matrices { size: 8, max_lanes: 32 };
const WORKGROUP_BYTES: u32 = 32 << 10;
/// Apple allows 1,024 threads only to kernels with few registers, and this many to all.
const THREADS: u32 = 256;

/// Returns the Metal source.
fn translate(source: &Source) -> String {
    let Source { name, text } = source;
    let module =
        naga::front::wgsl::parse_str(text).unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(text)));
    let capabilities = Capabilities::SHADER_FLOAT16 | Capabilities::SUBGROUP | Capabilities::IMMEDIATES;
    let info = Validator::new(ValidationFlags::all(), capabilities | Capabilities::COOPERATIVE_MATRIX)
        .subgroup_stages(naga::valid::ShaderStages::COMPUTE)
        .subgroup_operations(naga::valid::SubgroupOperationSet::all())
        .validate(&module)
        .unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(text)));

    let sizes = |space| {
        let variables = module.global_variables.iter().filter(move |(_, variable)| variable.space == space);
        variables.map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx()))
    };
    let workgroup_bytes: u32 = sizes(AddressSpace::WorkGroup).map(|size| size.next_multiple_of(16)).sum();
    assert!(workgroup_bytes <= WORKGROUP_BYTES, "{name} has {workgroup_bytes} bytes of workgroup memory");
    assert!(sizes(AddressSpace::Immediate).sum::<u32>() <= 4 * MAX_PARAMS as u32, "{name}");
    assert!(module.entry_points[0].workgroup_size.iter().product::<u32>() <= THREADS, "{name}");

    // naga translates the next two, but Metal has neither a sum of matrices nor a load of one from vectors.
    let functions = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
    for (function, info) in functions.chain([(&module.entry_points[0].function, info.get_entry_point(0))]) {
        let type_of = |expression: naga::Handle<naga::Expression>| info[expression].ty.inner_with(&module.types);
        for (handle, expression) in function.expressions.iter() {
            match expression {
                naga::Expression::Binary { .. } => {
                    assert!(!matches!(type_of(handle), TypeInner::CooperativeMatrix { .. }))
                }
                naga::Expression::CooperativeLoad { data, .. } => {
                    let pointee = type_of(data.pointer).pointer_base_type().unwrap();
                    assert!(matches!(pointee.inner_with(&module.types), TypeInner::Scalar(_)), "{name}");
                }
                _ => {}
            }
        }
    }

    let [reads, writes] = source.bindings();
    let slot = |group: usize| {
        let target = msl::BindTarget { buffer: Some(group as u8), mutable: group >= reads, ..Default::default() };
        (naga::ResourceBinding { group: group as u32, binding: 0 }, target)
    };
    let resources = msl::EntryPointResources {
        resources: (0..reads + writes).map(slot).collect(),
        immediates_buffer: Some(29),
        sizes_buffer: Some(30),
    };
    let options = msl::Options {
        lang_version: (2, 3),
        per_entry_point_map: [("main".into(), resources)].into(),
        fake_missing_bindings: false,
        ..Default::default()
    };
    let (metal, translation) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
    assert!(translation.entry_point_names[0].is_ok(), "{name}: {:?}", translation.entry_point_names);
    metal
}

fn every_set(config: KernelConfig) -> impl Iterator<Item = Sources> {
    let sets = APPLE_MATRICES.kernel_sets().into_iter().chain([KernelSet::PLAIN]);
    sets.map(move |kernels| Sources { kernels, config: config.clone() })
}

fn config(head_size: usize, group: usize) -> KernelConfig {
    KernelConfig {
        attention: AttentionShape { layers: 2, query_heads: 2 * group, kv_heads: 2, head_size },
        // The largest that the kernels take.
        delta: Some(DeltaShape { conv_kernel_size: 8, ..DELTA_SHAPES[0] }),
        experts: Some(EXPERTS_SHAPES[0]),
        has_adapters: true,
        half_type: HalfType::Bf16,
        schemes: schemes(),
    }
}

#[test]
fn every_models_kernels_translate_within_apples_limits() {
    for (head_size, group) in [(10, 1), (64, 7), (128, 2), (128, 40), (136, 1), (256, 8)] {
        for sources in every_set(config(head_size, group)) {
            let metal = String::from_iter(
                sources.model_kernels().into_iter().map(|kernel| translate(&sources.of_model(kernel))),
            );
            assert_eq!(metal.contains("simdgroup_multiply_accumulate"), sources.kernels.matrices.is_some());
        }
    }
}

#[test]
fn every_encodings_kernels_translate_within_apples_limits() {
    for sources in every_set(config(128, 2)) {
        for encoding in sources.config.encodings().chain([Encoding::Float(DType::F16)]) {
            let kernels = sources.format_kernels().into_iter();
            let metal = String::from_iter(kernels.map(|kernel| translate(&sources.of_format(kernel, encoding))));
            assert_eq!(metal.contains("simdgroup_multiply_accumulate"), sources.kernels.matrices.is_some());
        }
    }
}
