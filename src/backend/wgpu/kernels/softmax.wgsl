// What attention and the merge of its partial results share. They must merge and normalise alike to the last bit.

// A partial result has the weighted sum of values, max_score and exp_sum.
const PARTIAL = HEAD_SIZE + 2u;
const MASKED = -1e30;

// The running state of an online softmax. Scores are multiplied by log2(e), so that powers of two can be used.
struct Softmax {
    max_score: f32,
    exp_sum: f32,
}

const EMPTY_SOFTMAX = Softmax(MASKED, 0.0);

// 2^gap for a gap of at most 0. It is exact at 0, 0 for what is masked, and NaN for NaN.
fn weight_of(gap: f32) -> f32 {
    let size = bitcast<u32>(gap) & 0x7fffffffu;
    let is_negligible = size > bitcast<u32>(100.0f) && size <= 0x7f800000u;
    return rounded(select(select(exp2(gap), 1.0, size == 0u), 0.0, is_negligible));
}

// Merges `next` into `total`, and returns the factors for the sums of values of each.
fn merge_softmax(total: ptr<function, Softmax>, next: Softmax) -> vec2<f32> {
    let max_score = max(total.max_score, next.max_score);
    let factors = vec2(weight_of(total.max_score - max_score), weight_of(next.max_score - max_score));
    *total = Softmax(max_score, fma(total.exp_sum, factors.x, next.exp_sum * factors.y));
    return factors;
}

fn merge_sums(total: vec4<f32>, next: vec4<f32>, factors: vec2<f32>) -> vec4<f32> {
    return fma(total, factors.xxxx, next * factors.y);
}

fn partial_start(partial: u32, kv_head: u32) -> u32 {
    return (partial * KV_HEADS + kv_head) * PARTIAL;
}

// Normalises, gates and stores four of a query's dimensions. `params.gates` is the first gate in `qkv`, or PADDING.
fn store_output(kv_head: u32, query: u32, dimension: u32, sums: vec4<f32>, exp_sum: f32) {
    let inverse = rounded(1.0 / exp_sum);
    for (var i = 0u; i < 4u; i++) {
        if HEAD_WIDTH == HEAD_SIZE || dimension + i < HEAD_WIDTH {
            let column = (kv_head * GROUP + query % GROUP) * HEAD_WIDTH + dimension + i;
            var value = rounded(sums[i] * inverse);
            if params.gates != PADDING {
                value *= sigmoid(qkv[params.gates + query / GROUP * params.gate_stride + column]);
            }
            output[query / GROUP * params.output_stride + column] = to_activation(value);
        }
    }
}
