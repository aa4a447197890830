// Multiplies the input by the f32 router. A subgroup computes one logit for ROUTER_ROWS rows, each in the same order.
// The grid is (groups of rows, groups of ROUTER_LOGITS logits).

struct Params {
    // The number of rows that are not padding.
    tokens: u32,
    logit_count: u32,
    stride: u32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> data: array<u32>;
@group(1) @binding(0) var<storage> input: array<vec4<f16>>;
@group(2) @binding(0) var<storage> router: array<vec4<f32>>;
@group(3) @binding(0) var<storage, read_write> logits: array<f32>;

@compute @workgroup_size(128)
fn main(place: Place) {
    let first_row = place.group.x * ROUTER_ROWS;
    if first_row >= data[params.tokens] {
        return;
    }
    let fours = params.stride / 4u;
    let end = min((place.group.y + 1u) * ROUTER_LOGITS, params.logit_count);
    for (var logit = place.group.y * ROUTER_LOGITS + place.subgroup; logit < end; logit += place.subgroups) {
        var sums = array<f32, ROUTER_ROWS>();
        for (var at = place.lane; at < fours; at += place.lanes) {
            let w = router[logit * fours + at];
            for (var row = 0u; row < ROUTER_ROWS; row++) {
                let x = vec4<f32>(input[(first_row + row) * fours + at]);
                sums[row] = fma(x.w, w.w, fma(x.z, w.z, fma(x.y, w.y, fma(x.x, w.x, sums[row]))));
            }
        }
        for (var row = 0u; row < ROUTER_ROWS; row++) {
            let sum = subgroupAdd(sums[row]);
            if place.lane == 0u {
                logits[(first_row + row) * params.logit_count + logit] = sum * ACTIVATION_SCALE;
            }
        }
    }
}
