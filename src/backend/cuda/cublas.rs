//! The operands of a GEMM, and the cuBLAS call that computes it.

use std::sync::Arc;

use anyhow::Result;
use candle_core::cuda::cudarc::cublas::{CudaBlas, result, sys};
use sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use sys::cudaDataType_t::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};

use super::gpu::{Address, Buffer, Gpu};
use crate::backend::HalfType;

/// A GEMM with a 16-bit `[m, k]` input, an `[n, k]` weight and an f32 `[m, n]` output. All sizes are padded.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Gemm {
    pub input: Address,
    pub weight: Address,
    /// The scales of a q8_0 weight, which only the custom matmul supports. For a 16-bit weight, this is null.
    pub scales: Address,
    pub output: Address,
    pub m: usize,
    pub k: usize,
    pub n: usize,
}

pub struct Blas {
    handle: CudaBlas,
    input_type: sys::cudaDataType_t,
    /// cuBLAS needs an address for its workspace, even for an empty one.
    _workspace: Buffer,
}

impl Blas {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let (handle, workspace) = (CudaBlas::new(Arc::clone(&gpu.stream))?, Buffer::zeroed(gpu, 256)?);
        // SAFETY: the workspace lives as long as the handle. Its size is given as 0, so that cuBLAS cannot choose a
        // split-K that depends on the batch size.
        unsafe { sys::cublasSetWorkspace_v2(*handle.handle(), workspace.address as _, 0) }.result()?;
        let input_type = if gpu.half_type == HalfType::Bf16 { CUDA_R_16BF } else { CUDA_R_16F };
        Ok(Self { handle, input_type, _workspace: workspace })
    }

    /// # Safety
    ///
    /// The operands must have the sizes that `gemm` states, and must live until the stream has run it.
    pub unsafe fn gemm(&self, gemm: &Gemm) -> Result<()> {
        let [m, k, n] = [gemm.m, gemm.k, gemm.n].map(|size| size as i32);
        let (one, zero) = (1f32, 0f32);
        // SAFETY: the caller guarantees the operands. cuBLAS is column-major, so this asks for the transposed product.
        #[rustfmt::skip]
        unsafe {
            result::gemm_ex(
                *self.handle.handle(), CUBLAS_OP_T, CUBLAS_OP_N, n, m, k, (&raw const one).cast(),
                gemm.weight as _, self.input_type, k,
                gemm.input as _, self.input_type, k, (&raw const zero).cast(),
                gemm.output as _, CUDA_R_32F, n,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }?;
        Ok(())
    }
}
