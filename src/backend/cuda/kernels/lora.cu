// LoRA adapters, in the layout of `backend/lora.rs`: a line is 16 words, each with two bf16 columns of one row. Blocks
// loop over tiles of rows that share an adapter. A row's sums have the same order in every tile.

constexpr u32 LORA_LANES = 16;
// The threads of shrink that sum one row of A, each over every 16th line.
constexpr u32 LORA_SLICES = LORA_THREADS / LORA_LANES;

struct LoraTile {
  u32 slot, first_row, rows;
};

struct LoraPart {
  u32 rank;
  float scale;
  u32 a, b;
};

__device__ float lora_dot(float sum, u32 weights, float first, float second) {
  return __fmaf_rn(second, __uint_as_float(weights & 0xffff0000), __fmaf_rn(first, __uint_as_float(weights << 16), sum));
}

// Multiplies the input by A, and scales the result. The grid is (tiles, parts * panels of A).
extern "C" __global__ void lora_shrink(
    const u32* lists, const u32* header, const u32* slots, u64 slot_words, float* shrunk, u64 rank_stride,
    const u32* input, u64 width, u64 stride) {
  __shared__ float partials[LORA_ROWS][LORA_THREADS];
  const u32 panels = rank_stride / LORA_LANES, index = blockIdx.y / panels, panel = blockIdx.y % panels;
  const u32 lines = div_ceil(width, 2), column = threadIdx.x % LORA_LANES, slice = threadIdx.x / LORA_LANES;
  for (u32 number = blockIdx.x; number < header[1]; number += gridDim.x) {
    const LoraTile tile = reinterpret_cast<const LoraTile*>(lists + header[0])[number];
    const u32* slot = slots + tile.slot * slot_words;
    const LoraPart part = reinterpret_cast<const LoraPart*>(slot)[index];
    if (panel * LORA_LANES >= part.rank) continue;
    const u32* weights = slot + (part.a + panel * lines) * LORA_LANES + column;
    float sums[LORA_ROWS] = {};
    for (u32 line = slice; line < lines; line += LORA_SLICES) {
      const u32 pair = weights[line * LORA_LANES];
#pragma unroll
      for (u32 row = 0; row < LORA_ROWS; row++) {
        if (row < tile.rows) {
          const u32 values = input[(tile.first_row + row) * (stride / 2) + line];
          sums[row] = lora_dot(sums[row], pair, half_to_f32(values), half_to_f32(values >> 16));
        }
      }
    }
#pragma unroll
    for (u32 row = 0; row < LORA_ROWS; row++) partials[row][threadIdx.x] = sums[row];
    __syncthreads();
    // The threads of each of the first slices now finish one row.
    if (slice < tile.rows) {
      float sum = 0.0f;
      for (u32 other = 0; other < LORA_SLICES; other++) sum += partials[slice][other * LORA_LANES + column];
      shrunk[((tile.first_row + slice) * LORA_PARTS + index) * rank_stride + panel * LORA_LANES + column] =
          sum * part.scale;
    }
    __syncthreads();
  }
}

// Multiplies the result of shrink by B, and adds it to the sums. A thread has one output of one part, and the grid is
// (tiles, blocks of outputs). Unless `run` is 0, a row of sums has `run` gate values, then `run` up values, and so on.
extern "C" __global__ void lora_expand(
    const u32* lists, const u32* header, const u32* slots, u64 slot_words, const float* shrunk, u64 rank_stride,
    u64 end0, u64 end1, u64 end2, u64 end3, u64 run, float* output, u64 stride) {
  const u32 at = blockIdx.y * blockDim.x + threadIdx.x;
  if (at >= end3) return;
  const u32 index = u32(at >= end0) + u32(at >= end1) + u32(at >= end2);
  const u32 own = at - u32(index == 0 ? 0 : index == 1 ? end0 : index == 2 ? end1 : end2);
  const u32 column = run ? (own / u32(run) + index) * u32(run) + own : at;
  for (u32 number = blockIdx.x; number < header[1]; number += gridDim.x) {
    const LoraTile tile = reinterpret_cast<const LoraTile*>(lists + header[0])[number];
    const u32* slot = slots + tile.slot * slot_words;
    const LoraPart part = reinterpret_cast<const LoraPart*>(slot)[index];
    if (part.rank == 0) continue;
    const u32 lines = div_ceil(part.rank, 2);
    const u32* weights = slot + (part.b + own / LORA_LANES * lines) * LORA_LANES + own % LORA_LANES;
    float sums[LORA_ROWS] = {};
    for (u32 line = 0; line < lines; line++) {
      const u32 pair = weights[line * LORA_LANES];
#pragma unroll
      for (u32 row = 0; row < LORA_ROWS; row++) {
        if (row < tile.rows) {
          const float* values = shrunk + ((tile.first_row + row) * LORA_PARTS + index) * rank_stride + 2 * line;
          sums[row] = lora_dot(sums[row], pair, values[0], values[1]);
        }
      }
    }
#pragma unroll
    for (u32 row = 0; row < LORA_ROWS; row++) {
      if (row < tile.rows) output[(tile.first_row + row) * stride + column] += sums[row];
    }
  }
}
