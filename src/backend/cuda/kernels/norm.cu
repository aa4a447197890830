// Fused residual add and RMSNorm. One block handles one row. `update` may be null, and the epsilon follows `weight`.

extern "C" __global__ void add_rms_norm(
    float* residual, const float* update, const float* weight, u16* output, u64 width, u64 stride) {
  const u64 row = blockIdx.x * stride;
  float squares = 0.0f;
  for (u32 at = threadIdx.x; at < width; at += blockDim.x) {
    const float sum = residual[row + at] + (update ? update[row + at] : 0.0f);
    residual[row + at] = sum;
    squares += sum * sum;
  }
  const float scale = rsqrtf(block_reduce_sum(squares) / width + weight[width]);
  for (u32 at = threadIdx.x; at < width; at += blockDim.x)
    output[row + at] = f32_to_half(residual[row + at] * scale * weight[at]);
}
