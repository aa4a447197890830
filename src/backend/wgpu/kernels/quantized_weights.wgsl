// How kernels read quantised weights. `gpu/packing.rs` describes the layout, and the constants describe the `Scheme`.
//
// A thread reads a *step*: 16 columns of the rows `quad` and `quad` + 8 of a strip. That is half of what four
// neighbouring lanes of the layout hold, so the components of a `vec4<u32>` are those lanes. Places in `weights` count
// pieces of 16 bytes.

const LOW_BITS = select(select(2u, 4u, BITS >= 4u), 8u, BITS == 8u);
const HIGH_BITS = BITS - LOW_BITS;
const SLICE_GROUPS = select(1u, 2u, GROUP_SIZE < 32u);
// The bytes of a group's integer scale and offset.
const GROUP_BYTES = (SCALE_BITS + OFFSET_BITS + 7u) / 8u;
const RECORD_PIECES = 4u * BITS + SLICE_GROUPS * GROUP_BYTES;
const FLOATS = 1u + max(HAS_OFFSET, HAS_ZERO_POINT);
const HEADER_PIECES = FLOATS * FLOAT_BYTES;

// What a step needs, as it lies in memory. Only the first LOW_BITS / 2 pieces of `low` are used.
struct Codes {
    low: array<vec4<u32>, 4>,
    high: vec4<u32>,
    integers: u32,
    floats: vec4<u32>,
}

fn strip_pieces(inputs: u32) -> u32 {
    return inputs / 32u * RECORD_PIECES + div_ceil(inputs, BLOCK) * HEADER_PIECES;
}

fn load_word(piece: u32, word: u32) -> u32 {
    return weights[piece + word / 4u][word % 4u];
}

// Item `index` of an array whose items have 4, 8 or 16 bytes.
fn load_item(piece: u32, index: u32, bytes: u32) -> vec4<u32> {
    if bytes == 16u {
        return weights[piece + index];
    }
    let word = index * (bytes / 4u);
    return vec4(load_word(piece, word), load_word(piece, word + bytes / 8u), 0u, 0u);
}

fn load_step(strip: u32, inputs: u32, quad: u32, step: u32) -> Codes {
    let record = strip + step / 2u * RECORD_PIECES;
    var codes: Codes;
    for (var piece = 0u; piece < LOW_BITS / 2u; piece++) {
        codes.low[piece] = weights[record + quad * (LOW_BITS / 2u) + piece];
    }
    if HIGH_BITS > 0u {
        codes.high = load_item(record + 4u * LOW_BITS, quad, 8u * HIGH_BITS);
    }
    if GROUP_BYTES > 0u {
        let byte = quad * 2u * SLICE_GROUPS * GROUP_BYTES;
        codes.integers = load_word(record + 4u * BITS, byte / 4u) >> (byte % 4u * 8u);
    }
    let header = strip + inputs / 32u * RECORD_PIECES + 16u * step / BLOCK * HEADER_PIECES;
    codes.floats = load_item(header, quad, 2u * FLOATS * FLOAT_BYTES);
    return codes;
}

fn block_float(codes: Codes, index: u32) -> f32 {
    if FLOAT_BYTES == 4u {
        return bitcast<f32>(codes.floats[index]);
    }
    let bits = codes.floats[index / 2u] >> (index % 2u * 16u);
    return select(f32(bitcast<vec2<f16>>(bits).x), bitcast<f32>(bits << 16u), FLOAT_IS_BF16 == 1u);
}

// The weights of a group are scale * (code - zero) + offset.
struct Affine {
    scale: f32,
    zero: f32,
    offset: f32,
}

fn group_affine(codes: Codes, step: u32, row: u32) -> Affine {
    let integers = codes.integers >> ((row * SLICE_GROUPS + step % SLICE_GROUPS) * 8u * GROUP_BYTES);
    var scale = block_float(codes, row * FLOATS);
    if SCALE_BITS > 0u {
        scale *= f32(i32(integers & ((1u << SCALE_BITS) - 1u)) - i32(SCALE_ZERO));
    }
    if FLOATS == 1u {
        return Affine(scale, f32(CODE_ZERO), 0.0);
    }
    var second = block_float(codes, row * FLOATS + 1u);
    if HAS_ZERO_POINT == 1u {
        return Affine(scale, second, 0.0);
    }
    if OFFSET_BITS > 0u {
        second *= f32((integers >> (4u * GROUP_BYTES)) & ((1u << OFFSET_BITS) - 1u));
    }
    // With codes centred on zero, rounding the scale and the offset to f16 changes the weights least.
    let middle = f32(1u << (BITS - 1u));
    return Affine(scale, middle, fma(middle, scale, second));
}

// Word `word` of each lane's bits in the low plane.
fn low_words(codes: Codes, word: u32) -> vec4<u32> {
    let low = codes.low;
    if LOW_BITS == 2u {
        return low[0];
    }
    if LOW_BITS == 4u {
        return select(vec4(low[0].xz, low[1].xz), vec4(low[0].yw, low[1].yw), word == 1u);
    }
    let is_late = word >= 2u;
    let first = select(vec4(low[0].xy, low[1].xy), vec4(low[0].zw, low[1].zw), is_late);
    let second = select(vec4(low[2].xy, low[3].xy), vec4(low[2].zw, low[3].zw), is_late);
    return select(vec4(first.xz, second.xz), vec4(first.yw, second.yw), word % 2u == 1u);
}

// Each lane's pair `pair` of the slice, with a code in each half of its word.
fn code_pairs(codes: Codes, pair: u32) -> vec4<u32> {
    const WORD_PAIRS = 16u / LOW_BITS;
    let words = low_words(codes, pair / WORD_PAIRS) >> vec4(pair % WORD_PAIRS * LOW_BITS);
    let low = words & vec4(((1u << LOW_BITS) - 1u) * 0x10001u);
    if HIGH_BITS == 0u {
        return low;
    }
    var high = codes.high;
    if HIGH_BITS == 1u {
        // A lane has one byte for its first codes, and one for its second.
        let lanes = high.xxyy >> vec4(0u, 16u, 0u, 16u);
        high = (lanes & vec4(0xffu)) | ((lanes & vec4(0xff00u)) << vec4(8u));
    }
    return low | (((high >> vec4(pair * HIGH_BITS)) & vec4(((1u << HIGH_BITS) - 1u) * 0x10001u)) << vec4(LOW_BITS));
}

// The codebook's bytes for the low four bits of each word.
fn look_up(codes: vec4<u32>) -> vec4<u32> {
    let is_odd_word = (codes & vec4(4u)) != vec4(0u);
    let early = select(vec4(CODEBOOK_0), vec4(CODEBOOK_1), is_odd_word);
    let late = select(vec4(CODEBOOK_2), vec4(CODEBOOK_3), is_odd_word);
    let words = select(early, late, (codes & vec4(8u)) != vec4(0u));
    return (words >> ((codes & vec4(3u)) * 8u)) & vec4(0xffu);
}

// Octet `octet` of a step has the step's columns from `octet` / 2 * 8 on, in the lower row if `octet` is odd.
fn expand(codes: Codes, step: u32, octet: u32) -> Eight {
    let group = group_affine(codes, step, octet % 2u);
    var pairs = code_pairs(codes, step % 2u * 4u + octet);
    if IS_FP8 == 1u {
        // With one more bit in its exponent, an FP8 number is an f16 that is 256 times too small.
        let small = eight_halves(((pairs & vec4(0x800080u)) << vec4(8u)) | ((pairs & vec4(0x7f007fu)) << vec4(7u)));
        let scale = f16(256.0 * group.scale);
        return Eight(small.low * scale, small.high * scale);
    }
    if HAS_CODEBOOK == 1u {
        pairs = look_up(pairs) | (look_up(pairs >> vec4(16u)) << vec4(16u));
    }
    // A code in the mantissa of 1024 gives exactly 1024 + code.
    let shifted = eight_halves(pairs | vec4(0x64006400u));
    let zero = f16(1024.0 + group.zero);
    let scale = vec4(f16(group.scale));
    let offset = vec4(f16(group.offset));
    return Eight(fma(shifted.low - zero, scale, offset), fma(shifted.high - zero, scale, offset));
}
