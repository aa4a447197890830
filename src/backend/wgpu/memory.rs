//! The device's buffers. Each gets its bind groups when it is allocated, so that a step creates none.

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;
use wgpu::BufferUsages;

use super::connection::Connection;
use crate::backend::gpu::ops::BufferId;

/// Kernels read buffers as vectors of this many bytes.
const PIECE: usize = 16;

#[derive(Clone, Copy)]
pub enum Access {
    Read,
    Write,
}

/// The layout of a bind group with one buffer, for each [`Access`].
pub type Layouts = [wgpu::BindGroupLayout; 2];

struct Allocation {
    buffer: wgpu::Buffer,
    /// For each [`Access`].
    bind_groups: [wgpu::BindGroup; 2],
}

pub struct Memory {
    pub layouts: Layouts,
    pub max_buffer_bytes: usize,
    allocations: FxHashMap<BufferId, Allocation>,
    next_id: u64,
    /// What is bound in place of a buffer that a dispatch does not use, for each [`Access`].
    placeholders: [BufferId; 2],
}

impl Memory {
    /// Buffers stay within `limit` bytes, and within the device's limits.
    pub fn new(connection: &Connection, limit: usize) -> Result<Self> {
        let layout = |read_only| {
            let ty = wgpu::BufferBindingType::Storage { read_only };
            let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
            let entry =
                wgpu::BindGroupLayoutEntry { binding: 0, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None };
            connection
                .device
                .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &[entry] })
        };
        let limits = connection.device.limits();
        let own_limit = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size) as usize;
        let mut memory = Self {
            layouts: [true, false].map(layout),
            max_buffer_bytes: limit.min(own_limit) / PIECE * PIECE,
            allocations: FxHashMap::default(),
            next_id: 0,
            placeholders: Default::default(),
        };
        memory.placeholders = [memory.allocate(connection, 0)?, memory.allocate(connection, 0)?];
        Ok(memory)
    }

    pub fn allocate(&mut self, connection: &Connection, bytes: usize) -> Result<BufferId> {
        let limit = self.max_buffer_bytes;
        ensure!(bytes <= limit, "its kernels can bind {} MiB at most", limit >> 20);
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let allocation = connection.run(|| {
            let buffer = connection.buffer(bytes.max(1).next_multiple_of(PIECE), usage);
            let entries = &[wgpu::BindGroupEntry { binding: 0, resource: buffer.as_entire_binding() }];
            let bind = |layout| {
                connection.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries })
            };
            Ok(Allocation { bind_groups: self.layouts.each_ref().map(bind), buffer })
        })?;
        self.next_id += 1;
        self.allocations.insert(BufferId(self.next_id), allocation);
        Ok(BufferId(self.next_id))
    }

    /// The memory returns once the work that uses it has finished.
    pub fn free(&mut self, id: BufferId) {
        self.allocations.remove(&id).inspect(|allocation| allocation.buffer.destroy());
    }

    pub fn buffer(&self, id: BufferId) -> &wgpu::Buffer {
        &self.allocations[&id].buffer
    }

    pub fn bind_group(&self, id: Option<BufferId>, access: Access) -> &wgpu::BindGroup {
        &self.allocations[&id.unwrap_or(self.placeholders[access as usize])].bind_groups[access as usize]
    }
}
