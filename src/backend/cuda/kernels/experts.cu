// The grouped matmuls of a mixture of experts, and the weighted sum of their results. They sum in the order of
// `matmul_tile` at every tile size, so a token's bits do not depend on how many others chose its experts.

// One matrix of one expert. It is q8_0 if `scales` is not null, and 16-bit otherwise.
struct ExpertMatrix {
  const void* weights;
  const u16* scales;
};

// Multiplies every tile of assignments by its expert's matrix of shape [n, k]. The output has a row for each
// assignment.
//
// If `gate_width` is 0, this is the down projection: the input has a row for each assignment too, and the output is
// f32. Otherwise the input has a row for each token, the matrix holds the gate and then the up projection, and the
// output is their 16-bit SwiGLU. A gate's column and its up column are then neighbours in the tile, so one lane has
// both.
struct GroupedMatmul {
  const ExpertTile* tiles;
  const u32 *tile_count, *sorted;
  const ExpertMatrix* matrices;
  const uint4* input;
  void* output;
  u64 k, n, top_k, gate_width, output_stride;

  template <u32 ROWS, u32 COLUMNS, bool IS_Q8>
  __device__ void multiply(ExpertTile tile, ExpertMatrix matrix, u32 first_column) const {
    // Rows beyond the end of the tile repeat its last row, and store nothing.
    const auto input_row = [&](u32 row) {
      return sorted[tile.first + min(row, tile.rows - 1)] / u32(gate_width ? top_k : 1);
    };
    const auto store = [&](u32 row, u32 column, float2 sums) {
      if (row >= tile.rows) return;
      const u64 start = sorted[tile.first + row] * output_stride, at = first_column + column;
      if (!gate_width)
        static_cast<float2*>(output)[(start + at) / 2] = sums;
      else if (at / 2 < gate_width)
        static_cast<u16*>(output)[start + at / 2] = f32_to_half(silu(sums.x) * sums.y);
    };
    const WeightRows rows =
        gate_width ? WeightRows{first_column / 2, 1, u32(gate_width)} : WeightRows{first_column, 2, 1};
    matmul_tile<ROWS, COLUMNS, IS_Q8>(input, input_row, matrix.weights, matrix.scales, rows, k, store);
  }

  // The grid is any number of blocks, which loop over the tasks. An expert's tiles are consecutive tasks with the same
  // columns, so they run together and share one read of the weights through L2.
  template <u32 ROWS, u32 COLUMNS>
  __device__ void run() const {
    // q8_0 needs more registers, so it takes a wide tile in parts.
    constexpr u32 Q8_COLUMNS = COLUMNS < 4 ? COLUMNS : 4;
    const u32 count = *tile_count, tasks = count * u32(n / (8 * COLUMNS));
    for (u32 task = blockIdx.x; task < tasks; task += gridDim.x) {
      const ExpertTile tile = tiles[task % count];
      const ExpertMatrix matrix = matrices[tile.expert];
      const u32 first_column = task / count * 8 * COLUMNS;
      if (!matrix.scales) {
        multiply<ROWS, COLUMNS, false>(tile, matrix, first_column);
        continue;
      }
#pragma unroll 1
      for (u32 c = 0; c < COLUMNS; c += Q8_COLUMNS)
        multiply<ROWS, Q8_COLUMNS, true>(tile, matrix, first_column + 8 * c);
    }
  }
};

// `blocks` is the number that should fit on a multiprocessor. Without it, ptxas spills registers to fit more.
#define GROUPED_MATMUL(name, rows, columns, blocks)                                                           \
  extern "C" __global__ void __launch_bounds__(K_SPLITS* WARP, blocks) name(                                  \
      const ExpertTile* tiles, const u32* tile_count, const u32* sorted, const ExpertMatrix* matrices,        \
      const uint4* input, void* output, u64 k, u64 n, u64 top_k, u64 gate_width, u64 output_stride) {         \
    GroupedMatmul{tiles, tile_count, sorted, matrices, input, output, k, n, top_k, gate_width, output_stride} \
        .run<rows, columns>();                                                                                \
  }

GROUPED_MATMUL(grouped_matmul_16x8, 1, 1, 6)
GROUPED_MATMUL(grouped_matmul_32x32, 2, 4, 3)
GROUPED_MATMUL(grouped_matmul_64x64, 4, 8, 2)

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
