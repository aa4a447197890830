// Fused residual add and RMSNorm. One block handles one row, and a thread four values at a time. A norm is its weight,
// padded to the rows' stride, followed by its epsilon.

// The four values from 4 * at on. Those beyond `width` are 0, whatever the row's padding holds.
struct Four {
  float values[4];

  __device__ Four(const float* row, u32 at, u32 width) {
    const float4 all = reinterpret_cast<const float4*>(row)[at];
    values[0] = all.x, values[1] = all.y, values[2] = all.z, values[3] = all.w;
#pragma unroll
    for (u32 i = 0; i < 4; i++) values[i] = 4 * at + i < width ? values[i] : 0.0f;
  }

  __device__ float add_squares(float sum) const {
#pragma unroll
    for (u32 i = 0; i < 4; i++) sum = fmaf(values[i], values[i], sum);
    return sum;
  }
};

// Adds update_scale * update_norm(update) to the residual first. `update` may be null, and so may `update_norm`.
extern "C" __global__ void __launch_bounds__(1024) add_rms_norm(
    float* residual, const float* update, const float* update_norm, u64 update_scale, const float* norm, u16* output,
    u64 width, u64 stride) {
  const u64 row = blockIdx.x * stride;
  const u32 count = div_ceil(width, 4);
  const auto inverse_rms = [&](float squares, float epsilon) {
    return rsqrtf(block_reduce_sum(squares) / u32(width) + epsilon);
  };
  float factor = float_parameter(update_scale), squares = 0.0f;
  if (update_norm) {
    for (u32 at = threadIdx.x; at < count; at += blockDim.x)
      squares = Four(update + row, at, width).add_squares(squares);
    factor *= inverse_rms(squares, update_norm[stride]);
  }
  squares = 0.0f;
  for (u32 at = threadIdx.x; at < count; at += blockDim.x) {
    Four sum(residual + row, at, width);
    if (update) {
      const Four term(update + row, at, width), weight(update_norm ? update_norm : norm, at, width);
#pragma unroll
      for (u32 i = 0; i < 4; i++)
        sum.values[i] = fmaf(term.values[i], update_norm ? factor * weight.values[i] : factor, sum.values[i]);
      reinterpret_cast<float4*>(residual + row)[at] = {sum.values[0], sum.values[1], sum.values[2], sum.values[3]};
    }
    squares = sum.add_squares(squares);
  }
  const float scale = inverse_rms(squares, norm[stride]);
  for (u32 at = threadIdx.x; at < count; at += blockDim.x) {
    const Four sum(residual + row, at, width), weight(norm, at, width);
    // The padding stays 0 even if the scale is NaN, since later steps multiply it too.
    const auto normed = [&](u32 i) { return 4 * at + i < width ? sum.values[i] * scale * weight.values[i] : 0.0f; };
    reinterpret_cast<uint2*>(output + row)[at] = {pack_half2(normed(0), normed(1)), pack_half2(normed(2), normed(3))};
  }
}
