// The activation of a gated MLP, where the matmul has not applied it. The grid is (rows, workgroups in a row).

struct Params {
    width: u32,
    // An input row has `run` gate values, then `run` up values, and so on.
    run: u32,
    input_stride: u32,
    output_stride: u32,
    is_gelu: u32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> input: array<f32>;
@group(1) @binding(0) var<storage, read_write> output: array<f16>;

@compute @workgroup_size(ROW_THREADS)
fn main(place: Place) {
    let at = place.group.y * ROW_THREADS + place.thread;
    if at < params.width {
        let gate = place.group.x * params.input_stride + at / params.run * params.run + at;
        let value = gated_activation(input[gate], input[gate + params.run], params.is_gelu == 1u);
        output[place.group.x * params.output_stride + at] = to_activation(value);
    }
}
