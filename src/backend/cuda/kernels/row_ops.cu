// Operations on whole rows. One block writes one row of the output.

// Gathers rows as f32, times `factor`. The table is q8_0 if `scales` is not null, and 16-bit otherwise.
extern "C" __global__ void embed(
    const u16* table, const u16* scales, const u32* tokens, u64 factor, float* output, u64 stride) {
  for (u32 at = threadIdx.x; at < stride; at += blockDim.x) {
    const u64 source = tokens[blockIdx.x] * stride + at;
    const float value = scales ? reinterpret_cast<const signed char*>(table)[source] * f16_to_f32(scales[source / 32])
                               : half_to_f32(table[source]);
    output[blockIdx.x * stride + at] = value * float_parameter(factor);
  }
}

extern "C" __global__ void select_rows(const uint4* input, const u32* rows, uint4* output, u64 stride) {
  const uint4* source = input + rows[blockIdx.x] * stride;
  for (u32 at = threadIdx.x; at < stride; at += blockDim.x) output[blockIdx.x * stride + at] = source[at];
}

extern "C" __global__ void add_bias(float* rows, const float* bias, u64 stride) {
  for (u32 at = threadIdx.x; at < stride; at += blockDim.x) rows[blockIdx.x * stride + at] += bias[at];
}
