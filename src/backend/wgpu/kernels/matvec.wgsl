// The matmul for few rows, which waits for memory. A thread streams two rows of weights through one part of the inputs,
// expands them in registers, and uses them for all of the tile's tokens.

const THREADS = 8u * PARTS;

var<private> starts: array<u32, TOKENS>;
var<private> sums: array<vec2<f32>, TOKENS>;

// Widens weights that have really been rounded to f16, as those in a stage are. A compiler may otherwise skip that.
fn widen(weights: vec4<f16>) -> vec4<f32> {
    return vec4<f32>(four_halves(vec2(bitcast<u32>(weights.xy), bitcast<u32>(weights.zw)) | vec2(opaque_zero)));
}

fn multiply_octets(upper: Eight, lower: Eight, piece: u32) {
    let low = mat2x4(widen(upper.low), widen(lower.low));
    let high = mat2x4(widen(upper.high), widen(lower.high));
    for (var token = 0u; token < TOKENS; token++) {
        let inputs = eight_halves(input[starts[token] + piece]);
        // Beside cooperative matrices, the eight products must be added as those add them.
        var sum = select(sums[token], vec2(0.0), SUMS_OCTETS == 1u);
        sum = accumulate(sum, low[0], low[1], vec4<f32>(inputs.low));
        sum = accumulate(sum, high[0], high[1], vec4<f32>(inputs.high));
        sums[token] = select(sum, sums[token] + sum, SUMS_OCTETS == 1u);
    }
}

fn multiply_step(codes: Codes, step: u32) {
    multiply_octets(expand(codes, step, 0u), expand(codes, step, 1u), 2u * step);
    multiply_octets(expand(codes, step, 2u), expand(codes, step, 3u), 2u * step + 1u);
}

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    opaque_zero = place.group.z;
    let tile = find_tile(place.group.x);
    if tile.rows == 0u {
        return;
    }
    for (var token = 0u; token < TOKENS; token++) {
        starts[token] = input_start(tile, token);
    }
    let part = place.thread / 8u;
    let quad = place.thread % 8u;
    let strip = strip_start(tile, place.group.y);
    for (var unit = part * params.part_inputs / 64u; unit < part_end(part) / 64u; unit++) {
        // The loads of 64 inputs are all in flight before the first is used.
        let step = unit << 2u;
        let first = load_step(strip, params.inputs, quad, step);
        let second = load_step(strip, params.inputs, quad, step | 1u);
        let third = load_step(strip, params.inputs, quad, step | 2u);
        let fourth = load_step(strip, params.inputs, quad, step | 3u);
        multiply_step(first, step);
        multiply_step(second, step | 1u);
        multiply_step(third, step | 2u);
        multiply_step(fourth, step | 3u);
    }
    for (var token = 0u; token < TOKENS; token++) {
        let at = (part * TOKENS + token) * 16u + quad;
        part_sums[at] = sums[token].x;
        part_sums[at + 8u] = sums[token].y;
    }
    add_parts_and_store(place, tile);
}
