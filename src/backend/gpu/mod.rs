//! The host side of the tuned GPU back ends. It plans each step as a list of [`ops::Op`]s, and a [`device::Device`]
//! runs those with its own kernels.

// Each kind of device uses only a part of this module, and a build without a GPU has it only for its tests.
#![cfg_attr(not(all(feature = "cuda", feature = "wgpu")), allow(dead_code))]

mod activations;
mod attention;
pub mod attention_jobs;
mod autotune;
pub mod backend;
pub mod blas_probe;
pub mod device;
pub mod disk_cache;
pub mod experts;
mod gated_delta;
#[cfg(all(test, any(feature = "cuda", feature = "wgpu")))]
pub mod kernel_tests;
mod layer_buffers;
pub mod logits_reduce;
pub mod lora;
mod matmul;
mod matrix;
pub mod ops;
pub mod packing;
pub mod padding;
mod queue;
pub mod self_check;
pub mod settings;
#[cfg(test)]
mod tests;
pub mod tiles;
mod upload;
