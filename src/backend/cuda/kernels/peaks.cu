// Kernels that do nothing but read or multiply, to measure the card's limits. `sink` keeps their work from being
// optimised away.

extern "C" __global__ void read_memory(const uint4* values, u64 count, u32* sink) {
  u32 seen = 0;
#pragma unroll 8
  for (u64 at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x) {
    const uint4 piece = values[at];
    seen |= piece.x | piece.y | piece.z | piece.w;
  }
  if (seen) *sink = seen;
}

// Each warp runs PEAK_CHAINS independent chains of `rounds` steps.
extern "C" __global__ void multiply_in_registers(u64 rounds, float* sink) {
  // Operands of zeros would draw less power, and so allow a higher clock than real ones do.
  const u32 bits = pack_half2(0.01f * lane(), -0.013f * lane());
  const LeftFragment left = {{bits, bits ^ 0x550055, bits ^ 0x8000, bits ^ 0x80330033}};
  const RightFragment right = {{bits ^ 0x110011, bits ^ 0x80008000}};
  Accumulator sums[PEAK_CHAINS];
#pragma unroll
  for (u32 chain = 0; chain < PEAK_CHAINS; chain++) sums[chain] = {{{float(chain)}}};
  for (u32 round = 0; round < rounds; round++)
#pragma unroll
    for (u32 chain = 0; chain < PEAK_CHAINS; chain++) mma(sums[chain], left, right, 0);
  float total = 0.0f;
#pragma unroll
  for (u32 chain = 0; chain < PEAK_CHAINS; chain++) total += sums[chain].at[0][0];
  if (total != total) *sink = total;
}
