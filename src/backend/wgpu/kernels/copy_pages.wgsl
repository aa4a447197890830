// Copies pages of one layer. A thread handles the same piece of every page, so the copies take effect in order.

struct Params {
    // The header of the list of (from, to) pairs, and the place from which its offset counts.
    header: u32,
    lists: u32,
    // The pieces of 16 bytes in a page.
    pieces: u32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> data: array<u32>;
@group(1) @binding(0) var<storage, read_write> cache: array<vec4<u32>>;

@compute @workgroup_size(ROW_THREADS)
fn main(place: Place) {
    let piece = place.group.x * ROW_THREADS + place.thread;
    if piece >= params.pieces {
        return;
    }
    for (var copy = 0u; copy < data[params.header + 1u]; copy++) {
        let pair = params.lists + data[params.header] + 2u * copy;
        cache[data[pair + 1u] * params.pieces + piece] = cache[data[pair] * params.pieces + piece];
    }
}
