// The activation of a gated MLP, where the matmul has not applied it. The grid is (rows, blocks in a row).
//
// An input row has `run` gate values, then `run` up values, and so on.
extern "C" __global__ void activation_and_mul(
    const float* input, u16* output, u64 width, u64 run, u64 input_stride, u64 output_stride, u64 is_gelu) {
  const u32 at = blockIdx.y * blockDim.x + threadIdx.x;
  if (at >= width) return;
  const float* gate = input + blockIdx.x * input_stride + at / u32(run) * run + at;
  output[blockIdx.x * output_stride + at] = f32_to_half(gated_activation(gate[0], gate[run], is_gelu));
}
