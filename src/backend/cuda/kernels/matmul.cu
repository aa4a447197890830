// A batch-invariant GEMM, output = input x transpose(weights): every tile size sums in the same order.
//
// k is divided into blocks of 32. Each of the four warps takes every fourth block, and the warps' partial sums are
// added in warp order. All sizes are padded to whole tiles.

constexpr u32 K_SPLITS = 4;

// Converts two signed bytes to 16-bit floats. Both bf16 and f16 represent them exactly.
__device__ u32 int8x2_to_half2(u32 bytes) { return pack_half2((signed char)bytes, (signed char)(bytes >> 8)); }

// The rows of a weight matrix that give a tile's columns. Column j is row first + j / 2 * pair_step + j % 2 * odd_step.
struct WeightRows {
  u32 first, pair_step, odd_step;

  __device__ u64 operator[](u32 column) const { return first + column / 2 * pair_step + column % 2 * odd_step; }
};

// One thread block computes 16 * ROWS rows by 8 * COLUMNS columns. Row i of the tile is row input_row(i) of `input`,
// and store(i, j, sums) gets its columns j and j + 1, for even j. With IS_Q8, the weights are q8_0, and each block of k
// is one of their blocks. The input is never quantised.
template <u32 ROWS, u32 COLUMNS, bool IS_Q8, class InputRow, class Store>
__device__ void matmul_tile(
    const uint4* input, InputRow input_row, const void* weights, const u16* scales, WeightRows weight_rows, u32 k,
    Store store) {
  const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, stride = k / 8, k_blocks = stride / 4;
  // Offsets take half as many registers as pointers would.
  u32 rows[2 * ROWS];
#pragma unroll
  for (u32 r = 0; r < 2 * ROWS; r++) rows[r] = input_row(8 * r + quad()) * stride;
  const u64 first_column = weight_rows[quad()] * stride;
  // The number of weight rows from a column to the one 8 further.
  const u32 step = 4 * weight_rows.pair_step;
  if (IS_Q8) scales += weight_rows[2 * quad_lane()] * k_blocks;
  Accumulator sums[ROWS][COLUMNS] = {};
#pragma unroll(ROWS == 1 ? 8 : 1)
  for (u32 k_block = warp; k_block < k_blocks; k_block += K_SPLITS) {
    const u32 at = 4 * k_block + quad_lane();
    uint4 inputs[2 * ROWS];
#pragma unroll
    for (u32 r = 0; r < 2 * ROWS; r++) inputs[r] = input[rows[r] + at];
#pragma unroll
    for (u32 c = 0; c < COLUMNS; c++) {
      if constexpr (IS_Q8) {
        const uint2 bytes = __ldg(static_cast<const uint2*>(weights) + first_column + (c * step * stride + at));
        const uint4 column = {
            int8x2_to_half2(bytes.x), int8x2_to_half2(bytes.x >> 16), int8x2_to_half2(bytes.y),
            int8x2_to_half2(bytes.y >> 16)};
        const float scale[2] = {
            f16_to_f32(scales[c * step * k_blocks + k_block]),
            f16_to_f32(scales[(c * step + weight_rows.odd_step) * k_blocks + k_block])};
#pragma unroll
        for (u32 r = 0; r < ROWS; r++) {
          Accumulator block = {};
          mma_k32(block, inputs[2 * r], inputs[2 * r + 1], column);
#pragma unroll
          for (u32 i = 0; i < 4; i++)
            sums[r][c].at[i / 2][i % 2] = __fmaf_rn(block.at[i / 2][i % 2], scale[i % 2], sums[r][c].at[i / 2][i % 2]);
        }
      } else {
        const uint4 column = __ldg(static_cast<const uint4*>(weights) + first_column + (c * step * stride + at));
#pragma unroll
        for (u32 r = 0; r < ROWS; r++) mma_k32(sums[r][c], inputs[2 * r], inputs[2 * r + 1], column);
      }
    }
  }

  __shared__ float4 partials[K_SPLITS][COLUMNS][WARP];
#pragma unroll
  for (u32 r = 0; r < ROWS; r++) {
#pragma unroll
    for (u32 c = 0; c < COLUMNS; c++)
      partials[warp][c][lane] = {sums[r][c].at[0][0], sums[r][c].at[0][1], sums[r][c].at[1][0], sums[r][c].at[1][1]};
    __syncthreads();
    for (u32 c = warp; c < COLUMNS; c += K_SPLITS) {
      float4 total = partials[0][c][lane];
#pragma unroll
      for (u32 other = 1; other < K_SPLITS; other++) {
        const float4 partial = partials[other][c][lane];
        total = {total.x + partial.x, total.y + partial.y, total.z + partial.z, total.w + partial.w};
      }
      store(16 * r + quad(), 8 * c + 2 * quad_lane(), float2{total.x, total.y});
      store(16 * r + quad() + 8, 8 * c + 2 * quad_lane(), float2{total.z, total.w});
    }
    __syncthreads();
  }
}

// The grid is (column tiles, row tiles).
template <u32 ROWS, u32 COLUMNS, bool IS_Q8>
__device__ void dense_matmul(const uint4* input, const void* weights, const u16* scales, float* output, u64 k, u64 n) {
  const u32 first_row = blockIdx.y * ROWS * 16, first_column = blockIdx.x * COLUMNS * 8;
  const auto input_row = [&](u32 row) { return first_row + row; };
  const auto store = [&](u32 row, u32 column, float2 sums) {
    *reinterpret_cast<float2*>(output + (first_row + row) * n + first_column + column) = sums;
  };
  matmul_tile<ROWS, COLUMNS, IS_Q8>(input, input_row, weights, scales, {first_column, 2, 1}, k, store);
}

#define MATMUL(name, rows, columns, is_q8)                                                            \
  extern "C" __global__ void __launch_bounds__(K_SPLITS* WARP)                                        \
      name(const uint4* input, const void* weights, const u16* scales, float* output, u64 k, u64 n) { \
    dense_matmul<rows, columns, is_q8>(input, weights, scales, output, k, n);                         \
  }

MATMUL(matmul_16x8, 1, 1, false)
MATMUL(matmul_32x32, 2, 4, false)
MATMUL(matmul_64x64, 4, 8, false)
MATMUL(matmul_q8_16x8, 1, 1, true)
MATMUL(matmul_q8_32x32, 2, 4, true)
MATMUL(matmul_q8_64x32, 4, 4, true)
