//! The back ends, the `Backend` trait that they implement, and the types that they share.
//!
//! This is the only module that may use `unsafe` or a device `cfg`.

#[macro_use]
mod unrolled;

pub mod allocator;
pub mod arithmetic;
mod attention;
mod candidate;
mod cgroup;
#[cfg(any(test, feature = "cuda", feature = "wgpu"))]
mod conformance;
pub mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod cuda_pool;
pub mod device;
mod device_logits;
mod device_profile;
mod disjoint_slice;
pub mod encoding;
mod gated_delta;
#[cfg(any(test, feature = "cuda", feature = "wgpu"))]
mod gpu;
mod gumbel_noise;
mod host_memory;
mod interface;
mod kernel_config;
mod logits;
mod logits_reduce;
pub mod lora;
mod memory_limit;
mod mlp;
mod plan;
pub mod portable;
pub mod priority;
pub mod q8;
mod region;
mod reservations;
mod rotary;
mod routing;
pub mod signals;
mod simd;
mod stored_tensor;
mod thread_pool;
#[cfg(feature = "wgpu")]
mod wgpu;

pub use attention::{AttentionLayer, AttentionShape, CacheSpec, HeadNorms, Window};
pub use candidate::Candidate;
pub use candle_core::DType;
#[cfg(test)]
pub use device_logits::{DeviceLogits, Download};
pub use device_profile::DeviceProfile;
pub use gated_delta::{DeltaShape, StoredDelta};
pub use gumbel_noise::Noise;
pub use interface::{Backend, KeptEncodings, Update};
pub use kernel_config::KernelConfig;
pub use logits::{LogitsHints, LogitsRow, MAX_REQUESTED_IDS, OwnedLogitsRow, Query, Reductions, Shortlist, Summary};
pub use lora::{LoraDigest, LoraGroup, LoraShape, LoraTarget, LoraWeights};
pub use mlp::{Activation, ExpertId, ExpertsShape, StoredExperts, StoredMlp, StoredSharedExpert};
pub use plan::{Capacity, CapacityLimits, PAGE_TOKENS, PageCopy, PageId, PageTable, Plan, Recurrence, Span, StateId};
pub use region::{Bytes, Region};
pub use rotary::Rotary;
pub use simd::{HalfType, Isa};
pub use stored_tensor::{StoredLinear, StoredTensor};
pub use thread_pool::ThreadPool;
