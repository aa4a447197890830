// Fused residual add and RMSNorm. One block handles one row. A norm is its weight, followed by its epsilon.

__device__ float inverse_rms(float thread_squares, const float* norm, u64 width) {
  return rsqrtf(block_reduce_sum(thread_squares) / width + norm[width]);
}

// Adds update_scale * update_norm(update) to the residual first. `update` may be null, and so may `update_norm`.
extern "C" __global__ void add_rms_norm(
    float* residual, const float* update, const float* update_norm, u64 update_scale, const float* norm, u16* output,
    u64 width, u64 stride) {
  const u64 row = blockIdx.x * stride;
  float factor = float_parameter(update_scale);
  if (update_norm) {
    float squares = 0.0f;
    for (u32 at = threadIdx.x; at < width; at += blockDim.x) squares += update[row + at] * update[row + at];
    factor *= inverse_rms(squares, update_norm, width);
  }
  float squares = 0.0f;
  for (u32 at = threadIdx.x; at < width; at += blockDim.x) {
    float sum = residual[row + at];
    if (update) sum = __fmaf_rn(update[row + at], update_norm ? factor * update_norm[at] : factor, sum);
    residual[row + at] = sum;
    squares = __fmaf_rn(sum, sum, squares);
  }
  const float scale = inverse_rms(squares, norm, width);
  for (u32 at = threadIdx.x; at < width; at += blockDim.x)
    output[row + at] = f32_to_half(residual[row + at] * scale * norm[at]);
}
