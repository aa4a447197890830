// Computes what the sampling pipeline needs from a row of logits, so that the row can stay on the GPU. One block
// handles one query.

constexpr u32 MAX_REDUCE_THREADS = 1024;
// Each thread finds the maximum of its logits, and the maximum with this rank is the threshold. The shortlist is every
// token above the threshold, which is about a tenth more tokens than the rank.
constexpr u32 THRESHOLD_RANK = 160;
constexpr u32 COMPUTE_MASS = 1, COMPUTE_CONTENDERS = 2;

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

// The host's Gumbel noise, computed in f32. The hash must match `backend/gumbel_noise.rs`.
__device__ float gumbel(u64 key, u32 id) {
  u64 bits = key ^ (u64(id) + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  bits ^= bits >> 31;
  // A uniform number near 1 is represented by its distance from 1, which keeps its precision.
  const bool is_high = bits >> 63;
  const float distance = __ull2float_rn((is_high ? ~bits : bits) >> 11 | 1) * 0x1p-53f;
  return -logf(-(is_high ? log1pf(-distance) : logf(distance)));
}

// Finds each warp's best token by Gumbel-max score, and an upper bound on the scores of all other tokens.
__device__ void find_contenders(const float* row, const ReduceQuery& query, float max_logit, ReduceResult& result) {
  Candidate winner = {PADDING, 0.0f};
  float top = minus_infinity(), runner_up = minus_infinity();
  for (u32 id = threadIdx.x; id < query.vocab_size; id += blockDim.x) {
    const float score =
        (row[id] - max_logit) * query.inverse_temperature + gumbel(u64(query.noise_high) << 32 | query.noise_low, id);
    runner_up = fmaxf(runner_up, fminf(score, top));
    if (score > top) top = score, winner = {id, row[id]};
  }
  const u32 leaders = __ballot_sync(FULL_MASK, top == warp_reduce_max(top));
  const bool is_leader = threadIdx.x % WARP == __ffs(leaders) - 1;
  if (is_leader) result.contenders[threadIdx.x / WARP] = winner;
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
#pragma unroll 8
  for (u32 id = threadIdx.x; id < width; id += blockDim.x) {
    thread_max = fmaxf(thread_max, row[id]);
    is_invalid |= !(row[id] < -minus_infinity());
  }
  is_invalid = __syncthreads_or(is_invalid);
  const float max_logit = block_reduce_max(thread_max), threshold = block_kth_largest(thread_max, THRESHOLD_RANK);

  float mass = 0.0f, weighted_gap = 0.0f, tempered_mass = 0.0f;
#pragma unroll 4
  for (u32 id = threadIdx.x; id < width; id += blockDim.x) {
    const float logit = row[id], gap = logit - max_logit, weight = expf(gap);
    mass += weight;
    weighted_gap += weight > 0.0f ? weight * gap : 0.0f;
    if (query.flags & COMPUTE_MASS && id < query.vocab_size) tempered_mass += expf(gap * query.inverse_temperature);
    // The order of the shortlist varies from run to run, so the host sorts it.
    if (logit > threshold) {
      const u32 index = atomicAdd(&shortlist_len, 1);
      if (index < MAX_SHORTLIST) result.shortlist[index] = {id, logit};
    }
  }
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
