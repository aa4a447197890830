// Merges each query's partial results from split-KV, and normalises them. A workgroup handles one query at a time, and
// a thread four of its dimensions. The grid is (KV heads, any number of workgroups).

struct Params {
    // The header of the list of merges, and the place from which its offset counts.
    header: u32,
    lists: u32,
    gates: u32,
    gate_stride: u32,
    output_stride: u32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> data: array<u32>;
@group(1) @binding(0) var<storage> partials: array<f32>;
@group(2) @binding(0) var<storage> qkv: array<f32>;
@group(3) @binding(0) var<storage, read_write> output: array<f16>;

// The loads of this many partial results are all in flight before the first is used.
const BATCH = 8u;

@compute @workgroup_size(HEAD_SIZE / 4u)
fn main(place: Place) {
    opaque_zero = place.group.z;
    let dimension = 4u * place.thread;
    for (var index = place.group.y; index < data[params.header + 1u]; index += place.groups.y) {
        // The fields of `Merge` in `gpu/attention_jobs.rs`.
        let at = params.lists + data[params.header] + 4u * index;
        let query = data[at];
        let partial = data[at + 1u];
        let stride = data[at + 2u];
        let count = data[at + 3u];
        var total = EMPTY_SOFTMAX;
        var sums = vec4(0.0);
        for (var first = 0u; first < count; first += BATCH) {
            var next_sums: array<vec4<f32>, BATCH>;
            var next: array<Softmax, BATCH>;
            for (var i = 0u; i < BATCH; i++) {
                let start = partial_start(partial + min(first + i, count - 1u) * stride, place.group.x);
                let own = start + dimension;
                next_sums[i] = vec4(partials[own], partials[own + 1u], partials[own + 2u], partials[own + 3u]);
                next[i] = Softmax(partials[start + HEAD_SIZE], partials[start + HEAD_SIZE + 1u]);
            }
            for (var i = 0u; i < BATCH; i++) {
                if first + i < count {
                    sums = merge_sums(sums, next_sums[i], merge_softmax(&total, next[i]));
                }
            }
        }
        store_output(place.group.x, query, dimension, sums, total.exp_sum);
    }
}
