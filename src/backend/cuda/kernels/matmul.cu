// The matmul, output = input x transpose(weights), for dense layers and for experts. It is compiled once for each
// format of the weights. Weights are the 16-row operand of `mma` and tokens the 8-column one, so few tokens waste
// little.
//
// It is batch-invariant, because every tile sums in one order. The inputs are divided into four parts, at places that
// depend only on the matrix. Each part is one chain of `mma` steps, and the parts' sums are added from first to last.
// A tile for few tokens gives each part to a team of warps, so that a narrow matrix still fills the GPU. This is
// split-K within a thread block. A tile for many tokens has one team, which takes the parts in turn.

constexpr u32 K_PARTS = 4, MATMUL_THREADS = 8 * WARP;
constexpr u64 PLAIN = 0, GELU_GATED = 2;

struct Matmul {
  // `rows` rows of `k` values.
  const u16* input;
  u64 rows, k;
  const u8* weights;
  // One value for each row of the weights, or null.
  const float* bias;
  // If this is PLAIN, the output is f32. Otherwise a strip has eight rows of the gate and then eight of the up
  // projection, and the output is their 16-bit SwiGLU or GeGLU.
  u64 epilogue;
  void* output;
  u64 outputs, output_stride;
  // For experts, and otherwise null. The output has a row for each assignment, and `fan_out` consecutive assignments
  // share a row of the input. An expert's matrix starts `offsets[expert]` pieces after `weights`. If that is PADDING,
  // the matrix has another format, and another launch multiplies it.
  const ExpertTile* tiles;
  const u32 *tile_count, *sorted, *offsets;
  u64 fan_out;
};

// The first input of a part. No part starts inside a block of weights, or inside a stage of any tile.
__device__ u32 part_start(u32 part, u32 k) {
  constexpr u32 UNIT = BLOCK > 2 * SLICE ? BLOCK : 2 * SLICE;
  return min(k, div_ceil(div_ceil(k, UNIT) * part, K_PARTS) * UNIT);
}

// A thread block computes TOKENS x COLUMNS outputs, and a warp WARP_TOKENS x WARP_COLUMNS of them. Each team has a
// ring of STAGES stages in shared memory, with DEPTH inputs in each.
template <u32 TOKENS, u32 COLUMNS, u32 WARP_TOKENS, u32 WARP_COLUMNS, u32 DEPTH, u32 STAGES, u32 SHARED_BYTES>
struct MatmulTile {
  // A strip is the 16 weight rows of one `mma`, and an octet its 8 tokens.
  static constexpr u32 STRIPS = COLUMNS / STRIP, WARP_STRIPS = WARP_COLUMNS / STRIP, OCTETS = WARP_TOKENS / 8;
  static constexpr u32 COLUMN_WARPS = COLUMNS / WARP_COLUMNS, TEAM_THREADS = TOKENS / WARP_TOKENS * COLUMN_WARPS * WARP;
  static constexpr u32 TEAMS = MATMUL_THREADS / TEAM_THREADS, TEAM_PARTS = K_PARTS / TEAMS;
  using Stager = WeightStager<STRIPS, DEPTH, TEAM_THREADS>;
  // A stage has the tokens' inputs, and then the weights.
  static constexpr u32 ROW_PIECES = DEPTH / 8, INPUT_BYTES = TOKENS * ROW_PIECES * PIECE;
  static constexpr u32 STAGE_BYTES = INPUT_BYTES + Stager::BYTES, RING_BYTES = STAGES * STAGE_BYTES;
  // The team copies ROWS_AT_ONCE rows of the input with each of INPUT_COPIES instructions.
  static constexpr u32 ROWS_AT_ONCE = TEAM_THREADS / ROW_PIECES, INPUT_COPIES = TOKENS / ROWS_AT_ONCE;
  // The padding keeps a warp's stores of its sums in different banks.
  static constexpr u32 SUMS_STRIDE = COLUMNS + 4;
  static_assert(TEAMS == 1 || TEAMS == K_PARTS);
  static_assert(TEAMS * RING_BYTES <= SHARED_BYTES && TEAMS * TOKENS * SUMS_STRIDE * 4 <= SHARED_BYTES);

  using Sums = Accumulator[WARP_STRIPS][OCTETS];
  using Readers = StripReader<STRIPS, DEPTH>[WARP_STRIPS];

  const Matmul& matmul;
  // The tile's rows, which for experts are a range of the sorted assignments.
  u32 first_row, row_count;
  u32 column_tile;

  __device__ static u32 team() { return threadIdx.x / TEAM_THREADS; }
  __device__ static u32 team_thread() { return threadIdx.x % TEAM_THREADS; }
  __device__ static u32 warp_strip() { return team_thread() / WARP % COLUMN_WARPS * WARP_STRIPS; }
  __device__ static u32 warp_token() { return team_thread() / WARP / COLUMN_WARPS * WARP_TOKENS; }

  __device__ static void sync_team() {
    asm volatile("bar.sync %0, %1;" ::"r"(TEAMS == 1 ? 1 : 1 + team()), "n"(TEAM_THREADS) : "memory");
  }

  __device__ u32 output_row(u32 token) const {
    return matmul.tiles ? matmul.sorted[first_row + token] : first_row + token;
  }

  __device__ static void multiply_stage(const u8* stage, u32 at, Readers& readers, Sums& sums) {
#pragma unroll
    for (u32 slice = 0; slice < DEPTH / SLICE; slice++) {
      LeftFragment weights[WARP_STRIPS][2];
#pragma unroll
      for (u32 s = 0; s < WARP_STRIPS; s++)
        readers[s].read(stage + INPUT_BYTES, warp_strip() + s, slice, at, weights[s]);
#pragma unroll
      for (u32 octet = 0; octet < OCTETS; octet++) {
        const RightFragment inputs = load_right<Swizzled<ROW_PIECES>>(stage, warp_token() + 8 * octet, slice);
#pragma unroll
        for (u32 i = 0; i < 2 * WARP_STRIPS; i++)
          mma(sums[i % WARP_STRIPS][octet], weights[i % WARP_STRIPS][i / WARP_STRIPS], inputs, i / WARP_STRIPS);
      }
    }
  }

  // Adds the sums of this team's parts to `totals`. Rows and strips beyond the matrix are not copied. What is computed
  // from their places in a stage is never stored.
  __device__ void multiply(const Stager& weights, Sums& totals) const {
    const u32 k = matmul.k, first_part = team() * TEAM_PARTS, end = part_start(first_part + TEAM_PARTS, k);
    const u32 own_row = team_thread() / ROW_PIECES, own_piece = team_thread() % ROW_PIECES;
    // In pieces, which take half as many registers as pointers would.
    u32 sources[INPUT_COPIES];
#pragma unroll
    for (u32 i = 0; i < INPUT_COPIES; i++) {
      const u32 token = own_row + i * ROWS_AT_ONCE;
      sources[i] = token < row_count ? output_row(token) / u32(matmul.fan_out) * (k / 8) + own_piece : PADDING;
    }
    const uint4* const pieces = reinterpret_cast<const uint4*>(matmul.input);
    u8* const ring = dynamic_shared + team() * RING_BYTES;
    const auto copy_stage = [&](u32 offset, u32 at) {
      if (at < end) {
        weights.copy(ring + offset + INPUT_BYTES, at);
        u8* const target = ring + offset + Swizzled<ROW_PIECES>::offset(own_row, own_piece);
#pragma unroll
        for (u32 i = 0; i < INPUT_COPIES; i++)
          if (sources[i] != PADDING) copy_async(target + i * TEAM_THREADS * PIECE, pieces + (sources[i] + at / 8));
      }
      commit_copies();
    };

    u32 at = part_start(first_part, k), current = 0, vacant = RING_BYTES - STAGE_BYTES;
#pragma unroll 1
    for (u32 stage = 0; stage < STAGES - 1; stage++) copy_stage(stage * STAGE_BYTES, at + stage * DEPTH);
    Readers readers;
#pragma unroll 1
    for (u32 part = first_part; part < first_part + TEAM_PARTS; part++) {
      Sums sums = {};
#pragma unroll 1
      for (const u32 part_end = part_start(part + 1, k); at < part_end; at += DEPTH) {
        // After the barrier, the current stage has arrived, and no warp still reads the one before it.
        await_copies<STAGES - 2>();
        sync_team();
        copy_stage(vacant, at + (STAGES - 1) * DEPTH);
        multiply_stage(ring + current, at, readers, sums);
        vacant = current;
        current = current + STAGE_BYTES == RING_BYTES ? 0 : current + STAGE_BYTES;
      }
#pragma unroll
      for (u32 s = 0; s < WARP_STRIPS; s++)
#pragma unroll
        for (u32 i = 0; i < 4 * OCTETS; i++)
          totals[s][i / 4].at[i / 2 % 2][i % 2] += sums[s][i / 4].at[i / 2 % 2][i % 2];
      if constexpr (TEAM_PARTS == 1) break;
    }
  }

  // Adds up the teams' totals in shared memory, applies the epilogue, and stores whole rows.
  template <bool IS_GATED>
  __device__ void store(const Sums& totals) const {
    // With a gate, a row of `shared` has all gate values and then all up values.
    constexpr u32 WIDTH = IS_GATED ? COLUMNS / 2 : COLUMNS, STRIP_WIDTH = WIDTH / STRIPS, HALF = IS_GATED ? WIDTH : 8;
    auto shared = reinterpret_cast<float (*)[TOKENS][SUMS_STRIDE]>(dynamic_shared);
    __syncthreads();
#pragma unroll
    for (u32 s = 0; s < WARP_STRIPS; s++)
#pragma unroll
      for (u32 i = 0; i < 4 * OCTETS; i++)
        shared[team()][warp_token() + i / 4 * 8 + 2 * quad_lane() + i % 2]
              [(warp_strip() + s) * STRIP_WIDTH + i / 2 % 2 * HALF + quad()] = totals[s][i / 4].at[i / 2 % 2][i % 2];
    __syncthreads();

    const u32 own = threadIdx.x % WIDTH, column = column_tile * WIDTH + own;
    if (column >= matmul.outputs) return;
    const u32 weight_row = IS_GATED ? column / 8 * STRIP + column % 8 : column;
    const float bias = matmul.bias ? matmul.bias[weight_row] : 0.0f;
    const float up_bias = IS_GATED && matmul.bias ? matmul.bias[weight_row + 8] : 0.0f;
#pragma unroll 4
    for (u32 token = threadIdx.x / WIDTH; token < row_count; token += MATMUL_THREADS / WIDTH) {
      const auto total = [&](u32 place) {
        float sum = shared[0][token][place];
#pragma unroll
        for (u32 other = 1; other < TEAMS; other++) sum += shared[other][token][place];
        return sum;
      };
      const u64 at = output_row(token) * matmul.output_stride + column;
      if constexpr (IS_GATED)
        static_cast<u16*>(matmul.output)[at] = f32_to_half(
            gated_activation(total(own) + bias, total(WIDTH + own) + up_bias, matmul.epilogue == GELU_GATED));
      else
        static_cast<float*>(matmul.output)[at] = total(own) + bias;
    }
  }

  // The grid is (tiles of rows, tiles of columns), so the blocks that run together share their weights through L2. An
  // expert has few tiles of rows, so there the columns change first, and those blocks share their inputs too.
  __device__ static void run(const Matmul& matmul) {
    const u8* matrix = matmul.weights;
    MatmulTile tile = {matmul, blockIdx.x * TOKENS, min(TOKENS, u32(matmul.rows) - blockIdx.x * TOKENS), blockIdx.y};
    if (matmul.tiles) {
      const u32 block = blockIdx.y * gridDim.x + blockIdx.x, row_tile = block / gridDim.y;
      if (row_tile >= *matmul.tile_count) return;
      const ExpertTile rows = matmul.tiles[row_tile];
      tile.column_tile = block % gridDim.y;
      const u32 offset = matmul.offsets[rows.expert];
      if (offset == PADDING) return;
      matrix += u64(offset) * PIECE, tile.first_row = rows.first, tile.row_count = rows.rows;
    }
    const u32 first_strip = tile.column_tile * STRIPS;
    const u32 strips = div_ceil(matmul.epilogue == PLAIN ? matmul.outputs : 2 * matmul.outputs, STRIP);
    Sums totals = {};
    tile.multiply(Stager(matrix, matmul.k, first_strip, strips - first_strip, team_thread()), totals);
    if (matmul.epilogue == PLAIN)
      tile.template store<false>(totals);
    else
      tile.template store<true>(totals);
  }
};

// The host appends one of these for each tile. `blocks` is the number that should fit on a multiprocessor.
#define MATMUL(name, blocks, ...)                                                                                     \
  extern "C" __global__ void __launch_bounds__(MATMUL_THREADS, blocks) name(                                          \
      const u16* input, u64 rows, u64 k, const u8* weights, const float* bias, u64 epilogue, void* output,            \
      u64 outputs, u64 output_stride, const ExpertTile* tiles, const u32* tile_count, const u32* sorted,              \
      const u32* offsets, u64 fan_out) {                                                                              \
    MatmulTile<__VA_ARGS__>::run(                                                                                     \
        {input, rows, k, weights, bias, epilogue, output, outputs, output_stride, tiles, tile_count, sorted, offsets, \
         fan_out});                                                                                                   \
  }
