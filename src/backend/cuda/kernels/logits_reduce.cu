// What the sampling pipeline needs of a row of logits, so that the row can stay on the device. One block answers one
// query.

constexpr u32 MOST_REPORT_THREADS = 1024;
// The list holds all that beats the best logit of the thread with this rank: about that many tokens, and a tenth more.
constexpr u32 THRESHOLD_RANK = 160;
constexpr u32 WANTS_MASS = 1, WANTS_NOISE = 2;

struct Query {
  u32 row, known, wants;
  float inverse_temperature;
  u32 noise_low, noise_high, named, named_count;
};

struct Candidate {
  u32 id;
  float logit;
};

struct Report {
  // `listed` may exceed the list's room, and then the list is of no use.
  u32 listed, is_whole, is_broken;
  float best, mass, weighted_gap, tempered_mass, noise_bound;
  Candidate list[LIST_ROOM], contenders[MOST_REPORT_THREADS / WARP];
  float named[NAMED_ROOM];
};

__device__ float minus_infinity() { return __uint_as_float(0xff800000); }

__device__ float max_of_block(float value) { return max_of_warp(across_warps(max_of_warp(value), minus_infinity())); }

// The value of the thread with this rank, from 1. It bisects over integers that sort as the floats do.
__device__ float ranked_in_block(float value, u32 rank) {
  const u32 bits = __float_as_uint(value), key = bits >> 31 ? ~bits : bits | 1u << 31;
  u32 found = 0;
#pragma unroll 1
  for (int bit = 31; bit >= 0; bit--) found |= u32(__syncthreads_count(key >= (found | 1u << bit)) >= rank) << bit;
  return __uint_as_float(found >> 31 ? found & ~(1u << 31) : ~found);
}

// The host's noise, in f32. The hash is that of `backend/noise.rs`.
__device__ float gumbel(u64 key, u32 id) {
  u64 bits = key ^ (u64(id) + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  bits ^= bits >> 31;
  // A uniform near 1 is precise only as its distance from 1.
  const bool is_high = bits >> 63;
  const float distance = __ull2float_rn((is_high ? ~bits : bits) >> 11 | 1) * 0x1p-53f;
  return -logf(-(is_high ? log1pf(-distance) : logf(distance)));
}

// Each warp's winner by logit plus noise, and a bound on the scores of all other tokens.
__device__ void find_contenders(const float* row, const Query& query, float best, Report& report) {
  Candidate winner = {PADDING, 0.0f};
  float top = minus_infinity(), runner_up = minus_infinity();
  for (u32 id = threadIdx.x; id < query.known; id += blockDim.x) {
    const float score =
        (row[id] - best) * query.inverse_temperature + gumbel(u64(query.noise_high) << 32 | query.noise_low, id);
    runner_up = fmaxf(runner_up, fminf(score, top));
    if (score > top) top = score, winner = {id, row[id]};
  }
  const u32 leaders = __ballot_sync(ALL_LANES, top == max_of_warp(top));
  const bool is_leader = threadIdx.x % WARP == __ffs(leaders) - 1;
  if (is_leader) report.contenders[threadIdx.x / WARP] = winner;
  const float bound = max_of_block(is_leader ? runner_up : top);
  if (threadIdx.x == 0) report.noise_bound = bound;
}

extern "C" __global__ void __launch_bounds__(MOST_REPORT_THREADS)
    report_rows(const float* logits, u64 width, u64 stride, const Query* queries, const u32* data, Report* reports) {
  const Query query = queries[blockIdx.x];
  if (query.row == PADDING) return;
  const float* row = logits + query.row * stride;
  Report& report = reports[blockIdx.x];
  __shared__ u32 listed;
  if (threadIdx.x == 0) listed = 0;

  float own_best = minus_infinity();
  bool is_broken = false;
#pragma unroll 8
  for (u32 id = threadIdx.x; id < width; id += blockDim.x) {
    own_best = fmaxf(own_best, row[id]);
    is_broken |= !(row[id] < -minus_infinity());
  }
  is_broken = __syncthreads_or(is_broken);
  const float best = max_of_block(own_best), threshold = ranked_in_block(own_best, THRESHOLD_RANK);

  float mass = 0.0f, weighted_gap = 0.0f, tempered_mass = 0.0f;
#pragma unroll 4
  for (u32 id = threadIdx.x; id < width; id += blockDim.x) {
    const float logit = row[id], gap = logit - best, weight = expf(gap);
    mass += weight;
    weighted_gap += weight > 0.0f ? weight * gap : 0.0f;
    if (query.wants & WANTS_MASS && id < query.known) tempered_mass += expf(gap * query.inverse_temperature);
    // The order of the list varies from run to run, and the host sorts it.
    if (logit > threshold) {
      const u32 place = atomicAdd(&listed, 1);
      if (place < LIST_ROOM) report.list[place] = {id, logit};
    }
  }
  mass = sum_of_block(mass), weighted_gap = sum_of_block(weighted_gap), tempered_mass = sum_of_block(tempered_mass);
  if (threadIdx.x == 0) {
    report.listed = listed, report.is_whole = threshold == minus_infinity(), report.is_broken = is_broken;
    report.best = best, report.mass = mass, report.weighted_gap = weighted_gap, report.tempered_mass = tempered_mass;
  }
  for (u32 at = threadIdx.x; at < query.named_count; at += blockDim.x) report.named[at] = row[data[query.named + at]];
  if (query.wants & WANTS_NOISE && !is_broken) find_contenders(row, query, best, report);
}
