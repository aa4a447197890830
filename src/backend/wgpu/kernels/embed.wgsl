// Gathers rows of a table as f32, times `factor`. A workgroup writes one row, and a thread one step of it at a time.

struct Params {
    // In pieces.
    table: u32,
    // This part of the table has `rows` rows from `first_row` on. Other dispatches write the other tokens.
    first_row: u32,
    rows: u32,
    // Unless this is PADDING, column c of the table is value order[c].
    order: u32,
    tokens: u32,
    factor: f32,
    width: u32,
    stride: u32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> weights: array<vec4<u32>>;
@group(1) @binding(0) var<storage> data: array<u32>;
@group(2) @binding(0) var<storage, read_write> output: array<f32>;

const THREADS = 64u;

fn store_four(row: u32, first: u32, values: vec4<f16>) {
    for (var column = first; column < min(first + 4u, params.width); column++) {
        var place = column;
        if params.order != PADDING {
            place = weights[(params.order + column) / 4u][column % 4u];
        }
        output[row * params.stride + place] = f32(values[column - first]) * params.factor;
    }
}

fn store_octet(row: u32, first: u32, values: Eight) {
    store_four(row, first, values.low);
    store_four(row, first + 4u, values.high);
}

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let row = data[params.tokens + place.group.x] - params.first_row;
    if row >= params.rows {
        return;
    }
    let strip = params.table + row / 16u * strip_pieces(params.stride);
    for (var step = place.thread; step < params.stride / 16u; step += THREADS) {
        let codes = load_step(strip, params.stride, row % 8u, step);
        if row % 16u < 8u {
            store_octet(place.group.x, 16u * step, expand(codes, step, 0u));
            store_octet(place.group.x, 16u * step + 8u, expand(codes, step, 2u));
        } else {
            store_octet(place.group.x, 16u * step, expand(codes, step, 1u));
            store_octet(place.group.x, 16u * step + 8u, expand(codes, step, 3u));
        }
    }
}
