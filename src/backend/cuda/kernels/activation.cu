// The activation of a gated MLP. The tanh approximation of GELU is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 x^3)).

__device__ float silu(float x) { return x * sigmoid(x); }
__device__ float gelu_tanh(float x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }

// SwiGLU or GeGLU: activation(gate) * up, where an input row holds all gate values and then all up values. The grid is
// (rows, blocks in a row).
extern "C" __global__ void activation_and_mul(
    const float* input, u16* output, u64 width, u64 input_stride, u64 output_stride, u64 is_gelu) {
  const u32 at = blockIdx.y * blockDim.x + threadIdx.x;
  if (at >= width) return;
  const float* row = input + blockIdx.x * input_stride;
  const float gate = is_gelu ? gelu_tanh(row[at]) : silu(row[at]);
  output[blockIdx.x * output_stride + at] = f32_to_half(gate * row[width + at]);
}
