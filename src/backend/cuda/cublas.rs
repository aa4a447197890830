//! The cuBLAS call that multiplies 16-bit matrices.

use std::sync::Arc;

use anyhow::{Context, Result};
use candle_core::cuda::cudarc::cublas::{CudaBlas, result, sys};
use candle_core::cuda::cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use sys::cudaDataType_t::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};

use super::transfers::address;
use crate::backend::HalfType;
use crate::backend::gpu::ops::{Blas, View};

pub struct Cublas {
    handle: CudaBlas,
    input_type: sys::cudaDataType_t,
    /// cuBLAS needs an address for its workspace, even for an empty one.
    _workspace: CudaSlice<u8>,
}

impl Cublas {
    pub fn new(stream: &Arc<CudaStream>, half_type: HalfType) -> Result<Self> {
        let handle = CudaBlas::new(Arc::clone(stream)).context("cannot open cuBLAS")?;
        let workspace = stream.alloc_zeros(256)?;
        // SAFETY: the workspace lives as long as the handle. Its size is given as 0, so that cuBLAS cannot choose a
        // split-K that depends on the batch size.
        let status = unsafe { sys::cublasSetWorkspace_v2(*handle.handle(), workspace.device_ptr(stream).0 as _, 0) };
        status.result().context("cuBLAS refuses an empty workspace")?;
        let input_type = if half_type == HalfType::Bf16 { CUDA_R_16BF } else { CUDA_R_16F };
        Ok(Self { handle, input_type, _workspace: workspace })
    }

    /// # Safety
    ///
    /// The operands must have the sizes that `blas` states, and must live until the stream has run it.
    pub unsafe fn gemm(&self, blas: &Blas) -> Result<()> {
        let stride = View { width: blas.n, ..View::default() }.stride();
        let [m, k, n, stride] = [blas.m, blas.k, blas.n, stride].map(|size| size as i32);
        let (one, zero) = (1f32, 0f32);
        // SAFETY: the caller guarantees the operands. cuBLAS is column-major, so this asks for the transposed product.
        #[rustfmt::skip]
        let status = unsafe {
            result::gemm_ex(
                *self.handle.handle(), CUBLAS_OP_T, CUBLAS_OP_N, n, m, k, (&raw const one).cast(),
                address(blas.weights) as _, self.input_type, k,
                address(blas.input) as _, self.input_type, k, (&raw const zero).cast(),
                address(blas.output) as _, CUDA_R_32F, stride,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        };
        status.context("cuBLAS fails")
    }
}
