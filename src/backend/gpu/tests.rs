//! Tests the host side without a GPU. `kernel_tests.rs` runs it with real kernels.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use parking_lot::Mutex;
use proptest::prelude::*;

use super::attention_jobs::{Partition, Tiling, Tilings};
use super::backend::{Gpu, MatmulOptions};
use super::blas_probe::BlasUse;
use super::device::{Device, Properties, Submission};
use super::disk_cache::DiskCache;
use super::layer_buffers::LayerBuffers;
use super::ops::{Blas, BufferId, FormatId, Location, Op};
use super::packing::matrix_bytes;
use super::padding::{PADDING, ROW_MULTIPLE, pad_rows, pad_width, rows_that_fit};
use super::tiles::Tile;
use super::upload::fill_buffers;
use crate::backend::conformance::Random;
use crate::backend::encoding::{Encoding, Scheme};
use crate::backend::{Backend, HalfType, Isa, ThreadPool, Window};
use crate::testing::cases;

const TILINGS: Tilings = [
    Tiling { queries: 32, parallel_jobs: 100, min_positions: 128 },
    Tiling { queries: 128, parallel_jobs: 16, min_positions: 1024 },
];

#[derive(Clone, Copy, Default, PartialEq)]
enum Library {
    #[default]
    Works,
    Fails,
    IsWrong,
    /// It writes nothing when it gets the same work again, as a graph might that has not captured it.
    RunsOnce,
    DependsOnBatch,
}

/// A device with memory and a BLAS library, which runs no other operation. In its timings, a tile of 64 rows is the
/// fastest up to 128 rows.
#[derive(Default)]
struct FakeDevice {
    library: Library,
    memory: Mutex<Vec<Vec<u8>>>,
    submitted: Mutex<Vec<Op>>,
    timings: Mutex<usize>,
}

impl FakeDevice {
    fn multiply(&self, Blas { input, weights, output, m, k, n }: Blas) {
        let memory = &mut *self.memory.lock();
        let value = |at: Location, index: usize| {
            HalfType::Bf16
                .widen(bytemuck::pod_read_unaligned(&memory[at.buffer.0 as usize][at.offset + 2 * index..][..2]))
        };
        let sum = |at: usize| {
            let sum: f32 = (0..k).map(|i| value(input, at / n * k + i) * value(weights, at % n * k + i)).sum();
            match self.library {
                Library::IsWrong => sum + 1.0,
                Library::DependsOnBatch if m > 100 => sum.next_up(),
                _ => sum,
            }
        };
        for (row, sums) in Vec::from_iter((0..m * n).map(sum)).chunks(n).enumerate() {
            memory[output.buffer.0 as usize][output.offset + 4 * row * pad_width(n)..][..4 * n]
                .copy_from_slice(bytemuck::cast_slice(sums));
        }
    }
}

impl Device for FakeDevice {
    fn properties(&self) -> Properties {
        Properties {
            half_type: HalfType::Bf16,
            cache_type: HalfType::Bf16,
            attention_tilings: TILINGS,
            max_buffer_bytes: usize::MAX,
            max_rows: usize::MAX,
            has_blas: true,
            grows_cache: true,
        }
    }

    fn tile_height(&self, tile: Tile, rows: usize) -> usize {
        match tile {
            Tile::Small => rows.clamp(8, 16),
            Tile::Medium => rows.clamp(32, 64),
            Tile::Large => 128,
        }
    }

    fn variant(&self, blas: Option<&str>) -> String {
        blas.map_or("own", |_| "blas").into()
    }

    fn timing_key(&self, _: FormatId) -> String {
        "fake".into()
    }

    fn load_format(&self, encoding: Encoding) -> Result<FormatId> {
        Ok(FormatId(encoding.is_quantized().into()))
    }

    fn allocate(&self, bytes: usize) -> Result<BufferId> {
        let mut memory = self.memory.lock();
        memory.push(vec![0; bytes]);
        Ok(BufferId(memory.len() as u64 - 1))
    }

    unsafe fn free(&self, buffer: BufferId) {
        self.memory.lock()[buffer.0 as usize] = Vec::new();
    }

    unsafe fn write(&self, to: Location, bytes: &[u8]) -> Result<()> {
        self.memory.lock()[to.buffer.0 as usize][to.offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    unsafe fn read(&self, from: Location, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.memory.lock()[from.buffer.0 as usize][from.offset..][..bytes.len()]);
        Ok(())
    }

    unsafe fn copy(&self, from: BufferId, to: BufferId, bytes: usize) -> Result<()> {
        let memory = &mut *self.memory.lock();
        let source = memory[from.0 as usize][..bytes].to_vec();
        memory[to.0 as usize][..bytes].copy_from_slice(&source);
        Ok(())
    }

    fn reserve_transfers(&self, _: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn submit(&self, submission: Submission) -> Result<()> {
        let is_repeated = std::mem::replace(&mut *self.submitted.lock(), submission.ops.into()) == submission.ops;
        for op in submission.ops {
            match op {
                Op::Blas(_) if self.library == Library::Fails => bail!("not supported"),
                Op::Blas(_) if self.library == Library::RunsOnce && is_repeated => {}
                Op::Blas(blas) => self.multiply(*blas),
                _ => {}
            }
        }
        Ok(())
    }

    fn wait(&self, _: &mut [u8]) -> Result<()> {
        Ok(())
    }

    unsafe fn time(&self, ops: &[Op]) -> Result<Duration> {
        *self.timings.lock() += 1;
        let Op::Matmul(matmul) = ops[0] else { bail!("only matmuls are timed") };
        let fastest = if matmul.input.rows <= 128 { 64 } else { 128 };
        Ok(Duration::from_micros(10 + matmul.tile_rows.abs_diff(fastest) as u64) * ops.len() as u32)
    }
}

/// Loads a float matrix. Returns the back end's variant and, for each row count, the height of the tile that its own
/// matmul gets.
fn load_and_multiply(
    fake: &Arc<FakeDevice>,
    options: MatmulOptions,
    rows: &[usize],
) -> Result<(String, Vec<Option<usize>>)> {
    let (device, mut random): (Arc<dyn Device>, _) = (fake.clone(), Random::new(0));
    let mut gpu = Gpu::new(&device, options, Isa::best(), &Arc::new(ThreadPool::new(1)?))?;
    let (matrix, norm) = (gpu.load_head(&random.tensor(&[16, 20]))?, gpu.load_norm(&random.tensor(&[20]), 0.0)?);
    gpu.finish_loading()?;
    let height = |&rows: &usize| -> Result<_> {
        let [mut residual, mut normed, mut output] = Default::default();
        gpu.embed(&matrix, &vec![0; rows], 1.0, &mut residual)?;
        gpu.add_norm(&mut residual, None, &norm, &mut normed)?;
        gpu.linear(&normed, &matrix, &mut output)?;
        gpu.submit()?;
        let last = *fake.submitted.lock().last().unwrap();
        gpu.wait().map(|()| if let Op::Matmul(matmul) = last { Some(matmul.tile_rows) } else { None })
    };
    Ok((gpu.variant(), rows.iter().map(height).collect::<Result<_>>()?))
}

#[test]
fn our_matmul_serves_unless_the_library_works_and_is_batch_invariant() {
    let outcome = |library, blas| {
        let options = MatmulOptions { blas, tile: Some(Tile::Large), cache: DiskCache::default() };
        load_and_multiply(&Arc::new(FakeDevice { library, ..FakeDevice::default() }), options, &[3]).ok()
    };
    let (own, blas) = (Some(("own".into(), vec![Some(128)])), Some(("blas".into(), vec![None])));
    for (library, probed, forced) in [
        (Library::Works, &blas, &blas),
        (Library::Fails, &own, &None),
        (Library::IsWrong, &own, &None),
        (Library::RunsOnce, &own, &None),
        (Library::DependsOnBatch, &own, &blas),
    ] {
        let outcomes = [BlasUse::Never, BlasUse::Probed, BlasUse::Always].map(|blas| outcome(library, blas));
        assert_eq!(outcomes.each_ref(), [&own, probed, forced]);
    }
}

#[test]
fn the_fastest_tiles_are_chosen_and_remembered_unless_one_is_forced() {
    let folder = tempfile::tempdir().unwrap();
    let cache = DiskCache { folder: Some(folder.path().join("new")) };
    let heights = |tile| {
        let (fake, options) =
            (Arc::<FakeDevice>::default(), MatmulOptions { blas: BlasUse::Never, tile, cache: cache.clone() });
        let (_, heights) = load_and_multiply(&fake, options, &[1, 16, 40, 128, 129, 3000]).unwrap();
        (Vec::from_iter(heights.into_iter().flatten()), *fake.timings.lock() > 0)
    };
    assert_eq!(heights(Some(Tile::Small)), (vec![8, 16, 16, 16, 16, 16], false));
    let timed = vec![32, 32, 64, 64, 128, 128];
    assert_eq!([heights(None), heights(None)], [(timed.clone(), true), (timed.clone(), false)]);
    assert_eq!(heights(Some(Tile::Large)), (vec![128; 6], false));

    let entry = folder.path().join("new").read_dir().unwrap().next().unwrap().unwrap().path();
    let text = std::fs::read_to_string(&entry).unwrap();
    for damaged in [text.replace("medium", "small"), text.replace("cache 1", "cache 2"), text[..9].into()] {
        std::fs::write(&entry, damaged).unwrap();
        assert_eq!(heights(None), (timed.clone(), true));
    }
    // A cache that cannot be written changes nothing else.
    let unwritable = DiskCache { folder: Some(entry.join("below a file")) };
    unwritable.put("key", "value");
    assert_eq!(unwritable.get("key"), None);
}

#[test]
fn weights_take_little_more_than_in_a_gguf_file() {
    use Scheme as S;
    // The bytes of 256 weights in ggml, and the most by which the device may exceed them, in percent.
    for (scheme, file_bytes, percent) in [
        (S::Q4_0, 144, 0),
        (S::Q5_1, 192, 0),
        (S::Q8_0, 272, 0),
        (S::Q2_K, 84, 0),
        (S::Q3_K, 110, 4),
        (S::Q4_K, 144, 3),
        (S::Q5_K, 176, 3),
        (S::Q6_K, 210, 0),
        (S::IQ4_XS, 136, 2),
        (S::MXFP4, 136, 6),
    ] {
        let bytes = matrix_bytes(Encoding::Quantized(scheme), 32, 512) / 64;
        assert!(bytes >= file_bytes && 100 * bytes <= (100 + percent) * file_bytes, "{}: {bytes}", scheme.name);
    }
}

#[test]
fn one_long_stream_gets_as_many_jobs_as_many_short_ones() {
    let jobs = |streams: usize, length: usize| {
        let mut partition = Partition::new(TILINGS, 4, Window::Full);
        (0..streams).for_each(|row| _ = partition.add_span(row..row + 1, length - 1, 0));
        let jobs = partition.finish(1 << 14);
        (jobs.by_kernel[0].len(), jobs.by_kernel[0][0].end - jobs.by_kernel[0][0].start, jobs.merges.len())
    };
    assert_eq!([jobs(1, 8192), jobs(64, 128)], [(64, 128, 4), (64, 128, 0)]);
    // Streams that fill the GPU by their number are not split.
    assert_eq!(jobs(200, 6400), (200, 6400, 0));
    // The partial results of several very long streams fit, so no job is much longer than an even share of 10,486.
    assert_eq!(jobs(8, 131_072), (8 * (1 + 23 + 3 * 32), 10_496, 8 * 4));
}

proptest! {
    #![proptest_config(cases(200))]

    #[test]
    fn each_query_reads_its_window_once_and_merges_it_in_order(
        spans in prop::collection::vec((prop_oneof![1..4usize, 1..90usize], prop_oneof![0..300usize, 0..6000usize, 0..70_000usize]), 1..7),
        group in 1..9usize,
        window in prop_oneof![Just(Window::Full), prop_oneof![1..900usize, 1..30_000usize].prop_map(Window::Sliding)],
        max_partials in 0..3000usize,
    ) {
        let (mut partition, mut positions) = (Partition::new(TILINGS, group, window), Vec::new());
        for (length, position) in spans {
            partition.add_span(positions.len()..positions.len() + length, position, 0);
            positions.extend(position..position + length);
        }
        let jobs = partition.finish(max_partials);
        // The positions that each query's jobs read, by the partial result that they write.
        let mut reads = vec![std::collections::BTreeMap::new(); positions.len() * group];
        let mut written = std::collections::HashSet::new();
        for (list, tiling) in jobs.by_kernel.iter().zip(TILINGS) {
            for (job, at) in list.iter().flat_map(|job| (0..job.queries).map(move |at| (job, at))) {
                let query = (job.first_query + at) as usize;
                prop_assert!(job.queries as usize <= tiling.queries);
                prop_assert_eq!(job.row_to_position.wrapping_add((query / group) as u32) as usize, positions[query / group]);
                let partial = if job.partial == PADDING { PADDING } else { job.partial + at };
                prop_assert!(partial == PADDING || (written.insert(partial) && (partial as usize) < max_partials));
                prop_assert!(reads[query].insert(partial, job.start as usize..job.end as usize).is_none());
            }
        }
        for (query, reads) in reads.iter().enumerate() {
            let merges = jobs.merges.iter().filter(|merge| merge.query as usize == query);
            let merged = Vec::from_iter(merges.flat_map(|merge| (0..merge.count).map(|at| merge.partial + at * merge.stride)));
            prop_assert_eq!(Vec::from_iter(reads.keys().copied()), if merged.is_empty() { vec![PADDING] } else { merged });
            let (ranges, position) = (Vec::from_iter(reads.values()), positions[query / group]);
            prop_assert!(ranges[0].start <= window.first_position(position) && position < ranges[ranges.len() - 1].end);
            for pair in ranges.windows(2) {
                let later = pair[1];
                let seen = if let Window::Sliding(size) = window { size.min(later.start) } else { later.start };
                let segment = [128, 256, 512, 1024, 2048].into_iter().find(|length| seen < 64 * length).unwrap();
                prop_assert!(pair[0].end == later.start && later.start % segment == 0 && later.len() <= segment);
            }
        }
    }
}

proptest! {
    #![proptest_config(cases(64))]

    #[test]
    fn the_rows_that_fit_are_the_most_whose_padded_buffer_does(limit in 0..7000usize) {
        let padded = |rows: usize| pad_rows(rows).next_multiple_of(ROW_MULTIPLE);
        prop_assert!(padded(rows_that_fit(limit)) <= limit && padded(rows_that_fit(limit) + 1) > limit);
    }

    #[test]
    fn buffers_are_filled_in_order_and_up_to_their_limit(sizes in prop::collection::vec(1..40usize, 0..30), limit in 1..100usize) {
        let runs = Vec::from_iter(fill_buffers(&sizes, limit, |&size| size));
        let total = |run: &[usize]| run.iter().sum::<usize>();
        prop_assert_eq!(runs.concat(), &sizes[..]);
        prop_assert!(runs.iter().all(|run| run.len() == 1 || total(run) <= limit));
        prop_assert!(runs.windows(2).all(|pair| total(pair[0]) + pair[1][0] > limit));
    }

    #[test]
    fn a_cache_that_grows_keeps_its_slots_and_takes_at_most_half_more_than_they_need(
        slots in prop::collection::vec(0..40u32, 1..10),
    ) {
        const SLOT_BYTES: usize = 256 << 10;
        let fake = Arc::new(FakeDevice::default());
        let mut buffers = LayerBuffers::new(&(fake.clone() as _), 2, SLOT_BYTES, 40).unwrap();
        for (count, &slot) in (1..).zip(&slots) {
            buffers.reserve([slot].into_iter()).unwrap();
            let (layer, memory) = (buffers.layer(1).buffer.0 as usize, &mut *fake.memory.lock());
            memory[layer][(slot as usize + 1) * SLOT_BYTES - 1] = 1;
            prop_assert!(slots[..count].iter().all(|&slot| memory[layer][(slot as usize + 1) * SLOT_BYTES - 1] == 1));
            let needed = *slots[..count].iter().max().unwrap() as usize + 1;
            prop_assert!(memory.iter().map(Vec::len).sum::<usize>() <= 2 * (3 * needed / 2).min(40) * SLOT_BYTES);
        }
    }
}
