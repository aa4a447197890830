// Gathers rows. A workgroup writes one row of the output.

struct Params {
    rows: u32,
    // The pieces of 16 bytes in a row of the input.
    pieces: u32,
    // Whether 16-bit activations become f32.
    widens: u32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> input: array<vec4<u32>>;
@group(1) @binding(0) var<storage> data: array<u32>;
@group(2) @binding(0) var<storage, read_write> output: array<vec4<u32>>;

const THREADS = 128u;

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let source = data[params.rows + place.group.x] * params.pieces;
    for (var piece = place.thread; piece < params.pieces; piece += THREADS) {
        let at = place.group.x * params.pieces + piece;
        if params.widens == 0u {
            output[at] = input[source + piece];
        } else {
            let values = eight_halves(input[source + piece]);
            output[2u * at] = bitcast<vec4<u32>>(vec4<f32>(values.low) * ACTIVATION_SCALE);
            output[2u * at + 1u] = bitcast<vec4<u32>>(vec4<f32>(values.high) * ACTIVATION_SCALE);
        }
    }
}
