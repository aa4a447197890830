// Fused residual add and RMSNorm. A workgroup handles one row, and a thread four values at a time. A norm is its
// weight, padded to the rows' stride, followed by its epsilon.

struct Params {
    width: u32,
    stride: u32,
    // The residual first gets update_scale * update_norm(update), or whichever of them there are.
    has_update: u32,
    has_update_norm: u32,
    update_scale: f32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> update: array<vec4<f32>>;
@group(1) @binding(0) var<storage> update_norm: array<vec4<f32>>;
@group(2) @binding(0) var<storage> norm: array<vec4<f32>>;
@group(3) @binding(0) var<storage, read_write> residual: array<vec4<f32>>;
@group(4) @binding(0) var<storage, read_write> output: array<vec4<f16>>;

const THREADS = 256u;

// Sets the values beyond the row's width to 0, whatever they are.
fn within_row(at: u32, values: vec4<f32>) -> vec4<f32> {
    let is_inside = 4u * at + vec4(0u, 1u, 2u, 3u) < vec4(params.width);
    return bitcast<vec4<f32>>(select(vec4(0u), bitcast<vec4<u32>>(values), is_inside));
}

fn inverse_rms(place: Place, squares: f32, epsilon: f32) -> f32 {
    return inverseSqrt(workgroup_sum(place, squares) / f32(params.width) + epsilon);
}

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let stride = params.stride / 4u;
    let row = place.group.x * stride;
    let count = div_ceil(params.width, 4u);
    var factor = params.update_scale;
    if params.has_update_norm == 1u {
        var squares = 0.0;
        for (var at = place.thread; at < count; at += THREADS) {
            let term = within_row(at, update[row + at]);
            squares += dot(term, term);
        }
        factor *= inverse_rms(place, squares, update_norm[stride].x);
    }
    var squares = 0.0;
    for (var at = place.thread; at < count; at += THREADS) {
        var sum = residual[row + at];
        if params.has_update == 1u {
            var weight = vec4(factor);
            if params.has_update_norm == 1u {
                weight *= update_norm[at];
            }
            sum = fma(update[row + at], weight, sum);
            residual[row + at] = sum;
        }
        sum = within_row(at, sum);
        squares += dot(sum, sum);
    }
    let scale = inverse_rms(place, squares, norm[stride].x);
    for (var at = place.thread; at < count; at += THREADS) {
        // The padding stays 0 even if the scale is NaN, since later steps multiply it too.
        let four = within_row(at, residual[row + at] * scale * norm[at]);
        output[row + at] =
            vec4(to_activation(four.x), to_activation(four.y), to_activation(four.z), to_activation(four.w));
    }
}
