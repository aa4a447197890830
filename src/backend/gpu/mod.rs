//! The host side of the tuned GPU back ends. It plans each step as a list of [`ops::Op`]s, and a [`device::Device`]
//! runs those with its own kernels.

// A build without a GPU has this module only for its tests.
#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

mod activations;
mod attention;
pub mod attention_jobs;
pub mod backend;
pub mod blas_probe;
pub mod device;
pub mod disk_cache;
pub mod experts;
mod gated_delta;
pub mod logits_reduce;
mod matmul;
mod matrix;
pub mod ops;
pub mod packing;
mod padding;
mod queue;
pub mod self_check;
#[cfg(test)]
mod tests;
pub mod tiles;
mod upload;
