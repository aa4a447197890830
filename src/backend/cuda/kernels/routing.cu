// What a mixture of experts does around its matmuls: it routes tokens, groups them by expert, and sums their results.
//
// `tokens` points to the number of rows that are not padding. Only those get assignments.

// Multiplies the input by the f32 router, which has `outputs` rows. One warp computes one output for ROUTER_ROWS rows,
// each in the same order. The grid is (groups of rows, groups of outputs).
extern "C" __global__ void router_logits(
    const u32* tokens, const uint4* input, const float4* router, float* logits, u64 outputs, u64 stride) {
  const u32 output = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
  const u64 first_row = blockIdx.x * ROUTER_ROWS, length = stride / 8;
  if (first_row >= *tokens || output >= outputs) return;
  float sums[ROUTER_ROWS] = {};
#pragma unroll 2
  for (u32 at = lane(); at < length; at += WARP) {
    const float4 low = router[2 * (output * length + at)], high = router[2 * (output * length + at) + 1];
    const float weights[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (u32 r = 0; r < ROUTER_ROWS; r++) {
      const uint4 packed = input[(first_row + r) * length + at];
      const u32 words[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
      for (u32 i = 0; i < 8; i++) sums[r] = __fmaf_rn(half_to_f32(words[i / 2] >> i % 2 * 16), weights[i], sums[r]);
    }
  }
#pragma unroll
  for (u32 r = 0; r < ROUTER_ROWS; r++) {
    const float sum = warp_reduce_sum(sums[r]);
    if (lane() == 0) logits[(first_row + r) * outputs + output] = sum;
  }
}

// A key that is larger for a better expert. A NaN is best, and of two equal logits the lower index is better. The keys
// of a row are distinct, so its top k are valid and distinct experts whatever the logits are.
__device__ u64 expert_key(float logit, u32 expert) {
  const u32 bits = logit == 0.0f ? 0 : __float_as_uint(logit);
  const u32 ordered = logit != logit ? 0xffffffff : bits >> 31 ? ~bits : bits | 0x80000000;
  return u64(ordered) << 32 | (0xffff - expert);
}

// The best expert of a row among those whose keys are below `bound`, which becomes its key.
__device__ u32 next_expert(const float* logits, u32 experts, u64& bound) {
  u64 best = 0;
  for (u32 expert = lane(); expert < experts; expert += WARP) {
    const u64 key = expert_key(logits[expert], expert);
    if (key < bound) best = max(best, key);
  }
  for (int distance = WARP / 2; distance > 0; distance /= 2)
    best = max(best, __shfl_xor_sync(FULL_MASK, best, distance));
  bound = best;
  return 0xffff - u32(best);
}

// Chooses and weighs each token's experts, as `ExpertsShape::route` does. One warp handles one token, and lane i its
// rank i. `routes` points to this layer's part of the first token's record, or is null.
extern "C" __global__ void route_tokens(
    const u32* tokens, const float* logits, u64 logits_stride, u64 experts, u64 top_k, u64 renormalize,
    Assignment* assignments, u32* routes, u64 routes_stride) {
  const u32 token = warp_in_grid();
  if (token >= *tokens) return;
  logits += token * logits_stride;
  u64 bound = ~0ull;
  u32 own = 0;
  for (u32 rank = 0; rank < top_k; rank++) {
    const u32 expert = next_expert(logits, experts, bound);
    if (rank == lane()) own = expert;
  }
  const float logit = logits[own], max_logit = __shfl_sync(FULL_MASK, logit, 0);
  const float weight = lane() < top_k ? expf(logit - max_logit) : 0.0f;
  float sum = renormalize ? weight : 0.0f;
  if (!renormalize)
    for (u32 expert = lane(); expert < experts; expert += WARP) sum += expf(logits[expert] - max_logit);
  sum = warp_reduce_sum(sum);
  if (lane() >= top_k) return;
  assignments[token * top_k + lane()] = {own, weight / sum};
  if (routes) routes[token * routes_stride + lane()] = own;
}

// Sorts the indices of the assignments by expert, and divides each expert's into tiles. The grid is one block.
//
// The atomics leave the order of the experts, and of an expert's assignments, to chance. No result depends on either,
// because a matmul treats all rows alike, and stores each under the index of its assignment.
extern "C" __global__ void group_by_expert(
    const u32* tokens, const Assignment* assignments, u64 experts, u64 top_k, u64 tile_rows, u32* sorted,
    ExpertTile* tiles, u32* tile_count) {
  // An expert's cursor first counts its assignments, and then is the place in `sorted` of its next one.
  __shared__ u32 cursors[MAX_EXPERTS], sorted_used, tiles_used;
  const u32 count = *tokens * top_k, height = tile_rows;
  for (u32 expert = threadIdx.x; expert < experts; expert += blockDim.x) cursors[expert] = 0;
  if (threadIdx.x == 0) sorted_used = tiles_used = 0;
  __syncthreads();
  for (u32 at = threadIdx.x; at < count; at += blockDim.x) atomicAdd(&cursors[assignments[at].expert], 1);
  __syncthreads();
  for (u32 expert = threadIdx.x; expert < experts; expert += blockDim.x) {
    const u32 rows = cursors[expert];
    if (rows == 0) continue;
    const u32 first = cursors[expert] = atomicAdd(&sorted_used, rows);
    ExpertTile* tile = tiles + atomicAdd(&tiles_used, (rows + height - 1) / height);
    for (u32 row = 0; row < rows; row += height) *tile++ = {expert, first + row, min(height, rows - row)};
  }
  __syncthreads();
  for (u32 at = threadIdx.x; at < count; at += blockDim.x) sorted[atomicAdd(&cursors[assignments[at].expert], 1)] = at;
  if (threadIdx.x == 0) *tile_count = tiles_used;
}

// Sums each token's weighted results, best expert first, and then adds the shared expert's if `shared` is not null. Its
// gate is the last of a token's logits. The grid is (rows, blocks in a row).
extern "C" __global__ void sum_experts(
    const u32* tokens, const Assignment* assignments, const float* results, u64 top_k, const float* shared,
    const float* logits, u64 logits_stride, float* output, u64 stride) {
  const u64 token = blockIdx.x, at = blockIdx.y * blockDim.x + threadIdx.x;
  if (token >= *tokens || at >= stride) return;
  float sum = 0.0f;
  for (u64 index = token * top_k; index < (token + 1) * top_k; index++)
    sum = __fmaf_rn(assignments[index].weight, results[index * stride + at], sum);
  if (shared) sum = __fmaf_rn(sigmoid(logits[(token + 1) * logits_stride - 1]), shared[token * stride + at], sum);
  output[token * stride + at] = sum;
}
