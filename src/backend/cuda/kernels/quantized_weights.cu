// How the matmul reads quantised weights, after Marlin's design. The host has stored the codes in the order in which
// lanes pass them to `mma`, so they are expanded in registers. `gpu/packing.rs` describes the layout, and the macros
// describe the `Scheme`.

constexpr u32 STRIP = 16, SLICE = 32;
constexpr u32 LOW_BITS = BITS == 8 ? 8 : BITS >= 4 ? 4 : 2, HIGH_BITS = BITS - LOW_BITS;
constexpr u32 SLICE_GROUPS = GROUP_SIZE < SLICE ? 2 : 1;
// The bytes of a group's integer scale and offset.
constexpr u32 GROUP_BYTES = div_ceil(SCALE_BITS + OFFSET_BITS, 8);
constexpr u32 CODE_BYTES = STRIP * SLICE * BITS / 8, RECORD_BYTES = CODE_BYTES + STRIP * SLICE_GROUPS * GROUP_BYTES;
constexpr u32 FLOATS = HAS_OFFSET || HAS_ZERO_POINT ? 2 : 1, HEADER_BYTES = STRIP * FLOATS * FLOAT_BYTES;

__device__ u64 strip_bytes(u32 k) { return k / SLICE * RECORD_BYTES + div_ceil(k, BLOCK) * HEADER_BYTES; }

// BYTES bytes in registers, from one load.
template <u32 BYTES>
struct Words {
  u32 words[div_ceil(BYTES, 4)];

  __device__ Words(const u8* array, u32 index) {
    if constexpr (BYTES == 2) {
      words[0] = reinterpret_cast<const u16*>(array)[index];
    } else if constexpr (BYTES == 4) {
      words[0] = reinterpret_cast<const u32*>(array)[index];
    } else if constexpr (BYTES == 8) {
      const uint2 all = reinterpret_cast<const uint2*>(array)[index];
      words[0] = all.x, words[1] = all.y;
    } else {
      const uint4 all = reinterpret_cast<const uint4*>(array)[index];
      words[0] = all.x, words[1] = all.y, words[2] = all.z, words[3] = all.w;
    }
  }
};

// WIDTH bits of each of a lane's eight pairs of codes.
template <u32 WIDTH>
struct Plane : Words<2 * WIDTH> {
  static constexpr u32 WORD_PAIRS = 16 / WIDTH, MASK = ((1 << WIDTH) - 1) * 0x10001;

  __device__ Plane(const u8* plane, u32 lane) : Words<2 * WIDTH>(plane, lane) {
    if constexpr (WIDTH == 1) this->words[0] = __byte_perm(this->words[0], 0, 0x4140);
  }

  // Puts the bits of a pair into both halves of `rest`, from bit SHIFT on.
  template <u32 SHIFT>
  __device__ u32 insert(u32 pair, u32 rest) const {
    const u32 word = this->words[pair / WORD_PAIRS], from = pair % WORD_PAIRS * WIDTH;
    const u32 moved = from > SHIFT ? word >> (from - SHIFT) : word << (SHIFT - from);
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(moved), "n"(MASK << SHIFT), "r"(rest));
    return result;
  }
};

__device__ u32 fma_half2(u32 a, u32 b, u32 c) {
  asm("fma.rn." HALF_TYPE "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// The weights of a group are scale * (code - zero) + offset.
struct Affine {
  float scale, zero, offset;
};

// Expands two codes that have been put into the mantissas of MAGIC, which gives MAGIC + code exactly.
constexpr float MAGIC = IS_BF16 ? 128.0f : 1024.0f;
constexpr u32 MAGIC_BITS = IS_BF16 ? 0x43004300 : 0x64006400, ONE_BITS = IS_BF16 ? 0x3f803f80 : 0x3c003c00;

__device__ u32 expand_magic(u32 pair, Affine group) {
  const u32 centred = fma_half2(pair, ONE_BITS, pack_half2(-MAGIC - group.zero, -MAGIC - group.zero));
  return fma_half2(centred, pack_half2(group.scale, group.scale), pack_half2(group.offset, group.offset));
}

// Expands one byte of each of two words. bf16 has no room for 8 bits in its mantissa, so they go into that of 32768.0f.
__device__ u32 expand_bytes(u32 first, u32 first_byte, u32 second, u32 second_byte, Affine group) {
  const float offset = fmaf(-32768.0f - group.zero, group.scale, group.offset);
  const auto weight = [&](u32 word, u32 byte) {
    return fmaf(__uint_as_float(__byte_perm(word, 0x47000000, 0x7404 | byte << 4)), group.scale, offset);
  };
  return pack_half2(weight(first, first_byte), weight(second, second_byte));
}

// Expands the high bytes of both halves of a word. With one more bit in its exponent, an FP8 number is an f16 that is
// 256 times too small.
__device__ u32 expand_fp8(u32 word, float scale) {
  const u32 halves = (word & 0x80008000) | (word & 0x7f007f00) >> 1;
  return pack_half2(f16_to_f32(halves) * (256.0f * scale), f16_to_f32(halves >> 16) * (256.0f * scale));
}

// The codebook's bytes for the low four codes of a word.
__device__ u32 look_up(u32 codes) {
  const u32 places = codes & 0x7777;
  const u32 low = __byte_perm(CODEBOOK_0, CODEBOOK_1, places), high = __byte_perm(CODEBOOK_2, CODEBOOK_3, places);
  return __byte_perm(low, high, 0x3210 | (codes & 0x8888) >> 1);
}

// Expands what one lane holds of a strip: its rows lane / 4 and lane / 4 + 8.
struct Expander {
  float floats[2][2];

  __device__ void start_block(const u8* header, u32 lane) {
    const Words<2 * FLOATS * FLOAT_BYTES> stored(header, lane / 4);
#pragma unroll
    for (u32 i = 0; i < 2 * FLOATS; i++) {
      const u32 bits = stored.words[i * FLOAT_BYTES / 4] >> i * FLOAT_BYTES % 4 * 8;
      floats[i / FLOATS][i % FLOATS] = FLOAT_BYTES == 4 ? __uint_as_float(bits)
                                       : FLOAT_IS_BF16  ? __uint_as_float(bits << 16)
                                                        : f16_to_f32(bits);
    }
  }

  // `integers` starts with the group's integer scale and offset.
  __device__ Affine affine(u32 row, u32 integers) const {
    float scale = floats[row][0];
    if constexpr (SCALE_BITS > 0) scale *= float(integers & ((1 << SCALE_BITS) - 1)) - SCALE_ZERO;
    if constexpr (HAS_ZERO_POINT) return {scale, floats[row][1], 0.0f};
    if constexpr (!HAS_OFFSET) return {scale, CODE_ZERO, 0.0f};
    float offset = floats[row][1];
    if constexpr (OFFSET_BITS > 0) offset *= integers >> 4 * GROUP_BYTES & ((1 << OFFSET_BITS) - 1);
    // With codes centred on zero, rounding the scale and the offset to 16 bits changes the weights least.
    constexpr float MIDDLE = 1 << (BITS - 1);
    return {scale, MIDDLE, fmaf(MIDDLE, scale, offset)};
  }

  __device__ void expand(const u8* record, u32 lane, LeftFragment (&steps)[2]) const {
    constexpr u32 QUAD_BYTES = GROUP_BYTES ? 2 * SLICE_GROUPS * GROUP_BYTES : 4;
    const u32 integers = GROUP_BYTES ? Words<QUAD_BYTES>(record + CODE_BYTES, lane / 4).words[0] : 0;
    const Plane<LOW_BITS> low(record, lane);
    const Plane<HIGH_BITS ? HIGH_BITS : LOW_BITS> high(record + (HIGH_BITS ? STRIP * SLICE * LOW_BITS / 8 : 0), lane);
#pragma unroll
    for (u32 pair = 0; pair < 8; pair++) {
      const u32 step = pair / 4, row = pair % 2;
      const Affine group = affine(row, integers >> (row * SLICE_GROUPS + step % SLICE_GROUPS) * 8 * GROUP_BYTES);
      u32& weights = steps[step].words[pair % 4];
      if constexpr (IS_FP8) {
        weights = expand_fp8(low.words[pair / 2] << (pair % 2 ? 0 : 8), group.scale);
      } else if constexpr (BITS == 8) {
        weights = expand_bytes(low.words[pair / 2], pair % 2, low.words[pair / 2], pair % 2 + 2, group);
      } else if constexpr (HAS_CODEBOOK) {
        weights = expand_bytes(look_up(low.words[step]), pair % 4, look_up(low.words[step] >> 16), pair % 4, group);
      } else {
        const u32 codes = low.insert<0>(pair, MAGIC_BITS);
        weights = expand_magic(HIGH_BITS ? high.insert<LOW_BITS>(pair, codes) : codes, group);
      }
    }
  }
};

// A stage has DEPTH inputs of STRIPS strips: all their records, and then the headers of the blocks that start in it.
template <u32 STRIPS, u32 DEPTH>
struct StageLayout {
  static constexpr u32 RECORDS = DEPTH / SLICE * RECORD_BYTES, HEADERS = div_ceil(DEPTH, BLOCK) * HEADER_BYTES;
  static constexpr u32 BYTES = STRIPS * (RECORDS + HEADERS);

  __device__ static bool has_headers(u32 at) { return BLOCK <= DEPTH || at % BLOCK == 0; }
};

// Copies DEPTH inputs of a tile's STRIPS strips into a stage of shared memory, with THREADS threads.
template <u32 STRIPS, u32 DEPTH, u32 THREADS>
struct WeightStager : StageLayout<STRIPS, DEPTH> {
  using Layout = StageLayout<STRIPS, DEPTH>;
  // Each strip has its own threads, so a thread's pieces are at constant distances.
  static constexpr u32 STRIP_THREADS = THREADS / STRIPS;
  const u8 *records, *headers;
  // A thread whose strip lies beyond the matrix gets a first byte beyond every part.
  u32 strip, first_byte;

  __device__ WeightStager(const u8* matrix, u32 k, u32 first_strip, u32 strips, u32 thread)
      : strip(thread / STRIP_THREADS), first_byte(strip < strips ? thread % STRIP_THREADS * PIECE : Layout::BYTES) {
    records = matrix + (first_strip + strip) * strip_bytes(k) + first_byte;
    headers = records + k / SLICE * RECORD_BYTES;
  }

  // Copies BYTES from each strip.
  template <u32 BYTES>
  __device__ void copy_part(u8* target, const u8* source) const {
#pragma unroll
    for (u32 at = 0; at < BYTES; at += STRIP_THREADS * PIECE)
      if (first_byte < min(BYTES - at, STRIP_THREADS * PIECE))
        copy_async(target + (strip * BYTES + first_byte) + at, source + at);
  }

  __device__ void copy(u8* stage, u32 at) const {
    copy_part<Layout::RECORDS>(stage, records + u64(at / SLICE) * RECORD_BYTES);
    if (Layout::has_headers(at))
      copy_part<Layout::HEADERS>(stage + STRIPS * Layout::RECORDS, headers + u64(at / BLOCK) * HEADER_BYTES);
  }
};

// Turns one strip of the stages into operands of `mma`. It must see a block's slices in order.
template <u32 STRIPS, u32 DEPTH>
struct StripReader {
  using Layout = StageLayout<STRIPS, DEPTH>;
  Expander expander = {};

  __device__ void read(const u8* stage, u32 strip, u32 slice, u32 at, LeftFragment (&steps)[2]) {
    const u8* headers = stage + STRIPS * Layout::RECORDS + strip * Layout::HEADERS;
    if (slice * SLICE % BLOCK == 0 && Layout::has_headers(at))
      expander.start_block(headers + slice * SLICE / BLOCK * HEADER_BYTES, lane());
    expander.expand(stage + strip * Layout::RECORDS + slice * RECORD_BYTES, lane(), steps);
  }
};

// Gathers rows as f32, times `factor`. One block writes one row, and a quad one slice of it. Unless `order` is null,
// column c of the table is value order[c].
extern "C" __global__ void embed_quantized(
    const u8* table, const u32* order, const u32* tokens, u64 factor, float* output, u64 width, u64 stride) {
  const u32 row = tokens[blockIdx.x] % STRIP, owner = row % 8 * 4 + quad_lane(), slices = stride / SLICE;
  const u8* strip = table + tokens[blockIdx.x] / STRIP * strip_bytes(stride);
  for (u32 slice = threadIdx.x / 4; slice < slices; slice += blockDim.x / 4) {
    Expander expander;
    LeftFragment steps[2];
    expander.start_block(strip + slices * RECORD_BYTES + slice * SLICE / BLOCK * HEADER_BYTES, owner);
    expander.expand(strip + slice * RECORD_BYTES, owner, steps);
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
      const u32* words = steps[i / 4].words + i / 2 % 2 * 2;
      const u32 column = slice * SLICE + i / 2 * 8 + 2 * quad_lane() + i % 2;
      const float value = half_to_f32((row < 8 ? words[0] : words[1]) >> i % 2 * 16) * float_parameter(factor);
      if (column < width) output[blockIdx.x * stride + (order ? order[column] : column)] = value;
    }
  }
}
