//! The operands of a matrix product, and the cuBLAS call that computes it.

use std::sync::Arc;

use anyhow::Result;
use candle_core::cuda::cudarc::cublas::{CudaBlas, result, sys};
use sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use sys::cudaDataType_t::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};

use super::gpu::{Address, Buffer, Gpu};
use crate::backend::HalfType;

/// f32 `[m, n]` from 16-bit `[m, k]` and `[n, k]`. All sizes are padded.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Gemm {
    pub input: Address,
    pub weight: Address,
    /// Null unless the weight is q8_0, which only our matmul takes.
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
        // SAFETY: the workspace lives as long as the handle. With no room there, cuBLAS cannot split sums by the
        // batch's size.
        unsafe { sys::cublasSetWorkspace_v2(*handle.handle(), workspace.address as _, 0) }.result()?;
        let input_type = if gpu.half_type == HalfType::Bf16 { CUDA_R_16BF } else { CUDA_R_16F };
        Ok(Self { handle, input_type, _workspace: workspace })
    }

    /// # Safety
    ///
    /// The product's memory must have its sizes, and live until the stream has run it.
    pub unsafe fn gemm(&self, gemm: &Gemm) -> Result<()> {
        let [m, k, n] = [gemm.m, gemm.k, gemm.n].map(|size| size as i32);
        let (one, zero) = (1f32, 0f32);
        // SAFETY: the caller vouches for the memory. cuBLAS is column-major, so this asks for the transposed product.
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
