// Helpers for all kernels. The files are concatenated and compiled at start-up, with the model's sizes as macros. They
// include no headers, so a user's machine needs none. Every kernel parameter is 64 bits wide.
//
// The compiler may not fuse a multiplication with an addition, so an expression gives the same bits in every kernel.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 WARP = 32;
constexpr u32 FULL_MASK = 0xffffffff;
// The sentinel for "none". It marks, for example, the rows and queries that only pad a step to a CUDA graph's size.
constexpr u32 PADDING = 0xffffffff;
constexpr float LOG2_E = 1.44269504f;

__host__ __device__ constexpr u32 div_ceil(u32 count, u32 size) { return (count + size - 1) / size; }

// A float parameter is passed as its bits.
__device__ float float_parameter(u64 bits) { return __uint_as_float(u32(bits)); }

__device__ float f16_to_f32(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

#if IS_BF16
#define HALF_TYPE "bf16"
#else
#define HALF_TYPE "f16"
#endif

__device__ float half_to_f32(u16 bits) { return IS_BF16 ? __uint_as_float(u32(bits) << 16) : f16_to_f32(bits); }

__device__ u16 f32_to_half(float value) {
  u16 bits;
  asm("cvt.rn." HALF_TYPE ".f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ u32 pack_half2(float first, float second) {
  u32 bits;
  asm("cvt.rn." HALF_TYPE "x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  return bits;
}

// One instruction each. Results that would be subnormal are 0.
__device__ float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ float sigmoid(float value) { return fast_reciprocal(1.0f + fast_exp2(-LOG2_E * value)); }

// SwiGLU or GeGLU. The tanh approximation of GELU is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 x^3)).
__device__ float gated_activation(float gate, float up, bool is_gelu) {
  return gate * sigmoid(is_gelu ? 1.59576912f * (gate + 0.044715f * gate * gate * gate) : gate) * up;
}

// A quad is four consecutive lanes.
__device__ u32 lane() { return threadIdx.x % WARP; }
__device__ u32 quad() { return lane() / 4; }
__device__ u32 quad_lane() { return threadIdx.x % 4; }

__device__ u32 warp_in_grid() { return (blockIdx.x * blockDim.x + threadIdx.x) / WARP; }

__device__ float warp_reduce_sum(float value) {
  for (int distance = WARP / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(FULL_MASK, value, distance);
  return value;
}

__device__ float warp_reduce_max(float value) {
  for (int distance = WARP / 2; distance > 0; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(FULL_MASK, value, distance));
  return value;
}

// Gives lane i the value of warp i, or `otherwise` if there is no such warp. All threads of the block must call it.
__device__ float gather_warp_values(float warp_value, float otherwise) {
  __shared__ float values[WARP];
  if (lane() == 0) values[threadIdx.x / WARP] = warp_value;
  __syncthreads();
  const float value = lane() < blockDim.x / WARP ? values[lane()] : otherwise;
  __syncthreads();
  return value;
}

__device__ float block_reduce_sum(float value) {
  return warp_reduce_sum(gather_warp_values(warp_reduce_sum(value), 0.0f));
}

__device__ float quad_reduce_sum(float value) {
  value += __shfl_xor_sync(FULL_MASK, value, 1);
  return value + __shfl_xor_sync(FULL_MASK, value, 2);
}

__device__ float quad_reduce_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(FULL_MASK, value, 1));
  return fmaxf(value, __shfl_xor_sync(FULL_MASK, value, 2));
}

// A token and one of its experts. Its index is token * top_k + rank.
struct Assignment {
  u32 expert;
  float weight;
};

// Up to one matmul tile's rows of the assignments of one expert. They start at `first` in the sorted assignments.
struct ExpertTile {
  u32 expert, first, rows;
};
