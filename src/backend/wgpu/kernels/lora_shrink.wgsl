// Multiplies the input by an adapter's A, and scales the result. The grid is (tiles, parts * panels of A).

struct Params {
    // The header of the list of tiles, and the place from which its offset counts.
    header: u32,
    lists: u32,
    slot_words: u32,
    rank_stride: u32,
    width: u32,
    stride: u32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> data: array<u32>;
@group(1) @binding(0) var<storage> slots: array<u32>;
@group(2) @binding(0) var<storage> input: array<vec2<f16>>;
@group(3) @binding(0) var<storage, read_write> shrunk: array<f32>;

// The threads that sum one row of A, each over every 16th line.
const SLICES = THREADS / LANES;

var<workgroup> partials: array<array<f32, THREADS>, ROWS>;

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    opaque_zero = place.group.z;
    let panels = params.rank_stride / LANES;
    let part = place.group.y / panels;
    let panel = place.group.y % panels;
    let lines = div_ceil(params.width, 2u);
    let column = place.thread % LANES;
    let slice = place.thread / LANES;
    for (var number = place.group.x; number < data[params.header + 1u]; number += place.groups.x) {
        let tile = read_tile(number, part);
        if panel * LANES >= tile.rank {
            continue;
        }
        var sums = array<f32, ROWS>();
        for (var line = slice; line < lines; line += SLICES) {
            let pair = slots[tile.a + (panel * lines + line) * LANES + column];
            for (var row = 0u; row < ROWS; row++) {
                if row < tile.rows {
                    let values = vec2<f32>(input[(tile.first_row + row) * (params.stride / 2u) + line]);
                    sums[row] = add_pair(sums[row], pair, values);
                }
            }
        }
        for (var row = 0u; row < ROWS; row++) {
            partials[row][place.thread] = sums[row];
        }
        workgroupBarrier();
        // The threads of each of the first slices now finish one row.
        if slice < tile.rows {
            var sum = 0.0;
            for (var other = 0u; other < SLICES; other++) {
                sum = rounded(sum + partials[slice][other * LANES + column]);
            }
            let at = ((tile.first_row + slice) * PARTS + part) * params.rank_stride + panel * LANES + column;
            shrunk[at] = sum * (tile.scale * ACTIVATION_SCALE);
        }
        workgroupBarrier();
    }
}
