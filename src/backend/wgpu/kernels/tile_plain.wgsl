// Multiplies the stages of `matmul_tiled.wgsl` without cooperative matrices. A thread has one quad's rows in two
// strips, and an eighth of the tokens.

const THREADS = 128u;
// The padding puts the rows that neighbouring threads read into different banks.
const STAGE_ROW = 64u + 4u;
const OWN_TOKENS = TOKENS / 8u;

// `xy` belongs to the thread's first strip, and `zw` to its second.
var<private> sums: array<vec4<f32>, OWN_TOKENS>;
var<private> totals: array<vec4<f32>, OWN_TOKENS>;

fn own_strip(thread: u32) -> u32 {
    return thread / 8u % 2u * 2u;
}

fn own_token(thread: u32, i: u32) -> u32 {
    return 8u * i + thread / 16u;
}

fn staged(row: u32, column: u32) -> vec4<f32> {
    return vec4<f32>(stage[stage_index(row, column)]);
}

fn multiply_stage(place: Place) {
    let row = 16u * own_strip(place.thread) + place.thread % 8u;
    for (var column = 0u; column < 64u; column += 4u) {
        let rows = mat4x4(
            staged(row, column),
            staged(row + 8u, column),
            staged(row + 16u, column),
            staged(row + 24u, column),
        );
        for (var i = 0u; i < OWN_TOKENS; i++) {
            let inputs = staged(FIRST_INPUT_ROW + own_token(place.thread, i), column);
            let first = accumulate(sums[i].xy, rows[0], rows[1], inputs);
            sums[i] = vec4(first, accumulate(sums[i].zw, rows[2], rows[3], inputs));
        }
    }
}

fn finish_part(place: Place) {
    for (var i = 0u; i < OWN_TOKENS; i++) {
        totals[i] += sums[i];
        sums[i] = vec4(0.0);
    }
}

fn store_totals(place: Place, tile: Tile) {
    let strip = 4u * place.group.y + own_strip(place.thread);
    for (var i = 0u; i < OWN_TOKENS; i++) {
        store_pair(tile, own_token(place.thread, i), strip, place.thread % 8u, totals[i].xy);
        store_pair(tile, own_token(place.thread, i), strip + 1u, place.thread % 8u, totals[i].zw);
    }
}
