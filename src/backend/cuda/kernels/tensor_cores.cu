// The way from global memory to the tensor cores: asynchronous copies into shared memory, `ldmatrix` and `mma`.

// The unit of a copy, and of a row in `ldmatrix`, in bytes.
constexpr u32 PIECE = 16;

extern __shared__ __align__(128) u8 dynamic_shared[];

__device__ u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts to copy a piece. L2 fetches the neighbouring pieces too, which a later stage will ask for.
__device__ void copy_async(void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source));
}

// Without `is_wanted`, this reads nothing and fills the piece with zeros.
__device__ void copy_async_or_zero(void* target, const void* source, bool is_wanted) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
      "r"(is_wanted ? PIECE : 0));
}

// Closes a group of this thread's copies.
__device__ void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits for all of this thread's groups but the latest PENDING.
template <u32 PENDING>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Two layouts of a tile in shared memory. In both, the same piece of eight consecutive rows covers all banks, and
// `offset` gives the byte offset of a piece. `find` points to a piece that counts from a constant first one.
//
// The swizzled one permutes the pieces of each row.
template <u32 ROW_PIECES>
struct Swizzled {
  static_assert(ROW_PIECES == 4 || ROW_PIECES == 8);
  static constexpr u32 ROW_BYTES = ROW_PIECES * PIECE;

  __device__ static u32 offset(u32 row, u32 piece) {
    return row * ROW_BYTES + (piece ^ row * ROW_PIECES / 8 % ROW_PIECES) * PIECE;
  }

  __device__ static const u8* find(const u8* tile, u32 row, u32 first_piece, u32 piece) {
    return tile + offset(row, first_piece + piece);
  }
};

// The padded one suits long rows. Their pieces are at constant distances, so their addresses need no registers.
template <u32 ROW_PIECES>
struct Padded {
  static constexpr u32 ROW_BYTES = (ROW_PIECES + 1) * PIECE;

  __device__ static u32 offset(u32 row, u32 piece) { return row * ROW_BYTES + piece * PIECE; }

  __device__ static const u8* find(const u8* tile, u32 row, u32 first_piece, u32 piece) {
    return tile + offset(row, piece) + first_piece * PIECE;
  }
};

// One lane's part of a 16 x 16 left operand. Word i has the columns i / 2 * 8 + 2 * quad_lane() and the next, of row
// i % 2 * 8 + quad().
struct LeftFragment {
  u32 words[4];
};

// One lane's part of a 32 x 8 right operand, which serves two steps of 16.
struct RightFragment {
  u32 words[4];
};

// One lane's part of 16 x 8 sums: at[i][j] is row 8 * i + quad(), column 2 * quad_lane() + j.
struct Accumulator {
  float at[2][2];
};

// Loads four matrices of 8 x 8. Lane i points to row i % 8 of matrix i / 8.
template <bool IS_TRANSPOSED>
__device__ void load_matrices(u32 (&words)[4], const u8* row) {
  if constexpr (IS_TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row)));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row)));
}

// The values 16 * step to 16 * step + 15 of 16 rows of a tile.
template <class Layout>
__device__ LeftFragment load_left(const u8* tile, u32 first_row, u32 step) {
  LeftFragment left;
  load_matrices<false>(
      left.words, Layout::find(tile + first_row * Layout::ROW_BYTES, lane() % 16, 2 * step, lane() / 16));
  return left;
}

// The values 32 * slice to 32 * slice + 31 of 8 rows of a tile. Each row becomes a column of the operand.
template <class Layout>
__device__ RightFragment load_right(const u8* tile, u32 first_row, u32 slice) {
  RightFragment right;
  load_matrices<false>(
      right.words, Layout::find(tile + first_row * Layout::ROW_BYTES, lane() % 8, 4 * slice, lane() / 8));
  return right;
}

// Adds the product of `left` and the first or second 16 rows of `right`.
__device__ void mma(Accumulator& sums, const LeftFragment& left, const RightFragment& right, u32 step) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF_TYPE "." HALF_TYPE
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums.at[0][0]), "+f"(sums.at[0][1]), "+f"(sums.at[1][0]), "+f"(sums.at[1][1])
      : "r"(left.words[0]), "r"(left.words[1]), "r"(left.words[2]), "r"(left.words[3]), "r"(right.words[2 * step]),
        "r"(right.words[2 * step + 1]));
}
