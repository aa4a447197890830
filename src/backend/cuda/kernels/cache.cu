// The layout of the KV cache, and the kernels that write to it.
//
// In each layer's buffer, a page holds the KV heads, and each head holds its keys and then its values, token by token.

constexpr u32 PAGE = 32, HEAD_VALUES = PAGE * HEAD_SIZE, PER_LANE = HEAD_SIZE / WARP;
constexpr float HALF_MAX = IS_BF16 ? 3.38e38f : 65504.0f;

__device__ u64 head_offset(u32 page, u64 page_values, u32 kv_head) {
  return page * page_values + kv_head * 2 * HEAD_VALUES;
}

// Copies pages. `list` has the offset in `data` and the number of the (from, to) pairs. A thread handles the same part
// of every page, so the copies take effect in order.
extern "C" __global__ void copy_pages(uint4* cache, const u32* data, const u32* list, u64 page_length) {
  const u32* copies = data + list[0];
  for (u64 at = blockIdx.x * blockDim.x + threadIdx.x; at < page_length; at += gridDim.x * blockDim.x)
    for (u32 copy = 0; copy < list[1]; copy++)
      cache[copies[2 * copy + 1] * page_length + at] = cache[copies[2 * copy] * page_length + at];
}

struct TokenSlot {
  u32 slot, position;
};

// Loads a head, applies RMSNorm if `norm` is not null, and applies RoPE: dimension i < pairs is rotated with dimension
// i + pairs. A lane holds the dimensions lane, lane + 32 and so on.
__device__ void load_with_rope(
    float (&head)[PER_LANE], const float* source, const float* norm, const float* rotary, u32 pairs, u32 position) {
  float squares = 0.0f;
#pragma unroll
  for (u32 i = 0; i < PER_LANE; i++) squares += source[lane() + WARP * i] * source[lane() + WARP * i];
  const float scale = norm ? rsqrtf(warp_reduce_sum(squares) / HEAD_SIZE + norm[HEAD_SIZE]) : 1.0f;
  const auto normed = [&](u32 at) { return norm ? source[at] * (scale * norm[at]) : source[at]; };
#pragma unroll
  for (u32 i = 0; i < PER_LANE; i++) {
    const u32 at = lane() + WARP * i;
    head[i] = normed(at);
    if (at >= 2 * pairs) continue;
    const float angle = position * rotary[at < pairs ? at : at - pairs];
    const float partner = at < pairs ? -normed(at + pairs) : normed(at - pairs);
    head[i] = rotary[pairs] * (head[i] * cosf(angle) + partner * sinf(angle));
  }
}

// Applies RoPE, writes the queries to `queries`, and writes the keys and values to the cache. One warp handles one
// query head or one KV head of a row. The grid is (rows, groups of heads). `rotary` holds the frequencies and then the
// scale. Without RoPE, it is null and `pairs` is 0. `cache` points to this layer.
extern "C" __global__ void rope_and_cache(
    const float* qkv, u64 stride, const TokenSlot* token_slots, const float* rotary, u64 pairs, const float* query_norm,
    const float* key_norm, u16* queries, u16* cache, u64 page_values) {
  const u32 head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
  const TokenSlot token = token_slots[blockIdx.x];
  if (token.slot == PADDING || head >= QUERY_HEADS + KV_HEADS) return;
  const float* source = qkv + blockIdx.x * stride + head * HEAD_SIZE;
  float rotated[PER_LANE];
  load_with_rope(rotated, source, head < QUERY_HEADS ? query_norm : key_norm, rotary, pairs, token.position);
  if (head < QUERY_HEADS) {
#pragma unroll
    for (u32 i = 0; i < PER_LANE; i++)
      queries[(u64(blockIdx.x) * QUERY_HEADS + head) * HEAD_SIZE + lane() + WARP * i] = f32_to_half(rotated[i]);
    return;
  }
  u16* target = cache + head_offset(token.slot / PAGE, page_values, head - QUERY_HEADS) + token.slot % PAGE * HEAD_SIZE;
#pragma unroll
  for (u32 i = 0; i < PER_LANE; i++) {
    const u32 dimension = lane() + WARP * i;
    const float value = source[KV_HEADS * HEAD_SIZE + dimension];
    // A value that is not finite would give NaN even in queries that mask it. So it is stored as 0, and its key as NaN,
    // which affects only the queries that attend to it.
    const bool is_finite = fabsf(value) <= HALF_MAX;
    target[dimension] = is_finite ? f32_to_half(rotated[i]) : u16(0x7fff);
    target[HEAD_VALUES + dimension] = is_finite ? f32_to_half(value) : u16(0);
  }
}
