//! Compiles the kernels, all before the first step.

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;

use super::connection::Connection;
use super::dispatch::{Kernel, MAX_PARAMS};
use super::memory::{Access, Layouts};
use super::source::{Source, Sources};
use crate::backend::encoding::Encoding;
use crate::backend::gpu::ops::FormatId;

pub struct Pipeline {
    pub name: String,
    pub compiled: wgpu::ComputePipeline,
}

pub struct Pipelines {
    pub sources: Sources,
    /// A [`FormatId`] is an index into this.
    pub encodings: Vec<Encoding>,
    layouts: Layouts,
    by_kernel: FxHashMap<Kernel, Pipeline>,
}

impl Pipelines {
    pub fn new(connection: &Connection, layouts: Layouts, sources: Sources) -> Result<Self> {
        let mut pipelines = Self { sources, encodings: Vec::new(), layouts, by_kernel: FxHashMap::default() };
        let model = pipelines.sources.model_kernels().into_iter();
        let model = model.map(|kernel| (Kernel::Model(kernel), pipelines.sources.of_model(kernel))).collect();
        pipelines.add(connection, model)?;
        for encoding in Vec::from_iter(pipelines.sources.config.encodings()) {
            pipelines.load_format(connection, encoding)?;
        }
        Ok(pipelines)
    }

    pub fn load_format(&mut self, connection: &Connection, encoding: Encoding) -> Result<FormatId> {
        if let Some(index) = self.encodings.iter().position(|&known| known == encoding) {
            return Ok(FormatId(index));
        }
        let format = FormatId(self.encodings.len());
        let with_source = |kernel| (Kernel::Format(kernel, format), self.sources.of_format(kernel, encoding));
        self.add(connection, self.sources.format_kernels().into_iter().map(with_source).collect())?;
        self.encodings.push(encoding);
        Ok(format)
    }

    pub fn get(&self, kernel: Kernel) -> Result<&Pipeline> {
        self.by_kernel.get(&kernel).with_context(|| format!("{kernel:?} has not been compiled for this model"))
    }

    /// Compiles each kernel on a thread of its own.
    fn add(&mut self, connection: &Connection, kernels: Vec<(Kernel, Source)>) -> Result<()> {
        let compile_all = || {
            std::thread::scope(|scope| {
                let start = |(kernel, source)| (kernel, scope.spawn(|| self.compile(connection, source)));
                let threads = Vec::from_iter(kernels.into_iter().map(start)).into_iter();
                let joined = threads.map(|(kernel, thread)| Some((kernel, thread.join().ok()?)));
                joined.collect::<Option<Vec<_>>>().context("the compiler has failed")
            })
        };
        let compiled = connection.run(compile_all).context("the kernels do not compile")?;
        self.by_kernel.extend(compiled);
        Ok(())
    }

    fn compile(&self, connection: &Connection, source: Source) -> Pipeline {
        let device = &connection.device;
        let ([reads, writes], label) = (source.bindings(), Some(&*source.name));
        let groups = [(Access::Read, reads), (Access::Write, writes)]
            .map(|(access, count)| vec![Some(&self.layouts[access as usize]); count]);
        let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &groups.concat(),
            immediate_size: 4 * MAX_PARAMS as u32,
        });
        let text = source.text;
        #[cfg(test)]
        let text = if connection.has_only_8x8 { super::composed_matrices::compose(text) } else { text };
        let descriptor = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(text.into()) };
        // naga's checks of bounds and loops cost speed, so only the kernel tests keep them.
        // SAFETY: the host side checks every size and index that a kernel gets, and all loops end.
        let module =
            unsafe { device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::all(cfg!(test))) };
        let compiled = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&layout),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Pipeline { name: source.name, compiled }
    }
}
