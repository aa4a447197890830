//! One GPU behind wgpu as a [`Device`]: its queue, its memory, and the kernels for one model.

use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::adapter::Adapter;
use super::commands::{Recorder, Recordings, UNIT_OPERATIONS, Work};
use super::connection::Connection;
use super::dispatch::Share;
use super::geometry::{KernelSet, MAX_GROUPS};
use super::memory::Memory;
use super::pipelines::Pipelines;
use super::profile::{Profile, time_passes};
use super::source::Sources;
use super::transfers::Transfers;
use crate::backend::encoding::Encoding;
use crate::backend::gpu::device::{Device, Properties, Submission};
use crate::backend::gpu::disk_cache::sha256;
use crate::backend::gpu::ops::{BufferId, FormatId, Location, Op};
use crate::backend::gpu::tiles::Tile;
use crate::backend::{HalfType, KernelConfig};

struct State {
    memory: Memory,
    pipelines: Pipelines,
    transfers: Transfers,
    recordings: Recordings,
    profile: Option<Profile>,
}

pub struct Wgpu {
    pub(super) connection: Connection,
    /// Tests lower this, so that short work is cut too.
    pub(super) unit_operations: usize,
    kernels: KernelSet,
    properties: Properties,
    /// The GPU and its driver.
    description: String,
    state: Mutex<State>,
}

impl Wgpu {
    /// Buffers stay within `max_buffer_bytes`, and within the device's limits.
    pub fn open(adapter: &Adapter, kernels: KernelSet, max_buffer_bytes: usize, config: &KernelConfig) -> Result<Self> {
        let connection = Connection::open(adapter, kernels)?;
        let mut memory = Memory::new(&connection, max_buffer_bytes)?;
        let transfers = Transfers::new(&connection, &mut memory)?;
        let pipelines =
            Pipelines::new(&connection, memory.layouts.clone(), Sources { kernels, config: config.clone() })?;
        Ok(Self {
            properties: Properties {
                half_type: config.half_type,
                cache_type: HalfType::F16,
                attention_tilings: kernels.attention_tilings(&config.attention),
                max_buffer_bytes: memory.max_buffer_bytes,
                max_rows: MAX_GROUPS,
                has_blas: false,
                // On a card, nothing would keep other programs from the memory that the cache still needs.
                grows_cache: adapter.is_shared_with_host(),
            },
            description: adapter.describe(),
            state: Mutex::new(State { memory, pipelines, transfers, recordings: Recordings::default(), profile: None }),
            connection,
            unit_operations: UNIT_OPERATIONS,
            kernels,
        })
    }

    /// From now on, kernels run one by one, and their times go to `file`.
    pub fn start_profile(&self, file: File) -> Result<()> {
        self.state.lock().profile = Some(Profile::start(file).context("cannot start the profile of the kernels")?);
        Ok(())
    }

    /// The lock also makes sure that an error goes to the call that caused it.
    fn run<T>(&self, call: impl FnOnce(&Connection, &mut State) -> Result<T>) -> Result<T> {
        let state = &mut *self.state.lock();
        self.connection.run(|| call(&self.connection, state))
    }
}

impl Device for Wgpu {
    fn properties(&self) -> Properties {
        self.properties
    }

    fn tile_height(&self, tile: Tile, rows: usize) -> usize {
        self.kernels.tile_height(tile, rows)
    }

    fn variant(&self, _: Option<&str>) -> String {
        format!("{}-wgpu-{}", self.description, self.kernels)
    }

    fn timing_key(&self, format: FormatId) -> String {
        let Pipelines { sources, encodings, .. } = &self.state.lock().pipelines;
        let texts =
            sources.format_kernels().into_iter().map(|kernel| sources.of_format(kernel, encodings[format.0]).text);
        format!("{}, source {}", self.description, sha256(String::from_iter(texts)))
    }

    fn load_format(&self, encoding: Encoding) -> Result<FormatId> {
        self.state.lock().pipelines.load_format(&self.connection, encoding)
    }

    fn allocate(&self, bytes: usize) -> Result<BufferId> {
        self.state.lock().memory.allocate(&self.connection, bytes)
    }

    unsafe fn free(&self, buffer: BufferId) {
        // A failure here leaves nothing to do, and a lost device fails the next step too.
        let _ = self.run(|connection, state| {
            state.recordings = Recordings::default();
            state.memory.free(buffer);
            connection.finish()
        });
    }

    unsafe fn write(&self, to: Location, bytes: &[u8]) -> Result<()> {
        self.run(|connection, state| {
            connection.queue.write_buffer(state.memory.buffer(to.buffer), to.offset as u64, bytes);
            // Waiting frees wgpu's copy of the bytes, so the weights are never held twice.
            connection.queue.submit([]);
            connection.finish()
        })
    }

    unsafe fn read(&self, from: Location, bytes: &mut [u8]) -> Result<()> {
        self.run(|connection, state| state.transfers.read(connection, &state.memory, from, bytes))
    }

    unsafe fn copy(&self, from: BufferId, to: BufferId, bytes: usize) -> Result<()> {
        self.run(|connection, State { memory, .. }| {
            let (from, to) = (memory.buffer(from), memory.buffer(to));
            connection
                .queue
                .submit([connection.record(|encoder| encoder.copy_buffer_to_buffer(from, 0, to, 0, bytes as u64))]);
            Ok(())
        })
    }

    fn reserve_transfers(&self, bytes: usize) -> Result<()> {
        self.state.lock().transfers.reserve(&self.connection, bytes)
    }

    unsafe fn submit(&self, Submission { uploads, ops, costs, download }: Submission) -> Result<()> {
        self.run(|connection, State { memory, pipelines, transfers, recordings, profile }| {
            let (recorder, queue) = (Recorder { connection, memory, pipelines }, &connection.queue);
            let (mut unsent, work) =
                (vec![transfers.upload(connection, memory, uploads)], Work::new(ops, costs, self.unit_operations));
            if let Some(profile) = profile {
                queue.submit(unsent.drain(..));
                profile.run(&recorder, ops, costs)?;
            } else {
                let mut ready = recordings.take(&work);
                tracing::trace!(operations = ops.len(), was_recorded_ahead = ready.is_some(), "submitting");
                for (index, pass) in work.cut().iter().enumerate() {
                    // A driver's time limit may apply to a whole submission, so each long pass is one.
                    if index > 0 {
                        queue.submit(unsent.drain(..));
                    }
                    unsent.push(ready.take().map_or_else(|| recorder.record(pass, transfers.pass_counter), Ok)?);
                    transfers.count_pass();
                }
            }
            queue.submit(unsent.into_iter().chain([transfers.download(connection, memory, download)]));
            Ok(())
        })
    }

    fn wait(&self, downloaded: &mut [u8]) -> Result<()> {
        self.run(|connection, State { memory, pipelines, transfers, recordings, .. }| {
            recordings.record_ahead(&Recorder { connection, memory, pipelines }, transfers.pass_counter)?;
            transfers.finish(connection, downloaded)
        })
    }

    unsafe fn time(&self, ops: &[Op]) -> Result<Duration> {
        self.run(|connection, State { memory, pipelines, .. }| {
            let recorder = Recorder { connection, memory, pipelines };
            let dispatches: Vec<_> = ops.iter().map(|op| recorder.dispatch(op, Share::WHOLE)).collect::<Result<_>>()?;
            Ok(time_passes(&recorder, &[&dispatches])?[0])
        })
    }
}
