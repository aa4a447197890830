// Paged attention for spans of any length.
//
// A context is cut into segments at absolute positions. Each gets a softmax of its own, and these are folded from the
// first to the last. One warp may fold all of a tile's segments, which suits a prompt, or many warps may take one each
// and leave the folding to `finish_attention`, which suits one stream at a long context. Both ways give the same bits.

constexpr u32 GROUP = QUERY_HEADS / KV_HEADS, TILE = 16;
// A query's partial result: its sums, its peak, its mass, and room to align the next.
constexpr u32 PARTIAL = HEAD_SIZE + 4;
// The sums of a large head do not fit the registers, so two warps take a job: each all scores, and a part of the
// values.
constexpr u32 PARTS = HEAD_SIZE > 128 ? 2 : 1, PART = HEAD_SIZE / PARTS;
constexpr float NO_SCORE = -1e30f;

// Up to 16 queries of a span that share a key head. Query q of a span is head q % GROUP of its token q / GROUP.
struct Tile {
  u32 span_row, span_position, pages, first_query, queries, first_job, jobs;
};

// Pages of a tile for one warp, from the start of a segment. Job j writes partial result j.
struct Job {
  u32 tile, first_page, end_page;
};

// Where in the step's data its lists are.
struct Lists {
  u32 tiles, tile_count, jobs, job_count;
};

// Scores are in units of log 2.
struct Softmax {
  float peak, mass;
};

// The arithmetic is spelled out, so that the compiler cannot round it differently in the two kernels.
struct Fold {
  float old_share, new_share;

  __device__ Fold(Softmax& total, Softmax next) {
    const float peak = fmaxf(total.peak, next.peak);
    old_share = exp2f(__fsub_rn(total.peak, peak));
    new_share = exp2f(__fsub_rn(next.peak, peak));
    total = {peak, (*this)(total.mass, next.mass)};
  }

  __device__ float operator()(float total, float next) const {
    return __fmaf_rn(total, old_share, __fmul_rn(next, new_share));
  }
};

__device__ u32 warp_in_grid() { return (blockIdx.x * blockDim.x + threadIdx.x) / WARP; }
__device__ u32 warps_in_grid() { return gridDim.x * blockDim.x / WARP; }

__device__ u64 partial_offset(u32 job, u32 query) {
  return ((u64(job) * KV_HEADS + blockIdx.y) * TILE + query) * PARTIAL;
}

__device__ u64 query_offset(const Tile& tile, u32 query) {
  const u32 in_span = tile.first_query + query;
  return (u64(tile.span_row + in_span / GROUP) * QUERY_HEADS + blockIdx.y * GROUP + in_span % GROUP) * HEAD_SIZE;
}

// Turns a query's scores of one page into weights. The first `visible` tokens of the page count.
__device__ uint4 weigh(const Sums (&scores)[4], u32 half, int visible, Softmax& softmax, float& shrink) {
  const float scale = 1.44269504f * rsqrtf(float(HEAD_SIZE));
  float weights[8], peak = softmax.peak;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const bool is_visible = i / 2 * 8 + 2 * int(quad_lane()) + i % 2 < visible;
    weights[i] = is_visible ? scores[i / 2].at[half][i % 2] * scale : 2 * NO_SCORE;
    peak = fmaxf(peak, weights[i]);
  }
  peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 1));
  peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 2));
  float mass = 0.0f;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    weights[i] = exp2f(weights[i] - peak);
    mass += weights[i];
  }
  mass += __shfl_xor_sync(ALL_LANES, mass, 1);
  mass += __shfl_xor_sync(ALL_LANES, mass, 2);
  shrink = exp2f(softmax.peak - peak);
  softmax = {peak, softmax.mass * shrink + mass};
  return {
      narrow_pair(weights[0], weights[1]), narrow_pair(weights[2], weights[3]), narrow_pair(weights[4], weights[5]),
      narrow_pair(weights[6], weights[7])};
}

// Each lane serves the queries quad() and quad() + 8, its two halves.
__device__ void absorb_page(
    const uint4* head, u32 part, const uint4* (&queries)[2], const int (&visible)[2], Softmax (&softmax)[2],
    Sums (&sums)[PART / 8]) {
  const uint4 *keys = head + threadIdx.x % WARP, *values = keys + (HEAD_VALUES + part * PART * PAGE) / 8;
  Sums scores[4] = {};
#pragma unroll 4
  for (u32 depth = 0; depth < HEAD_SIZE / 32; depth++) {
    const uint4 top = queries[0][4 * depth], bottom = queries[1][4 * depth];
#pragma unroll
    for (u32 eight = 0; eight < 4; eight++)
      multiply_32(scores[eight], top, bottom, keys[(eight * (HEAD_SIZE / 32) + depth) * WARP]);
  }
  float shrink[2];
  const uint4 top = weigh(scores, 0, visible[0], softmax[0], shrink[0]),
              bottom = weigh(scores, 1, visible[1], softmax[1], shrink[1]);
#pragma unroll
  for (u32 eight = 0; eight < PART / 8; eight++) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) sums[eight].at[i / 2][i % 2] *= shrink[i / 2];
    multiply_32(sums[eight], top, bottom, values[eight * WARP]);
  }
}

__device__ void fold_segment(
    float* partial, u32 part, Softmax& total, Softmax segment, const Sums (&sums)[PART / 8], u32 half, bool is_first) {
  const Fold fold(total, segment);
  float2* stored = reinterpret_cast<float2*>(partial + part * PART) + quad_lane();
#pragma unroll
  for (u32 eight = 0; eight < PART / 8; eight++) {
    const float2 before = is_first ? float2{0.0f, 0.0f} : stored[4 * eight];
    stored[4 * eight] = {fold(before.x, sums[eight].at[half][0]), fold(before.y, sums[eight].at[half][1])};
  }
  if (quad_lane() == 0 && part == 0) stored[HEAD_SIZE / 2] = {total.peak, total.mass};
}

// The warps of a column of the grid share the jobs among them. Grid: any number of blocks by key heads.
extern "C" __global__ void __launch_bounds__(4 * WARP) attend(
    const u32* data, const Lists* lists, const u16* queries, const u16* cache, u64 page_values, float* partials) {
  for (u32 task = warp_in_grid(); task < lists->job_count * PARTS; task += warps_in_grid()) {
    const u32 number = task / PARTS, part = task % PARTS;
    const Job job = reinterpret_cast<const Job*>(data + lists->jobs)[number];
    const Tile tile = reinterpret_cast<const Tile*>(data + lists->tiles)[job.tile];
    const uint4* own_queries[2];
    int context[2];
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      // Lanes beyond the tile's end repeat its last query, and store nothing.
      const u32 query = min(quad() + 8 * half, tile.queries - 1);
      own_queries[half] = reinterpret_cast<const uint4*>(queries + query_offset(tile, query)) + quad_lane();
      context[half] = tile.span_position + (tile.first_query + query) / GROUP + 1;
    }
    Softmax total[2] = {{NO_SCORE, 0.0f}, {NO_SCORE, 0.0f}};
    for (u32 first = job.first_page; first < job.end_page; first += SEGMENT_PAGES) {
      Softmax segment[2] = {{NO_SCORE, 0.0f}, {NO_SCORE, 0.0f}};
      Sums sums[PART / 8] = {};
#pragma unroll 1
      for (u32 page = first; page < min(first + SEGMENT_PAGES, job.end_page); page++) {
        const u16* head = cache + head_offset(data[tile.pages + page], page_values, blockIdx.y);
        const int visible[2] = {context[0] - int(page * PAGE), context[1] - int(page * PAGE)};
        absorb_page(reinterpret_cast<const uint4*>(head), part, own_queries, visible, segment, sums);
      }
#pragma unroll
      for (u32 half = 0; half < 2; half++) {
        const u32 query = quad() + 8 * half;
        if (query >= tile.queries) continue;
        fold_segment(
            partials + partial_offset(number, query), part, total[half], segment[half], sums, half,
            first == job.first_page);
      }
    }
  }
}

// Folds each query's partial results and normalises them. A warp takes a query. Grid: as for `attend`.
// `gates` may be null.
extern "C" __global__ void finish_attention(
    const u32* data, const Lists* lists, const float* partials, const float* gates, u64 gate_stride, u16* output) {
  const u32 lane = threadIdx.x % WARP;
  for (u32 number = warp_in_grid(); number < lists->tile_count * TILE; number += warps_in_grid()) {
    const Tile tile = reinterpret_cast<const Tile*>(data + lists->tiles)[number / TILE];
    const u32 query = number % TILE;
    if (query >= tile.queries) continue;
    Softmax total = {NO_SCORE, 0.0f};
    float sums[PER_LANE] = {};
#pragma unroll 4
    for (u32 job = 0; job < tile.jobs; job++) {
      const float* partial = partials + partial_offset(tile.first_job + job, query);
      const Fold fold(total, {partial[HEAD_SIZE], partial[HEAD_SIZE + 1]});
#pragma unroll
      for (u32 i = 0; i < PER_LANE; i++) sums[i] = fold(sums[i], partial[lane + WARP * i]);
    }
    constexpr u32 WIDTH = QUERY_HEADS * HEAD_SIZE;
    const u64 start = query_offset(tile, query) + lane, gate_start = start / WIDTH * gate_stride + start % WIDTH;
#pragma unroll
    for (u32 i = 0; i < PER_LANE; i++)
      output[start + WARP * i] = narrow(sums[i] / total.mass * (gates ? sigmoid(gates[gate_start + WARP * i]) : 1.0f));
  }
}
