// Paged attention for spans of any length, with an online softmax as in FlashAttention.
//
// A context is divided into segments at absolute positions. Each segment gets its own softmax, and the segments are
// merged from first to last. One warp may merge all segments of a tile, which suits prefill. Or many warps may take one
// segment each and leave the merge to `paged_attention_reduce` (split-KV), which suits decoding with a long context.
// Both ways give the same bits.
//
// With a sliding window, a tile starts at the first page that its first query sees, which may be inside a segment. Its
// later queries may then meet pages, or whole segments, that are all masked. Those get weights of exactly 0 and leave
// max_score at MASKED, so a query's bits do not depend on where its tile starts.

constexpr u32 GROUP = QUERY_HEADS / KV_HEADS, TILE = 16;
// The floats in a query's partial result: the weighted sum of values, max_score, exp_sum, and two for alignment.
constexpr u32 PARTIAL = HEAD_SIZE + 4;
// The accumulators of a large head do not fit in one warp's registers, so two warps share a job. Each computes all
// scores, and half of the output dimensions.
constexpr u32 PARTS = HEAD_SIZE > 128 ? 2 : 1, PART = HEAD_SIZE / PARTS;
constexpr float MASKED = -1e30f;

// Up to 16 queries of a span that share a KV head. Query q of a span is head q % GROUP of token q / GROUP. Page p of
// the sequence is at `pages` + p in the step's data, modulo 2^32, because a table may start after page 0.
struct Tile {
  u32 span_row, span_position, pages, first_query, queries, first_job, jobs;
};

// The range of pages that one warp processes for a tile. A tile's jobs meet at segment boundaries. Job j writes partial
// result j.
struct Job {
  u32 tile, first_page, end_page;
};

// The offsets and lengths of the lists of tiles and jobs in the step's data.
struct Lists {
  u32 tiles, tile_count, jobs, job_count;
};

// A layer's scores are multiplied by `scale`, and a query sees `window` positions, which include its own.
struct Scoring {
  float scale;
  u32 window;
};

// The running state of an online softmax. Scores are multiplied by log2(e), so that exp2f can be used.
struct Softmax {
  float max_score, exp_sum;
};

// Merges two softmax states, and then rescales sums to match. The arithmetic uses explicit intrinsics, so that the
// compiler cannot round it differently in the two kernels.
struct SoftmaxMerge {
  float old_scale, new_scale;

  __device__ SoftmaxMerge(Softmax& total, Softmax next) {
    const float max_score = fmaxf(total.max_score, next.max_score);
    old_scale = exp2f(__fsub_rn(total.max_score, max_score));
    new_scale = exp2f(__fsub_rn(next.max_score, max_score));
    total = {max_score, (*this)(total.exp_sum, next.exp_sum)};
  }

  __device__ float operator()(float total, float next) const {
    return __fmaf_rn(total, old_scale, __fmul_rn(next, new_scale));
  }
};

__device__ u64 partial_offset(u32 job, u32 query) {
  return ((u64(job) * KV_HEADS + blockIdx.y) * TILE + query) * PARTIAL;
}

__device__ u64 query_offset(const Tile& tile, u32 query) {
  const u32 in_span = tile.first_query + query;
  return (u64(tile.span_row + in_span / GROUP) * QUERY_HEADS + blockIdx.y * GROUP + in_span % GROUP) * HEAD_SIZE;
}

// Updates a query's softmax with one page's scores. The query is `distance` positions after the page's first. Returns
// the 16-bit weights, and sets `rescale` to the factor for the earlier sums.
__device__ uint4 online_softmax(
    const Accumulator (&scores)[4], Scoring scoring, u32 half, u32 distance, Softmax& softmax, float& rescale) {
  float weights[8], max_score = softmax.max_score;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    // The distance to a later position wraps around, and so exceeds every window.
    const bool is_visible = distance - (i / 2 * 8 + 2 * quad_lane() + i % 2) < scoring.window;
    weights[i] = is_visible ? scores[i / 2].at[half][i % 2] * scoring.scale : 2 * MASKED;
    max_score = fmaxf(max_score, weights[i]);
  }
  max_score = fmaxf(max_score, __shfl_xor_sync(FULL_MASK, max_score, 1));
  max_score = fmaxf(max_score, __shfl_xor_sync(FULL_MASK, max_score, 2));
  float exp_sum = 0.0f;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    weights[i] = exp2f(weights[i] - max_score);
    exp_sum += weights[i];
  }
  exp_sum = quad_reduce_sum(exp_sum);
  rescale = exp2f(softmax.max_score - max_score);
  softmax = {max_score, softmax.exp_sum * rescale + exp_sum};
  return {
      pack_half2(weights[0], weights[1]), pack_half2(weights[2], weights[3]), pack_half2(weights[4], weights[5]),
      pack_half2(weights[6], weights[7])};
}

// Adds one page to a tile's softmax and sums. Each lane works on the queries quad() and quad() + 8, which `half`
// indexes.
__device__ void attend_page(
    const uint4* head, u32 part, const uint4* (&queries)[2], Scoring scoring, const u32 (&distance)[2],
    Softmax (&softmax)[2], Accumulator (&sums)[PART / 8]) {
  const uint4 *keys = head + threadIdx.x % WARP, *values = keys + (HEAD_VALUES + part * PART * PAGE) / 8;
  Accumulator scores[4] = {};
#pragma unroll 4
  for (u32 depth = 0; depth < HEAD_SIZE / 32; depth++) {
    const uint4 top = queries[0][4 * depth], bottom = queries[1][4 * depth];
#pragma unroll
    for (u32 n_tile = 0; n_tile < 4; n_tile++)
      mma_k32(scores[n_tile], top, bottom, keys[(n_tile * (HEAD_SIZE / 32) + depth) * WARP]);
  }
  float rescale[2];
  const uint4 top = online_softmax(scores, scoring, 0, distance[0], softmax[0], rescale[0]),
              bottom = online_softmax(scores, scoring, 1, distance[1], softmax[1], rescale[1]);
#pragma unroll
  for (u32 n_tile = 0; n_tile < PART / 8; n_tile++) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) sums[n_tile].at[i / 2][i % 2] *= rescale[i / 2];
    mma_k32(sums[n_tile], top, bottom, values[n_tile * WARP]);
  }
}

__device__ void merge_segment(
    float* partial, u32 part, Softmax& total, Softmax segment, const Accumulator (&sums)[PART / 8], u32 half,
    bool is_first) {
  const SoftmaxMerge merge(total, segment);
  float2* stored = reinterpret_cast<float2*>(partial + part * PART) + quad_lane();
#pragma unroll
  for (u32 n_tile = 0; n_tile < PART / 8; n_tile++) {
    const float2 before = is_first ? float2{0.0f, 0.0f} : stored[4 * n_tile];
    stored[4 * n_tile] = {merge(before.x, sums[n_tile].at[half][0]), merge(before.y, sums[n_tile].at[half][1])};
  }
  if (quad_lane() == 0 && part == 0) stored[HEAD_SIZE / 2] = {total.max_score, total.exp_sum};
}

// The grid is (any number of blocks, KV heads). The warps of one KV head loop over the jobs. Without the second
// launch bound, ptxas spills registers at head size 128 to fit a third block on a multiprocessor.
extern "C" __global__ void __launch_bounds__(4 * WARP, 2) paged_attention(
    const u32* data, const Lists* lists, const u16* queries, const u16* cache, u64 page_values, u64 scale, u64 window,
    float* partials) {
  const Scoring scoring = {1.44269504f * float_parameter(scale), u32(window)};
  for (u32 task = warp_in_grid(); task < lists->job_count * PARTS; task += warps_in_grid()) {
    const u32 index = task / PARTS, part = task % PARTS;
    const Job job = reinterpret_cast<const Job*>(data + lists->jobs)[index];
    const Tile tile = reinterpret_cast<const Tile*>(data + lists->tiles)[job.tile];
    const uint4* lane_queries[2];
    u32 position[2];
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      // Lanes beyond the end of the tile repeat its last query, and store nothing.
      const u32 query = min(quad() + 8 * half, tile.queries - 1);
      lane_queries[half] = reinterpret_cast<const uint4*>(queries + query_offset(tile, query)) + quad_lane();
      position[half] = tile.span_position + (tile.first_query + query) / GROUP;
    }
    Softmax total[2] = {{MASKED, 0.0f}, {MASKED, 0.0f}};
    bool is_first = true;
    for (u32 page = job.first_page; page < job.end_page; is_first = false) {
      Softmax segment[2] = {{MASKED, 0.0f}, {MASKED, 0.0f}};
      Accumulator sums[PART / 8] = {};
#pragma unroll 1
      do {
        const u16* head = cache + head_offset(data[tile.pages + page], page_values, blockIdx.y);
        const u32 distance[2] = {position[0] - page * PAGE, position[1] - page * PAGE};
        attend_page(reinterpret_cast<const uint4*>(head), part, lane_queries, scoring, distance, segment, sums);
      } while (++page % SEGMENT_PAGES != 0 && page < job.end_page);
#pragma unroll
      for (u32 half = 0; half < 2; half++) {
        const u32 query = quad() + 8 * half;
        if (query >= tile.queries) continue;
        merge_segment(partials + partial_offset(index, query), part, total[half], segment[half], sums, half, is_first);
      }
    }
  }
}

// Merges each query's partial results, and normalises them. One warp handles one query, and the grid is that of
// `paged_attention`. `gates` may be null.
extern "C" __global__ void paged_attention_reduce(
    const u32* data, const Lists* lists, const float* partials, const float* gates, u64 gate_stride, u16* output) {
  const u32 lane = threadIdx.x % WARP;
  for (u32 index = warp_in_grid(); index < lists->tile_count * TILE; index += warps_in_grid()) {
    const Tile tile = reinterpret_cast<const Tile*>(data + lists->tiles)[index / TILE];
    const u32 query = index % TILE;
    if (query >= tile.queries) continue;
    Softmax total = {MASKED, 0.0f};
    float sums[PER_LANE] = {};
#pragma unroll 4
    for (u32 job = 0; job < tile.jobs; job++) {
      const float* partial = partials + partial_offset(tile.first_job + job, query);
      const SoftmaxMerge merge(total, {partial[HEAD_SIZE], partial[HEAD_SIZE + 1]});
#pragma unroll
      for (u32 i = 0; i < PER_LANE; i++) sums[i] = merge(sums[i], partial[lane + WARP * i]);
    }
    constexpr u32 WIDTH = QUERY_HEADS * HEAD_SIZE;
    const u64 start = query_offset(tile, query) + lane, gate_start = start / WIDTH * gate_stride + start % WIDTH;
#pragma unroll
    for (u32 i = 0; i < PER_LANE; i++)
      output[start + WARP * i] =
          f32_to_half(sums[i] / total.exp_sum * (gates ? sigmoid(gates[gate_start + WARP * i]) : 1.0f));
  }
}
