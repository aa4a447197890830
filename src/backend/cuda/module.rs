//! Compiled kernels that the driver has loaded, and their launches.

use std::sync::Arc;

use anyhow::{Context, Result};
use candle_core::cuda::cudarc::driver::{
    CudaContext, CudaFunction, CudaModule, CudaStream, LaunchConfig, PushKernelArg, sys,
};
use candle_core::cuda::cudarc::nvrtc::Ptx;
use rustc_hash::FxHashMap;

/// One launch of a kernel. Every parameter is 64 bits wide.
pub struct Launch {
    pub name: String,
    pub grid: [usize; 2],
    pub threads: usize,
    /// Its dynamic shared memory, which is the same in all launches of a kernel.
    pub shared_bytes: usize,
    pub arguments: Vec<u64>,
}

impl Launch {
    pub fn new(name: &str, grid: [usize; 2], threads: usize, arguments: &[u64]) -> Self {
        Self { name: name.into(), grid, threads, shared_bytes: 0, arguments: arguments.into() }
    }
}

pub struct Module {
    module: Arc<CudaModule>,
    functions: FxHashMap<String, CudaFunction>,
}

impl Module {
    pub fn load(context: &Arc<CudaContext>, ptx: String) -> Result<Self> {
        let module = context.load_module(Ptx::from_src(ptx)).context("the driver cannot load the kernels")?;
        Ok(Self { module, functions: FxHashMap::default() })
    }

    /// # Safety
    ///
    /// The arguments must match the kernel's parameters, and the memory that they point to must live until the stream
    /// has run the kernel.
    pub unsafe fn launch(&mut self, stream: &CudaStream, launch: &Launch) -> Result<()> {
        let Launch { name, grid, threads, shared_bytes, arguments } = launch;
        if !self.functions.contains_key(name) {
            let function = self.module.load_function(name)?;
            let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function.set_attribute(attribute, *shared_bytes as i32)?;
            self.functions.insert(name.clone(), function);
        }
        let mut builder = stream.launch_builder(&self.functions[name]);
        arguments.iter().for_each(|argument| _ = builder.arg(argument));
        let (grid_dim, block_dim) = ((grid[0] as u32, grid[1] as u32, 1), (*threads as u32, 1, 1));
        let config = LaunchConfig { grid_dim, block_dim, shared_mem_bytes: *shared_bytes as u32 };
        // SAFETY: the caller guarantees the arguments, and the driver copies them before it returns.
        unsafe { builder.launch(config) }.map(drop).with_context(|| format!("cannot launch {name}"))
    }
}
