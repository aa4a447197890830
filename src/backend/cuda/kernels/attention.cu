// Paged attention for spans of any length, with an online softmax as in FlashAttention.
//
// A context is divided into segments at absolute positions. Each segment gets its own softmax, and the segments are
// merged from first to last. A job takes a tile of queries that share a KV head through a run of segments. If that is
// not the whole context (split-KV), it leaves a partial result, and `merge_attention` goes on with the merge. Only a
// tile's first job has more than one segment, so all ways give the same bits.
//
// A query may meet pages, or whole segments, that are all masked for it. Those get weights of exactly 0 and leave
// max_score as it is, so a query's bits do not depend on the others in its tile.

constexpr u32 GROUP = QUERY_HEADS / KV_HEADS, HEAD_PIECES = HEAD_SIZE / 8;
using HeadRows = Padded<HEAD_PIECES>;
// The floats in a query's partial result: the weighted sum of values, max_score and exp_sum.
constexpr u32 PARTIAL = HEAD_SIZE + 2;
// The accumulators of a large head do not fit in one warp's registers, so HEAD_PARTS warps share 16 queries. Each
// computes all scores, and a part of the output's dimensions.
constexpr u32 PART = HEAD_SIZE / HEAD_PARTS;
constexpr float MASKED = -1e30f;

// These three mirror their namesakes in `gpu/attention_jobs.rs`.
struct Job {
  u32 first_query, queries, row_to_position, pages, start, end, partial;
};

struct Merge {
  u32 query, partial, stride, count;
};

struct List {
  u32 offset, count;
};

// The running state of an online softmax. Scores are multiplied by log2(e), so that powers of two can be used.
struct Softmax {
  float max_score = MASKED, exp_sum = 0.0f;
};

// Merges two softmax states, and then rescales sums to match.
struct SoftmaxMerge {
  float old_scale, new_scale;

  __device__ SoftmaxMerge(Softmax& total, Softmax next) {
    const float max_score = fmaxf(total.max_score, next.max_score);
    old_scale = fast_exp2(total.max_score - max_score), new_scale = fast_exp2(next.max_score - max_score);
    total = {max_score, (*this)(total.exp_sum, next.exp_sum)};
  }

  __device__ float operator()(float total, float next) const { return fmaf(total, old_scale, next * new_scale); }
};

// The offset of a query in a row of all heads. The KV head is blockIdx.x.
__device__ u32 head_column(u32 query) { return (blockIdx.x * GROUP + query % GROUP) * HEAD_SIZE; }
__device__ u64 query_offset(u32 query) { return u64(query / GROUP) * QUERY_HEADS * HEAD_SIZE + head_column(query); }
__device__ u64 partial_offset(u32 partial) { return (u64(partial) * KV_HEADS + blockIdx.x) * PARTIAL; }

struct Output {
  // The output gates, or null.
  const float* gates;
  u64 gate_stride;
  u16* values;

  // Normalises and stores COUNT pairs of a query's dimensions, which start at `first`, `first` + 8 and so on.
  template <u32 COUNT>
  __device__ void store(u32 query, u32 first, const float2 (&sums)[COUNT], Softmax softmax) const {
    const float inverse = fast_reciprocal(softmax.exp_sum);
    const float2* own_gates =
        reinterpret_cast<const float2*>(gates + query / GROUP * gate_stride + head_column(query) + first);
    u32* const target = reinterpret_cast<u32*>(values + query_offset(query) + first);
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) {
      float2 pair = {sums[i].x * inverse, sums[i].y * inverse};
      if (gates) {
        const float2 gate = __ldg(own_gates + 4 * i);
        pair = {pair.x * sigmoid(gate.x), pair.y * sigmoid(gate.y)};
      }
      target[4 * i] = pack_half2(pair.x, pair.y);
    }
  }
};

// What a warp has summed for its 16 queries. A lane has the queries quad() and quad() + 8, which `half` indexes.
struct WarpSums {
  Softmax softmax[2];
  Accumulator values[PART / 8] = {};

  // Turns a page's scores into the weights of its values, and rescales the sums to the new maximum. Until `merge`,
  // exp_sum has only this lane's terms.
  __device__ void weigh(Accumulator (&scores)[PAGE / 8], u32 half) {
    float max_score = softmax[half].max_score, exp_sum = 0.0f;
#pragma unroll
    for (u32 i = 0; i < 8; i++) max_score = fmaxf(max_score, scores[i / 2].at[half][i % 2]);
    max_score = quad_reduce_max(max_score);
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
      float& score = scores[i / 2].at[half][i % 2];
      exp_sum += score = fast_exp2(score - max_score);
    }
    const float rescale = fast_exp2(softmax[half].max_score - max_score);
    softmax[half] = {max_score, fmaf(softmax[half].exp_sum, rescale, exp_sum)};
#pragma unroll
    for (u32 i = 0; i < PART / 4; i++) values[i / 2].at[half][i % 2] *= rescale;
  }

  __device__ void merge(const WarpSums& segment) {
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      const Softmax next = segment.softmax[half];
      const SoftmaxMerge merge(softmax[half], {next.max_score, quad_reduce_sum(next.exp_sum)});
#pragma unroll
      for (u32 i = 0; i < PART / 4; i++) {
        float& total = values[i / 2].at[half][i % 2];
        total = merge(total, segment.values[i / 2].at[half][i % 2]);
      }
    }
  }
};

struct Attention {
  // The step's lists, among them the jobs and the page tables.
  const u32* data;
  const List* jobs;
  const u16 *queries, *cache;
  u64 page_values;
  // Scores are multiplied by `scale`, and a query sees `window` positions, which include its own.
  float scale;
  u32 window;
  float* partials;
  Output output;
};

// A thread block runs one job of up to QUERIES queries at a time. Shared memory has the queries, and then a ring of
// STAGES pages, which all warps read. The registers hold the sums of a segment and of the whole job.
template <u32 QUERIES, u32 STAGES>
struct AttentionTile {
  static constexpr u32 THREADS = QUERIES / 16 * HEAD_PARTS * WARP, ROWS_AT_ONCE = THREADS / HEAD_PIECES;
  static constexpr u32 QUERY_BYTES = QUERIES * HeadRows::ROW_BYTES, STAGE_BYTES = 2 * PAGE * HeadRows::ROW_BYTES;

  const Attention& attention;
  const Job job;

  __device__ static u32 warp_query() { return threadIdx.x / WARP / HEAD_PARTS * 16; }
  __device__ static u32 warp_dimension() { return threadIdx.x / WARP % HEAD_PARTS * PART; }
  __device__ static u8* stage(u32 index) { return dynamic_shared + QUERY_BYTES + index % STAGES * STAGE_BYTES; }

  // Rows beyond the end of the tile repeat the position of its last query, and store nothing.
  __device__ u32 position(u32 row) const {
    return (job.first_query + min(row, job.queries - 1)) / GROUP + job.row_to_position;
  }

  __device__ u32 page_id(u32 page) const { return page * PAGE < job.end ? attention.data[job.pages + page] : PADDING; }

  // This mirrors `segment_length` in `gpu/attention_jobs.rs`.
  __device__ bool starts_segment(u32 page) const {
    const u32 seen = max(min(page, attention.window / PAGE), MIN_SEGMENT_PAGES * SEGMENTS_PER_DOUBLING);
    return (page & ((0x80000000 / SEGMENTS_PER_DOUBLING >> __clz(seen)) - 1)) == 0;
  }

  __device__ void copy_queries() const {
#pragma unroll 1
    for (u32 row = threadIdx.x / HEAD_PIECES; row < job.queries; row += ROWS_AT_ONCE) {
      const u32 piece = threadIdx.x % HEAD_PIECES;
      const u16* source = attention.queries + query_offset(job.first_query + row) + 8 * piece;
      copy_async(dynamic_shared + HeadRows::offset(row, piece), source);
    }
  }

  // Copies a page's keys and values. The slots that no query of the job sees are not read, and become 0.
  __device__ void copy_page(u32 page, u32 id) const {
    if (id != PADDING) {
      const u16* head = attention.cache + head_offset(id, attention.page_values, blockIdx.x) + 8 * threadIdx.x;
      u8* const target = stage(page) + HeadRows::offset(threadIdx.x / HEAD_PIECES, threadIdx.x % HEAD_PIECES);
      const u32 after_start = page * PAGE + threadIdx.x / HEAD_PIECES - job.start;
#pragma unroll
      for (u32 row = 0; row < 2 * PAGE; row += ROWS_AT_ONCE)
        copy_async_or_zero(
            target + row * HeadRows::ROW_BYTES, head + row * HEAD_SIZE, after_start + row % PAGE < job.end - job.start);
    }
    commit_copies();
  }

  __device__ void attend_page(u32 page, WarpSums& sums) const {
    const u8 *keys = stage(page), *values = keys + HeadRows::offset(PAGE + lane(), warp_dimension() / 8);
    Accumulator scores[PAGE / 8] = {};
#pragma unroll
    for (u32 slice = 0; slice < HEAD_SIZE / 32; slice++) {
      const LeftFragment steps[2] = {
          load_left<HeadRows>(dynamic_shared, warp_query(), 2 * slice),
          load_left<HeadRows>(dynamic_shared, warp_query(), 2 * slice + 1)};
#pragma unroll
      for (u32 octet = 0; octet < PAGE / 8; octet++) {
        const RightFragment some_keys = load_right<HeadRows>(keys, 8 * octet, slice);
        mma(scores[octet], steps[0], some_keys, 0), mma(scores[octet], steps[1], some_keys, 1);
      }
    }
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      // The distance to a later position wraps around, and so exceeds every window.
      const u32 distance = position(warp_query() + 8 * half + quad()) - page * PAGE - 2 * quad_lane();
#pragma unroll
      for (u32 i = 0; i < 8; i++) {
        float& score = scores[i / 2].at[half][i % 2];
        score = distance - (i / 2 * 8 + i % 2) < attention.window ? score * attention.scale : 2 * MASKED;
      }
      sums.weigh(scores, half);
    }
    LeftFragment weights[2];
#pragma unroll
    for (u32 i = 0; i < 8; i++)
      weights[i / 4].words[i % 4] = pack_half2(scores[i / 2].at[i % 2][0], scores[i / 2].at[i % 2][1]);
#pragma unroll
    for (u32 octet = 0; octet < PART / 8; octet++) {
      RightFragment some_values;
      load_matrices<true>(some_values.words, values + octet * PIECE);
      mma(sums.values[octet], weights[0], some_values, 0), mma(sums.values[octet], weights[1], some_values, 1);
    }
  }

  __device__ void store(const WarpSums& total) const {
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      const u32 row = warp_query() + 8 * half + quad(), first = warp_dimension() + 2 * quad_lane();
      if (row >= job.queries) continue;
      float2 sums[PART / 8];
#pragma unroll
      for (u32 i = 0; i < PART / 8; i++) sums[i] = {total.values[i].at[half][0], total.values[i].at[half][1]};
      const Softmax softmax = total.softmax[half];
      if (job.partial == PADDING) {
        attention.output.store(job.first_query + row, first, sums, softmax);
        continue;
      }
      float2* partial = reinterpret_cast<float2*>(attention.partials + partial_offset(job.partial + row) + first);
#pragma unroll
      for (u32 i = 0; i < PART / 8; i++) partial[4 * i] = sums[i];
      if (first == 0) partial[HEAD_SIZE / 2] = {softmax.max_score, softmax.exp_sum};
    }
  }

  __device__ void run_job() const {
    u32 page = job.start / PAGE;
    copy_queries();
    // A page's id is loaded one page before it is needed.
    u32 next_id = page_id(page);
#pragma unroll 1
    for (u32 ahead = page; ahead < page + STAGES - 1; ahead++) {
      const u32 id = next_id;
      next_id = page_id(ahead + 1);
      copy_page(ahead, id);
    }
    // A warp skips the pages after its last query, and one without queries only helps to copy.
    const u32 warp_end = warp_query() < job.queries ? position(warp_query() + 15) + 1 : 0;
    WarpSums total;
#pragma unroll 1
    while (page * PAGE < job.end) {
      WarpSums segment;
#pragma unroll 1
      do {
        // After the barrier, this page has arrived, and no warp still reads the one before it.
        await_copies<STAGES - 2>();
        __syncthreads();
        copy_page(page + STAGES - 1, next_id);
        next_id = page_id(page + STAGES);
        if (page * PAGE < warp_end) attend_page(page, segment);
      } while (!starts_segment(++page) && page * PAGE < job.end);
      if (warp_end > 0) total.merge(segment);
    }
    store(total);
  }

  // The grid is (KV heads, any number of blocks).
  __device__ static void run(const Attention& attention) {
    const List jobs = *attention.jobs;
#pragma unroll 1
    for (u32 index = blockIdx.y; index < jobs.count; index += gridDim.y) {
      AttentionTile{attention, reinterpret_cast<const Job*>(attention.data + jobs.offset)[index]}.run_job();
      __syncthreads();
    }
  }
};

#define ATTENTION(name, tile_queries, stages)                                                                          \
  extern "C" __global__ void __launch_bounds__(AttentionTile<tile_queries, stages>::THREADS, 1) name(                  \
      const u32* data, const List* jobs, const u16* queries, const u16* cache, u64 page_values, u64 scale, u64 window, \
      float* partials, const float* gates, u64 gate_stride, u16* output) {                                             \
    AttentionTile<tile_queries, stages>::run(                                                                          \
        {data,                                                                                                         \
         jobs,                                                                                                         \
         queries,                                                                                                      \
         cache,                                                                                                        \
         page_values,                                                                                                  \
         LOG2_E * float_parameter(scale),                                                                              \
         u32(window),                                                                                                  \
         partials,                                                                                                     \
         {gates, gate_stride, output}});                                                                               \
  }

ATTENTION(prefill_attention, PREFILL_QUERIES, PREFILL_STAGES)
ATTENTION(decode_attention, DECODE_QUERIES, DECODE_STAGES)

// Merges each query's partial results, and normalises them. A block handles one query at a time, and a thread two of
// its dimensions. The grid is (KV heads, any number of blocks).
extern "C" __global__ void __launch_bounds__(HEAD_SIZE / 2) merge_attention(
    const u32* data, const List* merges, const float* partials, const float* gates, u64 gate_stride, u16* output) {
  // The loads of a batch are all in flight before the first is used.
  constexpr u32 BATCH = 16;
  for (u32 index = blockIdx.y; index < merges->count; index += gridDim.y) {
    const Merge merge = reinterpret_cast<const Merge*>(data + merges->offset)[index];
    Softmax total;
    float2 sums = {0.0f, 0.0f};
#pragma unroll 1
    for (u32 first = 0; first < merge.count; first += BATCH) {
      float2 next[BATCH], softmax[BATCH];
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) {
        if (first + i >= merge.count) continue;
        const float2* partial =
            reinterpret_cast<const float2*>(partials + partial_offset(merge.partial + (first + i) * merge.stride));
        next[i] = partial[threadIdx.x], softmax[i] = partial[HEAD_SIZE / 2];
      }
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) {
        if (first + i >= merge.count) continue;
        const SoftmaxMerge add(total, {softmax[i].x, softmax[i].y});
        sums = {add(sums.x, next[i].x), add(sums.y, next[i].y)};
      }
    }
    Output{gates, gate_stride, output}.store<1>(merge.query, 2 * threadIdx.x, {sums}, total);
  }
}
