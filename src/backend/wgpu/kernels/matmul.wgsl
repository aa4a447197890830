// What the kernels for output = input x transpose(weights) share, for dense layers and for experts. The grid is (tiles
// of TOKENS rows, tiles of strips).
//
// All of them sum in one order. The inputs are divided into up to PARTS parts, at places that depend only on the
// matrix. A part is summed from its first input to its last, and the parts' sums are added from first to last. Both
// factors are f16, so a product is exact in f32. `subgroupAdd` has an order of its own, and so has no place here.

struct Params {
    rows: u32,
    inputs: u32,
    // Every part but the last has this many inputs, which is a multiple of 64.
    part_inputs: u32,
    parts: u32,
    // In pieces.
    matrix: u32,
    // One f32 in `weights` for each of their rows, or PADDING.
    bias: u32,
    epilogue: u32,
    first_column: u32,
    outputs: u32,
    output_stride: u32,
    // For experts, and otherwise PADDING: a word in `weights` for each expert, with the pieces from `matrix` to its
    // weights. If that word is PADDING, another dispatch multiplies them.
    offsets: u32,
    // The output has a row for each assignment, and this many consecutive assignments share a row of the input.
    fan_out: u32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> input: array<vec4<u32>>;
@group(1) @binding(0) var<storage> weights: array<vec4<u32>>;
@group(2) @binding(0) var<storage> sorted: array<u32>;
@group(3) @binding(0) var<storage> tiles: array<ExpertTile>;
@group(4) @binding(0) var<storage> tile_count: u32;
@group(5) @binding(0) var<storage, read_write> plain_output: array<f32>;
@group(6) @binding(0) var<storage, read_write> gated_output: array<f16>;

// With any epilogue but PLAIN, a strip has eight rows of the gate and then eight of the up projection.
const PLAIN = 0u;
const GELU_GATED = 2u;

// A workgroup's rows, which for experts are a range of `sorted`. It has none if there is nothing to do.
struct Tile {
    first_row: u32,
    rows: u32,
    matrix: u32,
}

fn weight_word(at: u32) -> u32 {
    return weights[at / 4u][at % 4u];
}

fn find_tile(index: u32) -> Tile {
    if params.offsets == PADDING {
        return Tile(index * TOKENS, min(TOKENS, params.rows - index * TOKENS), params.matrix);
    }
    if index >= tile_count {
        return Tile();
    }
    let tile = tiles[index];
    let offset = weight_word(params.offsets + tile.expert);
    return Tile(tile.first, select(tile.rows, 0u, offset == PADDING), params.matrix + offset);
}

// A token beyond the tile's rows repeats the last of them.
fn output_row(tile: Tile, token: u32) -> u32 {
    let row = tile.first_row + min(token, tile.rows - 1u);
    if params.offsets == PADDING {
        return row;
    }
    return sorted[row];
}

// The first piece of a token's input.
fn input_start(tile: Tile, token: u32) -> u32 {
    return output_row(tile, token) / params.fan_out * (params.inputs / 8u);
}

// The first piece of a strip. A strip beyond the matrix repeats the last one.
fn strip_start(tile: Tile, strip: u32) -> u32 {
    let strips = div_ceil(params.outputs, select(8u, 16u, params.epilogue == PLAIN));
    return tile.matrix + min(strip, strips - 1u) * strip_pieces(params.inputs);
}

fn part_end(part: u32) -> u32 {
    return min((part + 1u) * params.part_inputs, params.inputs);
}

// Applies the epilogue to a token's sums with the rows `quad` and `quad` + 8 of a strip, and stores what exists of it.
fn store_pair(tile: Tile, token: u32, strip: u32, quad: u32, sums: vec2<f32>) {
    let weight_row = 16u * strip + quad;
    let column = select(8u * strip + quad, weight_row, params.epilogue == PLAIN);
    if token >= tile.rows || column >= params.outputs {
        return;
    }
    var values = sums * ACTIVATION_SCALE;
    if params.bias != PADDING {
        let at = params.bias + weight_row;
        values += bitcast<vec2<f32>>(vec2(weight_word(at), weight_word(at + 8u)));
    }
    values = vec2(rounded(values.x), rounded(values.y));
    let at = output_row(tile, token) * params.output_stride + params.first_column + column;
    if params.epilogue != PLAIN {
        gated_output[at] = to_activation(gated_activation(values.x, values.y, params.epilogue == GELU_GATED));
        return;
    }
    plain_output[at] = values.x;
    if column + 8u < params.outputs {
        plain_output[at + 8u] = values.y;
    }
}

// Adds four products to the sums of two rows, one by one.
fn accumulate(sums: vec2<f32>, upper: vec4<f32>, lower: vec4<f32>, inputs: vec4<f32>) -> vec2<f32> {
    let first = fma(vec2(upper.x, lower.x), inputs.xx, sums);
    let second = fma(vec2(upper.y, lower.y), inputs.yy, first);
    let third = fma(vec2(upper.z, lower.z), inputs.zz, second);
    return fma(vec2(upper.w, lower.w), inputs.ww, third);
}
