// Computes what the sampling pipeline needs from a row of logits, so that the row can stay on the GPU. One block
// handles one query.

constexpr u32 MAX_REDUCE_THREADS = 1024;
// Each thread finds the maximum of its logits, and the maximum with this rank is the threshold. The shortlist is every
// token above the threshold, which is about a tenth more tokens than the rank.
constexpr u32 THRESHOLD_RANK = 160;
constexpr u32 COMPUTE_MASS = 1, COMPUTE_CONTENDERS = 2;

// These mirror their namesakes in `gpu/logits_reduce.rs`.
struct ReduceQuery {
  u32 row, vocab_size, flags;
  float inverse_temperature;
  u32 noise_low, noise_high, requested, requested_count;
};

struct Candidate {
  u32 id;
  float logit;
};

struct ReduceResult {
  // `shortlist_len` may exceed MAX_SHORTLIST, and the shortlist is then unusable.
  u32 shortlist_len, is_complete, is_invalid;
  float max_logit, mass, weighted_gap, tempered_mass, noise_bound;
  Candidate shortlist[MAX_SHORTLIST], contenders[MAX_REDUCE_THREADS / WARP];
  float requested[MAX_REQUESTED];
};

__device__ float minus_infinity() { return __uint_as_float(0xff800000); }

__device__ float block_reduce_max(float value) {
  return warp_reduce_max(gather_warp_values(warp_reduce_max(value), minus_infinity()));
}

// Returns the `rank`-th largest of the threads' values, counting from 1. It bisects over integers that sort like the
// floats.
__device__ float block_kth_largest(float value, u32 rank) {
  const u32 bits = __float_as_uint(value), key = bits >> 31 ? ~bits : bits | 1u << 31;
  u32 found = 0;
#pragma unroll 1
  for (int bit = 31; bit >= 0; bit--) found |= u32(__syncthreads_count(key >= (found | 1u << bit)) >= rank) << bit;
  return __uint_as_float(found >> 31 ? found & ~(1u << 31) : ~found);
}

// Calls `visit` with each id and logit of this thread, in order. The loads of a batch are all in flight before the
// first is used, and all threads call `after_batch` together.
template <class Visit, class AfterBatch>
__device__ void for_each_logit(const float* row, u32 count, Visit visit, AfterBatch after_batch) {
  constexpr u32 BATCH = 8;
#pragma unroll 1
  for (u32 first = 0; first < count; first += BATCH * blockDim.x) {
    const auto id = [&](u32 i) { return first + i * blockDim.x + threadIdx.x; };
    float logits[BATCH];
#pragma unroll
    for (u32 i = 0; i < BATCH; i++) logits[i] = id(i) < count ? row[id(i)] : 0.0f;
#pragma unroll
    for (u32 i = 0; i < BATCH; i++)
      if (id(i) < count) visit(id(i), logits[i]);
    after_batch();
  }
}

// The hash behind a token's noise. It must match `backend/gumbel_noise.rs`.
__device__ u64 noise_bits(u64 key, u32 id) {
  u64 bits = key ^ (u64(id) + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// With n leading ones, the uniform number is at least 2^-(n + 1) below 1, so the noise is below (n + 1) ln 2.
__device__ float gumbel_bound(u64 bits) { return 0.7f * (__clzll(~bits) + 1); }

// The host's Gumbel noise, computed in f32.
__device__ float gumbel(u64 bits) {
  // A uniform number near 1 is represented by its distance from 1, which keeps its precision.
  const bool is_high = bits >> 63;
  const float distance = __ull2float_rn((is_high ? ~bits : bits) >> 11 | 1) * 0x1p-53f;
  return -logf(-(is_high ? log1pf(-distance) : logf(distance)));
}

// Finds each warp's best token by Gumbel-max score, and an upper bound on the scores of all other tokens.
__device__ void find_contenders(const float* row, const ReduceQuery& query, float max_logit, ReduceResult& result) {
  Candidate winner = {PADDING, 0.0f};
  float top = minus_infinity(), runner_up = minus_infinity();
  // A token below its warp's second best score changes nothing, and its logarithms are skipped.
  float cutoff = minus_infinity();
  const auto visit = [&](u32 id, float logit) {
    const u64 bits = noise_bits(u64(query.noise_high) << 32 | query.noise_low, id);
    const float gap = (logit - max_logit) * query.inverse_temperature;
    if (gap + gumbel_bound(bits) < cutoff) return;
    const float score = gap + gumbel(bits);
    runner_up = fmaxf(runner_up, fminf(score, top));
    if (score > top) top = score, winner = {id, logit};
  };
  const auto raise_cutoff = [&] { cutoff = warp_reduce_max(top == warp_reduce_max(top) ? runner_up : top); };
  for_each_logit(row, query.vocab_size, visit, raise_cutoff);
  const u32 leaders = __ballot_sync(FULL_MASK, top == warp_reduce_max(top));
  const bool is_leader = lane() == __ffs(leaders) - 1;
  if (is_leader) result.contenders[threadIdx.x / WARP] = winner;
  if (threadIdx.x >= blockDim.x / WARP && threadIdx.x < WARP) result.contenders[threadIdx.x].id = PADDING;
  const float bound = block_reduce_max(is_leader ? runner_up : top);
  if (threadIdx.x == 0) result.noise_bound = bound;
}

extern "C" __global__ void __launch_bounds__(MAX_REDUCE_THREADS) reduce_logits(
    const float* logits, u64 width, u64 stride, const ReduceQuery* queries, const u32* data, ReduceResult* results) {
  const ReduceQuery query = queries[blockIdx.x];
  if (query.row == PADDING) return;
  const float* row = logits + query.row * stride;
  ReduceResult& result = results[blockIdx.x];
  __shared__ u32 shortlist_len;
  if (threadIdx.x == 0) shortlist_len = 0;

  float thread_max = minus_infinity();
  bool is_invalid = false;
  const auto find_max = [&](u32, float logit) {
    thread_max = fmaxf(thread_max, logit);
    is_invalid |= !(logit < -minus_infinity());
  };
  for_each_logit(row, width, find_max, [] {});
  is_invalid = __syncthreads_or(is_invalid);
  const float max_logit = block_reduce_max(thread_max), threshold = block_kth_largest(thread_max, THRESHOLD_RANK);

  float mass = 0.0f, weighted_gap = 0.0f, tempered_mass = 0.0f;
  const auto add = [&](u32 id, float logit) {
    const float gap = logit - max_logit, weight = expf(gap);
    mass += weight;
    weighted_gap += weight > 0.0f ? weight * gap : 0.0f;
    if (query.flags & COMPUTE_MASS && id < query.vocab_size) tempered_mass += expf(gap * query.inverse_temperature);
    // The order of the shortlist varies from run to run, so the host sorts it.
    if (logit > threshold) {
      const u32 index = atomicAdd(&shortlist_len, 1);
      if (index < MAX_SHORTLIST) result.shortlist[index] = {id, logit};
    }
  };
  for_each_logit(row, width, add, [] {});
  mass = block_reduce_sum(mass), weighted_gap = block_reduce_sum(weighted_gap),
  tempered_mass = block_reduce_sum(tempered_mass);
  if (threadIdx.x == 0) {
    result.shortlist_len = shortlist_len, result.is_complete = threshold == minus_infinity(),
    result.is_invalid = is_invalid;
    result.max_logit = max_logit, result.mass = mass, result.weighted_gap = weighted_gap,
    result.tempered_mass = tempered_mass;
  }
  for (u32 at = threadIdx.x; at < query.requested_count; at += blockDim.x)
    result.requested[at] = row[data[query.requested + at]];
  if (query.flags & COMPUTE_CONTENDERS && !is_invalid) find_contenders(row, query, max_logit, result);
}
