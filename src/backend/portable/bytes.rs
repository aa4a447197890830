//! Copies tensors to the host as plain bytes, and back.

use anyhow::Result;
use candle_core::Tensor;

use crate::backend::interface::check_length;

fn byte_length(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

/// The elements of all tensors, one after the other.
pub fn to_bytes(tensors: &[Tensor]) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(tensors.iter().map(byte_length).sum());
    tensors.iter().try_for_each(|tensor| tensor.force_contiguous()?.write_bytes(&mut bytes))?;
    Ok(bytes)
}

/// The inverse of [`to_bytes`], for tensors with the shapes, types and devices of `like`.
pub fn from_bytes(mut bytes: &[u8], like: &[Tensor]) -> Result<Vec<Tensor>> {
    check_length(bytes, like.iter().map(byte_length).sum())?;
    let read = |like: &Tensor| {
        let own = bytes.split_off(..byte_length(like)).unwrap_or_default();
        Ok(Tensor::from_raw_buffer(own, like.dtype(), like.dims(), like.device())?)
    };
    like.iter().map(read).collect()
}
