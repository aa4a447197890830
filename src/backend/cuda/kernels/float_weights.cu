// How the matmul reads 16-bit weights. They are row-major, as cuBLAS needs them.

constexpr u32 STRIP = 16, SLICE = 32, BLOCK = SLICE;

// Copies DEPTH inputs of a tile's STRIPS strips into a stage of shared memory, with THREADS threads.
template <u32 STRIPS, u32 DEPTH, u32 THREADS>
struct WeightStager {
  static constexpr u32 ROW_PIECES = DEPTH / 8, BYTES = STRIPS * STRIP * ROW_PIECES * PIECE;
  static constexpr u32 ROWS_AT_ONCE = THREADS / ROW_PIECES;
  // This thread's piece of its first row, where that goes in a stage, and the rows from there to the matrix's end.
  const uint4* source;
  u32 target, row_pieces;
  int rows_left;

  __device__ WeightStager(const u8* matrix, u32 k, u32 first_strip, u32 strips, u32 thread) : row_pieces(k / 8) {
    const u32 row = thread / ROW_PIECES, piece = thread % ROW_PIECES;
    source = reinterpret_cast<const uint4*>(matrix) + u64(first_strip * STRIP + row) * row_pieces + piece;
    target = Swizzled<ROW_PIECES>::offset(row, piece), rows_left = strips * STRIP - row;
  }

  __device__ void copy(u8* stage, u32 at) const {
#pragma unroll
    for (u32 row = 0; row < STRIPS * STRIP; row += ROWS_AT_ONCE)
      if (int(row) < rows_left)
        copy_async(stage + target + row * ROW_PIECES * PIECE, source + (row * row_pieces + at / 8));
  }
};

// Turns one strip of the stages into operands of `mma`.
template <u32 STRIPS, u32 DEPTH>
struct StripReader {
  __device__ void read(const u8* stage, u32 strip, u32 slice, u32, LeftFragment (&steps)[2]) {
#pragma unroll
    for (u32 step = 0; step < 2; step++)
      steps[step] = load_left<Swizzled<DEPTH / 8>>(stage, strip * STRIP, 2 * slice + step);
  }
};
