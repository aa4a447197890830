// Helpers for all kernels. The files are concatenated and compiled at start-up, with the model's sizes as macros. They
// include no headers, so a user's machine needs none. Every kernel parameter is 64 bits wide.

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr int WARP = 32;
constexpr u32 FULL_MASK = 0xffffffff;
// The sentinel for "none". It marks, for example, the rows and queries that only pad a step to a CUDA graph's size.
constexpr u32 PADDING = 0xffffffff;

// A float parameter is passed as its bits.
__device__ float float_parameter(u64 bits) { return __uint_as_float(u32(bits)); }

__device__ float f16_to_f32(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

#if IS_BF16
#define HALF_TYPE "bf16"
constexpr float HALF_MAX = 3.38e38f;
__device__ float half_to_f32(u16 bits) { return __uint_as_float(u32(bits) << 16); }
#else
#define HALF_TYPE "f16"
constexpr float HALF_MAX = 65504.0f;
__device__ float half_to_f32(u16 bits) { return f16_to_f32(bits); }
#endif

__device__ u16 f32_to_half(float value) {
  u16 bits;
  asm("cvt.rn." HALF_TYPE ".f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ u32 pack_half2(float first, float second) { return f32_to_half(first) | u32(f32_to_half(second)) << 16; }

__device__ float sigmoid(float value) { return 1.0f / (1.0f + expf(-value)); }

__device__ u32 warp_in_grid() { return (blockIdx.x * blockDim.x + threadIdx.x) / WARP; }
__device__ u32 warps_in_grid() { return gridDim.x * blockDim.x / WARP; }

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
  const u32 lane = threadIdx.x % WARP;
  if (lane == 0) values[threadIdx.x / WARP] = warp_value;
  __syncthreads();
  const float value = lane < blockDim.x / WARP ? values[lane] : otherwise;
  __syncthreads();
  return value;
}

__device__ float block_reduce_sum(float value) {
  return warp_reduce_sum(gather_warp_values(warp_reduce_sum(value), 0.0f));
}

// One lane's fragment of a 16 x 8 mma accumulator: columns 2 * quad_lane() and 2 * quad_lane() + 1, of rows quad() and
// quad() + 8. A quad is four consecutive lanes.
struct Accumulator {
  float at[2][2];
};

__device__ u32 quad() { return threadIdx.x % WARP / 4; }
__device__ u32 quad_lane() { return threadIdx.x % 4; }

__device__ float quad_reduce_sum(float value) {
  value += __shfl_xor_sync(FULL_MASK, value, 1);
  return value + __shfl_xor_sync(FULL_MASK, value, 2);
}

__device__ void mma_k16(
    Accumulator& sums, u32 top_a, u32 top_b, u32 bottom_a, u32 bottom_b, u32 column_a, u32 column_b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF_TYPE "." HALF_TYPE
      ".f32 {%0,%1,%2,%3}, {%4,%6,%5,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums.at[0][0]), "+f"(sums.at[0][1]), "+f"(sums.at[1][0]), "+f"(sums.at[1][1])
      : "r"(top_a), "r"(top_b), "r"(bottom_a), "r"(bottom_b), "r"(column_a), "r"(column_b));
}

// Accumulates a tensor-core product with k = 32. Each lane of a quad supplies eight values of k, for rows quad() and
// quad() + 8 and for column quad(). Any eight will do as long as both operands agree, so a lane can load 16 consecutive
// bytes.
__device__ void mma_k32(Accumulator& sums, uint4 top, uint4 bottom, uint4 column) {
  mma_k16(sums, top.x, top.y, bottom.x, bottom.y, column.x, column.y);
  mma_k16(sums, top.z, top.w, bottom.z, bottom.w, column.z, column.w);
}
