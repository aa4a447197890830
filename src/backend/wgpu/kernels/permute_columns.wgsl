// Puts a row's values into the order of a matrix's columns. A workgroup writes one row of the output.

struct Params {
    orders: u32,
    width: u32,
    stride: u32,
    // For experts, and otherwise PADDING: the number of rows that are not padding. The output then has a row for each
    // assignment, `fan_out` of which share a row of the input, and each expert has an order of its own.
    tokens: u32,
    top_k: u32,
    fan_out: u32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> input: array<f16>;
@group(1) @binding(0) var<storage> orders: array<u32>;
@group(2) @binding(0) var<storage> data: array<u32>;
@group(3) @binding(0) var<storage> assignments: array<Assignment>;
@group(4) @binding(0) var<storage, read_write> output: array<f16>;

const THREADS = 256u;

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let row = place.group.x;
    var order = params.orders;
    if params.tokens != PADDING {
        if row >= data[params.tokens] * params.top_k {
            return;
        }
        order += assignments[row].expert * params.width;
    }
    for (var at = place.thread; at < params.width; at += THREADS) {
        output[row * params.stride + at] = input[row / params.fan_out * params.stride + orders[order + at]];
    }
}
