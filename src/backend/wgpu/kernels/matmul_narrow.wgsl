// The matmul for few rows on cooperative matrices. It serves where those do not sum as `matvec.wgsl` does. Each of the
// first TEAMS subgroups multiplies two parts of the inputs.

// A stage has 32 inputs of every part: of the strip's rows, and then of the tokens.
const STAGE_ROW = 32u + 8u;
const FIRST_INPUT_ROW = PARTS * 16u;
const STAGE_ROWS = FIRST_INPUT_ROW + PARTS * TOKENS;
const ROW_MATRICES = 16u / MATRIX;
const TEAM_PARTS = PARTS / TEAMS;
// Sixteen threads stage a part, and each copies up to this many pieces of the inputs.
const COPIES = TOKENS / 4u;

// A thread's share of a stage.
struct Loaded {
    codes: Codes,
    inputs: array<vec4<u32>, COPIES>,
}

var<private> starts: array<u32, COPIES>;
var<private> sums: array<Sums, TEAM_PARTS * ROW_MATRICES>;

// `depth` counts from the start of each part.
fn has_inputs(part: u32, depth: u32) -> bool {
    return part * params.part_inputs + depth < part_end(part);
}

fn load_stage(thread: u32, tile: Tile, strip: u32, depth: u32) -> Loaded {
    var loaded: Loaded;
    if has_inputs(thread / 16u, depth) {
        let at = thread / 16u * params.part_inputs + depth;
        loaded.codes = load_step(strip, params.inputs, thread % 8u, at / 16u + thread / 8u % 2u);
        for (var copy = 0u; copy < COPIES; copy++) {
            if 4u * copy + thread / 4u % 4u < tile.rows {
                loaded.inputs[copy] = input[starts[copy] + at / 8u + thread % 4u];
            }
        }
    }
    return loaded;
}

fn store_stage(thread: u32, tile: Tile, loaded: Loaded) {
    stage_step(thread / 16u * 16u + thread % 8u, thread / 8u % 2u, loaded.codes);
    // The rows beyond the tile's hold anything, and what is computed from them is never stored.
    for (var copy = 0u; copy < COPIES; copy++) {
        let token = 4u * copy + thread / 4u % 4u;
        if token < tile.rows {
            let input_row = FIRST_INPUT_ROW + thread / 16u * TOKENS + token;
            stage_octet(input_row, thread % 4u * 8u, eight_halves(loaded.inputs[copy]));
        }
    }
}

fn multiply_stage(place: Place, tile: Tile, loaded: Loaded, depth: u32) {
    if has_inputs(place.thread / 16u, depth) {
        store_stage(place.thread, tile, loaded);
    }
    workgroupBarrier();
    for (var own = 0u; own < TEAM_PARTS; own++) {
        let part = place.subgroup * TEAM_PARTS + own;
        if !has_inputs(part, depth) {
            continue;
        }
        for (var column = 0u; column < 32u; column += MATRIX) {
            let inputs = coopLoad<Right>(&stage[stage_index(FIRST_INPUT_ROW + part * TOKENS, column)], STAGE_STRIDE);
            for (var i = 0u; i < ROW_MATRICES; i++) {
                let rows = coopLoadT<Left>(&stage[stage_index(16u * part + i * MATRIX, column)], STAGE_STRIDE);
                sums[own * ROW_MATRICES + i] = coopMultiplyAdd(rows, inputs, sums[own * ROW_MATRICES + i]);
            }
        }
    }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    opaque_zero = place.group.z;
    let tile = find_tile(place.group.x);
    if tile.rows == 0u {
        return;
    }
    for (var copy = 0u; copy < COPIES; copy++) {
        starts[copy] = input_start(tile, 4u * copy + place.thread / 4u % 4u);
    }
    let strip = strip_start(tile, place.group.y);
    // The loads run two stages ahead.
    var even = load_stage(place.thread, tile, strip, 0u);
    var odd = load_stage(place.thread, tile, strip, 32u);
    for (var depth = 0u; depth < params.part_inputs; depth += 64u) {
        let first = even;
        let second = odd;
        even = load_stage(place.thread, tile, strip, depth + 64u);
        odd = load_stage(place.thread, tile, strip, depth + 96u);
        multiply_stage(place, tile, first, depth);
        multiply_stage(place, tile, second, depth + 32u);
    }
    if place.subgroup < TEAMS {
        for (var i = 0u; i < TEAM_PARTS * ROW_MATRICES; i++) {
            let part = place.subgroup * TEAM_PARTS + i / ROW_MATRICES;
            coopStore(sums[i], &part_sums[part * TOKENS * 16u + i % ROW_MATRICES * MATRIX], 16u);
        }
    }
    add_parts_and_store(place, tile);
}
