//! Puts together the WGSL of each kernel, from its files and the constants of one model.

use std::fmt;

use super::geometry::{self, FewRows, KernelSet, STAGED_HEIGHT};
use crate::backend::encoding::Encoding;
use crate::backend::gpu::attention_jobs::SEGMENTS_PER_DOUBLING;
use crate::backend::gpu::logits_reduce::MAX_SHORTLIST;
use crate::backend::gpu::lora;
use crate::backend::gpu::ops::AttentionKernel;
use crate::backend::gpu::packing::scheme_constants;
use crate::backend::gpu::padding::pad_head;
use crate::backend::lora::MAX_PARTS;
use crate::backend::{DType, KernelConfig, MAX_REQUESTED_IDS};

macro_rules! files {
    ($($name:literal),*) => { concat!($(include_str!(concat!("kernels/", $name, ".wgsl"))),*) };
}

/// A kernel that does not read weight matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ModelKernel {
    CountPass,
    SelectRows,
    PermuteColumns,
    AddNorm,
    Activate,
    LoraShrink,
    LoraExpand,
    CopyPages,
    RopeAndCache,
    Attention(AttentionKernel),
    MergeAttention,
    ReduceLogits,
    GatedDelta,
    RouterLogits,
    RouteTokens,
    GroupByExpert,
    SumExperts,
}

/// A kernel that is compiled for each format of the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FormatKernel {
    Embed,
    /// With the height of its tile.
    Matmul(usize),
}

pub struct Source {
    pub name: String,
    pub text: String,
}

impl Source {
    /// The number of buffers that the kernel only reads, and of those that it writes.
    pub fn bindings(&self) -> [usize; 2] {
        ["var<storage>", "var<storage, read_write>"].map(|declaration| self.text.matches(declaration).count())
    }
}

#[derive(Clone)]
pub struct Sources {
    pub kernels: KernelSet,
    pub config: KernelConfig,
}

impl Sources {
    fn assemble(&self, kernel: impl fmt::Debug, constants: &[(&str, usize)], files: &[&str]) -> Source {
        let mut text = String::from("enable f16;\n");
        if let Some(size) = self.kernels.matrices.map(|matrices| matrices.size) {
            // naga asks for control flow that is uniform in the whole workgroup, where one subgroup's is enough.
            text += "enable wgpu_cooperative_matrix;\ndiagnostic(off, derivative_uniformity);\n";
            for (name, scalar, role) in [("Left", "f16", 'A'), ("Right", "f16", 'B'), ("Sums", "f32", 'C')] {
                text += &format!("alias {name} = coop_mat{size}x{size}<{scalar}, {role}>;\n");
            }
            text += &format!("const MATRIX = {size}u;\n");
        }
        text.extend(constants.iter().map(|(name, value)| format!("const {name} = {value}u;\n")));
        Source { name: format!("{kernel:?}"), text: text + files!("common") + &files.concat() }
    }

    /// The kernels that this model needs.
    pub fn model_kernels(&self) -> Vec<ModelKernel> {
        use ModelKernel::*;
        let mut all = vec![CountPass, SelectRows, PermuteColumns, AddNorm, Activate, CopyPages, RopeAndCache];
        all.extend([AttentionKernel::Decode, AttentionKernel::Prefill].map(Attention));
        all.extend([MergeAttention, ReduceLogits]);
        all.extend([LoraShrink, LoraExpand].into_iter().filter(|_| self.config.has_adapters));
        all.extend(self.config.delta.map(|_| GatedDelta));
        all.extend(self.config.experts.iter().flat_map(|_| [RouterLogits, RouteTokens, GroupByExpert, SumExperts]));
        all
    }

    pub fn format_kernels(&self) -> Vec<FormatKernel> {
        self.kernels.tile_heights().into_iter().map(FormatKernel::Matmul).chain([FormatKernel::Embed]).collect()
    }

    /// A kernel gets only the constants that it uses, so that the driver's cache has it for other models too.
    pub fn of_model(&self, kernel: ModelKernel) -> Source {
        let shape = &self.config.attention;
        let heads = [
            ("HEAD_WIDTH", shape.head_size),
            ("HEAD_SIZE", pad_head(shape.head_size)),
            ("QUERY_HEADS", shape.query_heads),
            ("KV_HEADS", shape.kv_heads),
        ];
        let (rows, experts) = ([("ROW_THREADS", geometry::ROW_THREADS)], [("MAX_EXPERTS", geometry::MAX_EXPERTS)]);
        let lora = [("ROWS", lora::TILE_ROWS), ("THREADS", lora::THREADS), ("PARTS", MAX_PARTS)];
        let assemble = |constants: &[_], files: &str| self.assemble(kernel, constants, &[files]);
        match kernel {
            ModelKernel::CountPass => assemble(&[], files!("count_pass")),
            ModelKernel::SelectRows => assemble(&[], files!("select_rows")),
            ModelKernel::PermuteColumns => assemble(&[], files!("permute_columns")),
            ModelKernel::AddNorm => assemble(&[], files!("reduce", "add_norm")),
            ModelKernel::Activate => assemble(&rows, files!("activate")),
            ModelKernel::LoraShrink => assemble(&lora, files!("lora", "lora_shrink")),
            ModelKernel::LoraExpand => assemble(&lora, files!("lora", "lora_expand")),
            ModelKernel::CopyPages => assemble(&rows, files!("copy_pages")),
            ModelKernel::RopeAndCache => assemble(&heads, files!("reduce", "cache_layout", "rope_and_cache")),
            ModelKernel::Attention(kind) => {
                let queries = self.kernels.attention_queries(kind, shape);
                let tile = [("QUERIES", queries), ("SEGMENTS_PER_DOUBLING", SEGMENTS_PER_DOUBLING)];
                let products = match self.kernels.matrices {
                    Some(_) => files!("attention_cooperative"),
                    None => files!("attention_plain"),
                };
                let files = [files!("cache_layout", "softmax"), products, files!("attention")];
                self.assemble(kernel, &[&heads[..], &tile].concat(), &files)
            }
            ModelKernel::MergeAttention => assemble(&heads, files!("cache_layout", "softmax", "merge_attention")),
            ModelKernel::ReduceLogits => assemble(
                &[("MAX_SHORTLIST", MAX_SHORTLIST), ("MAX_REQUESTED", MAX_REQUESTED_IDS)],
                files!("reduce", "gumbel_noise", "reduce_logits"),
            ),
            ModelKernel::GatedDelta => {
                let constants = self.config.delta.iter().flat_map(|shape| {
                    [
                        ("KEY_HEADS", shape.key_heads),
                        ("VALUE_HEADS", shape.value_heads),
                        ("KEY_SIZE", shape.key_size),
                        ("VALUE_SIZE", shape.value_size),
                        ("CONV_SIZE", shape.conv_kernel_size),
                    ]
                });
                assemble(&Vec::from_iter(constants), files!("gated_delta"))
            }
            ModelKernel::RouterLogits => assemble(
                &[("ROUTER_ROWS", geometry::ROUTER_ROWS), ("ROUTER_LOGITS", geometry::ROUTER_LOGITS)],
                files!("router_logits"),
            ),
            ModelKernel::RouteTokens => assemble(&experts, files!("reduce", "route_tokens")),
            ModelKernel::GroupByExpert => assemble(&experts, files!("group_by_expert")),
            ModelKernel::SumExperts => assemble(&rows, files!("sum_experts")),
        }
    }

    pub fn of_format(&self, kernel: FormatKernel, encoding: Encoding) -> Source {
        let (mut constants, weights) = match encoding {
            Encoding::Float(dtype) => (vec![("IS_BF16", (dtype == DType::BF16).into())], files!("float_weights")),
            Encoding::Quantized(scheme) => (scheme_constants(&scheme), files!("quantized_weights")),
        };
        let mut files = vec![weights];
        match kernel {
            FormatKernel::Embed => files.push(files!("embed")),
            FormatKernel::Matmul(height) => {
                constants.extend([("TOKENS", height), ("PARTS", geometry::PARTS)]);
                files.push(files!("matmul"));
                let is_low = height < STAGED_HEIGHT;
                match self.kernels.matrices {
                    _ if is_low && self.kernels.few_rows != FewRows::Matrices => {
                        constants.push(("SUMS_OCTETS", (self.kernels.few_rows == FewRows::MatvecByOctets).into()));
                        files.push(files!("matmul_split", "matvec"));
                    }
                    None => files.push(files!("stage_packed", "stage_weights", "matmul_tiled", "tile_plain")),
                    Some(matrices) => {
                        constants.extend([("THREADS", matrices.threads()), ("TEAMS", geometry::TEAMS)]);
                        // All matrices of Metal are 8 × 8, so a driver with that size tests what a Mac runs.
                        files.push(if matrices.size == 8 { files!("stage_scalar") } else { files!("stage_packed") });
                        files.push(match is_low {
                            true => files!("stage_weights", "matmul_split", "matmul_narrow"),
                            false => files!("stage_weights", "matmul_tiled", "tile_cooperative"),
                        });
                    }
                }
            }
        }
        self.assemble(format_args!("{kernel:?} {encoding}"), &constants, &files)
    }
}
