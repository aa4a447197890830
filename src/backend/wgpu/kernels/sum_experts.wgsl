// Sums each token's weighted results, best expert first, and then adds the shared expert's. The grid is (rows,
// workgroups in a row), and a thread has four values.

struct Params {
    // The number of rows that are not padding.
    tokens: u32,
    top_k: u32,
    // The shared expert's gate is the last of a token's logits.
    has_shared: u32,
    logit_count: u32,
    stride: u32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> data: array<u32>;
@group(1) @binding(0) var<storage> assignments: array<Assignment>;
@group(2) @binding(0) var<storage> results: array<vec4<f32>>;
@group(3) @binding(0) var<storage> shared_results: array<vec4<f32>>;
@group(4) @binding(0) var<storage> logits: array<f32>;
@group(5) @binding(0) var<storage, read_write> output: array<vec4<f32>>;

@compute @workgroup_size(ROW_THREADS)
fn main(place: Place) {
    let token = place.group.x;
    let at = place.group.y * ROW_THREADS + place.thread;
    let fours = params.stride / 4u;
    if token >= data[params.tokens] || at >= fours {
        return;
    }
    var sum = vec4(0.0);
    for (var index = token * params.top_k; index < (token + 1u) * params.top_k; index++) {
        sum = fma(vec4(assignments[index].weight), results[index * fours + at], sum);
    }
    if params.has_shared == 1u {
        let gate = sigmoid(logits[(token + 1u) * params.logit_count - 1u]);
        sum = fma(vec4(gate), shared_results[token * fours + at], sum);
    }
    output[token * fours + at] = sum;
}
