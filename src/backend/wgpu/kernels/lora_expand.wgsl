// Multiplies the result of shrink by an adapter's B, and adds it to a matmul's sums. A thread has one output of one
// part, and the grid is (tiles, workgroups of outputs).

struct Params {
    // The header of the list of tiles, and the place from which its offset counts.
    header: u32,
    lists: u32,
    slot_words: u32,
    rank_stride: u32,
    // The end of each part in the outputs of all parts side by side.
    end0: u32,
    end1: u32,
    end2: u32,
    end3: u32,
    // For a gated matrix, a row of sums has `run` gate values, then `run` up values, and so on.
    run: u32,
    stride: u32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> data: array<u32>;
@group(1) @binding(0) var<storage> slots: array<u32>;
@group(2) @binding(0) var<storage> shrunk: array<vec2<f32>>;
@group(3) @binding(0) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    opaque_zero = place.group.z;
    let at = place.group.y * THREADS + place.thread;
    if at >= params.end3 {
        return;
    }
    let part = u32(at >= params.end0) + u32(at >= params.end1) + u32(at >= params.end2);
    let own = at - vec4(0u, params.end0, params.end1, params.end2)[part];
    var column = at;
    if params.run != PADDING {
        column = (own / params.run + part) * params.run + own;
    }
    for (var number = place.group.x; number < data[params.header + 1u]; number += place.groups.x) {
        let tile = read_tile(number, part);
        if tile.rank == 0u {
            continue;
        }
        let lines = div_ceil(tile.rank, 2u);
        var sums = array<f32, ROWS>();
        for (var line = 0u; line < lines; line++) {
            let pair = slots[tile.b + (own / LANES * lines + line) * LANES + own % LANES];
            for (var row = 0u; row < ROWS; row++) {
                if row < tile.rows {
                    let values = shrunk[((tile.first_row + row) * PARTS + part) * (params.rank_stride / 2u) + line];
                    sums[row] = add_pair(sums[row], pair, values);
                }
            }
        }
        for (var row = 0u; row < ROWS; row++) {
            if row < tile.rows {
                output[(tile.first_row + row) * params.stride + column] += rounded(sums[row]);
            }
        }
    }
}
