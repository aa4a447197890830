// The cache's layout, and all that writes to it.
//
// A page holds each layer's heads, and a head its keys and then its values. Both are in the order in which a warp feeds
// them to `mma_k32`, so that each of its loads is 512 consecutive bytes.

constexpr u32 PAGE = 32, HEAD_VALUES = PAGE * HEAD_SIZE, PER_LANE = HEAD_SIZE / WARP;

__device__ u64 head_offset(u32 page, u64 page_values, u32 kv_head) {
  return page * page_values + kv_head * 2 * HEAD_VALUES;
}

// By eight tokens, then 32 dimensions, then token.
__device__ u32 key_offset(u32 token, u32 dimension) {
  return ((token / 8 * (HEAD_SIZE / 32) + dimension / 32) * 8 + token % 8) * 32 + dimension % 32;
}

// By dimension, then by the lane that holds the token's score.
__device__ u32 value_offset(u32 token, u32 dimension) {
  return HEAD_VALUES + dimension * PAGE + token % 8 / 2 * 8 + token / 8 * 2 + token % 2;
}

// A thread takes the same part of every copy, so the copies happen in their order. `copies` are pairs of from and to.
extern "C" __global__ void copy_pages(uint4* cache, const u32* data, const u32* list, u64 page_length) {
  const u32* copies = data + list[0];
  for (u64 at = blockIdx.x * blockDim.x + threadIdx.x; at < page_length; at += gridDim.x * blockDim.x)
    for (u32 copy = 0; copy < list[1]; copy++)
      cache[copies[2 * copy + 1] * page_length + at] = cache[copies[2 * copy] * page_length + at];
}

struct TokenSlot {
  u32 slot, position;
};

// Normalises a head, if there is a `norm`, and rotates its first `pairs` dimensions with the next so many. A lane holds
// dimensions lane, lane + 32 and so on.
__device__ void load_with_rope(
    float (&head)[PER_LANE], const float* source, const float* norm, const float* rotary, u32 pairs, u32 position) {
  const u32 lane = threadIdx.x % WARP;
  float squares = 0.0f;
#pragma unroll
  for (u32 i = 0; i < PER_LANE; i++) squares += source[lane + WARP * i] * source[lane + WARP * i];
  const float scale = norm ? rsqrtf(warp_reduce_sum(squares) / HEAD_SIZE + norm[HEAD_SIZE]) : 1.0f;
  const auto normed = [&](u32 at) { return norm ? source[at] * (scale * norm[at]) : source[at]; };
#pragma unroll
  for (u32 i = 0; i < PER_LANE; i++) {
    const u32 at = lane + WARP * i;
    head[i] = normed(at);
    if (at >= 2 * pairs) continue;
    const float angle = position * rotary[at < pairs ? at : at - pairs];
    const float partner = at < pairs ? -normed(at + pairs) : normed(at - pairs);
    head[i] = rotary[pairs] * (head[i] * cosf(angle) + partner * sinf(angle));
  }
}

// A warp takes one query head of a row, or one key head with its value. Grid: rows by groups of heads.
// `rotary` is the frequencies and then the magnitude, and `cache` starts at this layer.
extern "C" __global__ void rope_and_cache(
    const float* qkv, u64 stride, const TokenSlot* token_slots, const float* rotary, u64 pairs, const float* query_norm,
    const float* key_norm, u16* queries, u16* cache, u64 page_values) {
  const u32 head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP, lane = threadIdx.x % WARP;
  const TokenSlot token = token_slots[blockIdx.x];
  if (token.slot == PADDING || head >= QUERY_HEADS + KV_HEADS) return;
  const float* source = qkv + blockIdx.x * stride + head * HEAD_SIZE;
  float rotated[PER_LANE];
  load_with_rope(rotated, source, head < QUERY_HEADS ? query_norm : key_norm, rotary, pairs, token.position);
  if (head < QUERY_HEADS) {
#pragma unroll
    for (u32 i = 0; i < PER_LANE; i++)
      queries[(u64(blockIdx.x) * QUERY_HEADS + head) * HEAD_SIZE + lane + WARP * i] = f32_to_half(rotated[i]);
    return;
  }
  u16* target = cache + head_offset(token.slot / PAGE, page_values, head - QUERY_HEADS);
#pragma unroll
  for (u32 i = 0; i < PER_LANE; i++) {
    const u32 dimension = lane + WARP * i;
    const float value = source[KV_HEADS * HEAD_SIZE + dimension];
    // A value that is not finite would reach queries that mask it, so its key carries the fault instead.
    const bool is_finite = fabsf(value) <= HALF_MAX;
    target[key_offset(token.slot % PAGE, dimension)] = is_finite ? f32_to_half(rotated[i]) : u16(0x7fff);
    target[value_offset(token.slot % PAGE, dimension)] = is_finite ? f32_to_half(value) : u16(0);
  }
}
