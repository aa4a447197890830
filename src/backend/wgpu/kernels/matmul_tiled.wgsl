// The matmul for many rows. A workgroup stages 64 inputs of four strips and of TOKENS tokens in workgroup memory, so it
// expands each weight once. It takes the parts in turn. `tile_plain.wgsl` or `tile_cooperative.wgsl` multiplies a
// stage.

// A stage has the rows of the strips, and then the tokens.
const FIRST_INPUT_ROW = 64u;
const STAGE_ROWS = FIRST_INPUT_ROW + TOKENS;
// A thread for each of the four steps of each quad.
const WEIGHT_THREADS = 128u;
const TOKENS_AT_ONCE = THREADS / 8u;
const COPIES = TOKENS / TOKENS_AT_ONCE;

// A thread's share of a stage.
struct Loaded {
    codes: Codes,
    inputs: array<vec4<u32>, COPIES>,
}

var<private> starts: array<u32, COPIES>;

fn load_stage(thread: u32, strip: u32, at: u32) -> Loaded {
    var loaded: Loaded;
    if thread < WEIGHT_THREADS {
        loaded.codes = load_step(strip, params.inputs, thread % 8u, at / 16u + thread / 8u % 4u);
    }
    for (var copy = 0u; copy < COPIES; copy++) {
        loaded.inputs[copy] = input[starts[copy] + at / 8u + thread % 8u];
    }
    return loaded;
}

fn store_stage(thread: u32, loaded: Loaded) {
    if thread < WEIGHT_THREADS {
        stage_step(thread / 32u * 16u + thread % 8u, thread / 8u % 4u, loaded.codes);
    }
    for (var copy = 0u; copy < COPIES; copy++) {
        let token = copy * TOKENS_AT_ONCE + thread / 8u;
        stage_octet(FIRST_INPUT_ROW + token, thread % 8u * 8u, eight_halves(loaded.inputs[copy]));
    }
}

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    opaque_zero = place.group.z;
    let tile = find_tile(place.group.x);
    if tile.rows == 0u {
        return;
    }
    for (var copy = 0u; copy < COPIES; copy++) {
        starts[copy] = input_start(tile, copy * TOKENS_AT_ONCE + place.thread / 8u);
    }
    let strip = strip_start(tile, 4u * place.group.y + place.thread / 32u);
    var loaded = load_stage(place.thread, strip, 0u);
    for (var part = 0u; part < params.parts; part++) {
        for (var at = part * params.part_inputs; at < part_end(part); at += 64u) {
            store_stage(place.thread, loaded);
            workgroupBarrier();
            // The next stage is on its way while this one is multiplied.
            loaded = load_stage(place.thread, strip, min(at + 64u, params.inputs - 64u));
            multiply_stage(place);
            workgroupBarrier();
        }
        finish_part(place);
    }
    store_totals(place, tile);
}
