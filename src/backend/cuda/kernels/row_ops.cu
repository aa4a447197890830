// Operations on whole rows. One block writes one row of the output.

// Gathers 16-bit rows as f32, times `factor`.
extern "C" __global__ void embed(const u16* table, const u32* tokens, u64 factor, float* output, u64 stride) {
  const uint2* source = reinterpret_cast<const uint2*>(table + tokens[blockIdx.x] * stride);
  const auto widen = [&](u16 bits) { return half_to_f32(bits) * float_parameter(factor); };
  for (u32 at = threadIdx.x; at < stride / 4; at += blockDim.x) {
    const uint2 four = source[at];
    reinterpret_cast<float4*>(output + blockIdx.x * stride)[at] = {
        widen(four.x), widen(four.x >> 16), widen(four.y), widen(four.y >> 16)};
  }
}

extern "C" __global__ void select_rows(const uint4* input, const u32* rows, uint4* output, u64 stride) {
  const uint4* source = input + rows[blockIdx.x] * stride;
  for (u32 at = threadIdx.x; at < stride; at += blockDim.x) output[blockIdx.x * stride + at] = source[at];
}

// Puts a row's values into the order of a matrix's columns. For experts, the output has a row for each assignment,
// `fan_out` of which share an input row, and `orders` has an order for each expert. Otherwise `assignments` is null.
extern "C" __global__ void permute_columns(
    const u16* input, const u32* orders, u16* output, u64 width, u64 stride, const Assignment* assignments,
    const u32* tokens, u64 top_k, u64 fan_out) {
  if (assignments && blockIdx.x >= *tokens * top_k) return;
  const u32* order = orders + (assignments ? assignments[blockIdx.x].expert * width : 0);
  const u16* source = input + blockIdx.x / u32(fan_out) * stride;
  for (u32 at = threadIdx.x; at < width; at += blockDim.x) output[blockIdx.x * stride + at] = source[order[at]];
}

extern "C" __global__ void add_bias(float* rows, const float* bias, u64 width, u64 stride) {
  for (u32 at = threadIdx.x; at < width; at += blockDim.x) rows[blockIdx.x * stride + at] += bias[at];
}
