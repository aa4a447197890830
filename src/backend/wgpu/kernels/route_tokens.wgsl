// Chooses and weighs each token's experts, as `ExpertsShape::route` does. A workgroup handles one token.

struct Params {
    // The number of rows that are not padding.
    tokens: u32,
    logit_count: u32,
    experts: u32,
    top_k: u32,
    renormalize: u32,
    // This layer's part of the first token's record, or PADDING.
    routes: u32,
    routes_stride: u32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> data: array<u32>;
@group(1) @binding(0) var<storage> logits: array<f32>;
@group(2) @binding(0) var<storage, read_write> assignments: array<Assignment>;
@group(3) @binding(0) var<storage, read_write> routes: array<u32>;

const THREADS = 256u;

var<workgroup> keys: array<u32, MAX_EXPERTS>;
var<workgroup> chosen: array<u32, THREADS>;

// A key that is larger for a better expert. A NaN is best, and both zeros are equal.
fn expert_key(logit: f32) -> u32 {
    let magnitude = bitcast<u32>(logit) & 0x7fffffffu;
    return select(select(sort_key(logit), 0x80000000u, magnitude == 0u), 0xffffffffu, magnitude > 0x7f800000u);
}

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let token = place.group.x;
    if token >= data[params.tokens] {
        return;
    }
    let row = token * params.logit_count;
    for (var expert = place.thread; expert < params.experts; expert += THREADS) {
        keys[expert] = expert_key(logits[row + expert]);
    }
    workgroupBarrier();
    // An expert's rank is the number of better ones. Of two equal ones the first is better, so all ranks differ.
    for (var expert = place.thread; expert < params.experts; expert += THREADS) {
        let own = keys[expert];
        var rank = 0u;
        for (var other = 0u; other < params.experts && rank < params.top_k; other++) {
            rank += u32(keys[other] > own || (keys[other] == own && other < expert));
        }
        if rank < params.top_k {
            chosen[rank] = expert;
        }
    }
    workgroupBarrier();
    let max_logit = logits[row + chosen[0]];
    let has_rank = place.thread < params.top_k;
    let own = chosen[min(place.thread, params.top_k - 1u)];
    let weight = exp(logits[row + own] - max_logit);
    var terms = select(0.0, weight, has_rank && params.renormalize == 1u);
    if params.renormalize == 0u {
        for (var expert = place.thread; expert < params.experts; expert += THREADS) {
            terms += exp(logits[row + expert] - max_logit);
        }
    }
    let sum = workgroup_sum(place, terms);
    if has_rank {
        assignments[token * params.top_k + place.thread] = Assignment(own, weight / sum);
        if params.routes != PADDING {
            routes[params.routes + token * params.routes_stride + place.thread] = own;
        }
    }
}
