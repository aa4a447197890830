// SwiGLU: silu(gate) * up, where an input row holds all gate values and then all up values. The grid is (rows, blocks
// in a row).

extern "C" __global__ void silu_and_mul(
    const float* input, u16* output, u64 width, u64 input_stride, u64 output_stride) {
  const u32 at = blockIdx.y * blockDim.x + threadIdx.x;
  if (at >= width) return;
  const float* row = input + blockIdx.x * input_stride;
  output[blockIdx.x * output_stride + at] = f32_to_half(row[at] * sigmoid(row[at]) * row[width + at]);
}
