// Applies QK norm and RoPE, writes the queries, and writes the keys and values to the cache. A workgroup handles one
// query head or one KV head of a row. The grid is (rows, heads).

struct Params {
    stride: u32,
    // Each row's slot and position.
    token_slots: u32,
    // The frequencies of `pairs` pairs, and then their scale. Dimension i is rotated with dimension i + pairs.
    rotary: u32,
    pairs: u32,
    has_norms: u32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> qkv: array<f32>;
@group(1) @binding(0) var<storage> data: array<u32>;
@group(2) @binding(0) var<storage> query_norm: array<f32>;
@group(3) @binding(0) var<storage> key_norm: array<f32>;
@group(4) @binding(0) var<storage, read_write> queries: array<f16>;
@group(5) @binding(0) var<storage, read_write> cache: array<f16>;

const THREADS = 64u;
const EPSILON_AT = (HEAD_WIDTH + 63u) / 64u * 64u;

// The same angle between -pi and pi, where a GPU's sine is accurate. It counts turns in units of 2^-32, so whole turns
// drop out as integers overflow. A radian has 683,565,275.576 of those units.
fn reduce_angle(angle: f32) -> f32 {
    let whole = floor(angle);
    let units = u32(whole) * 683565275u + u32(whole * 0.57643159) + u32((angle - whole) * 683565275.6);
    return f32(bitcast<i32>(units)) * 1.46291808e-9;
}

fn norm_value(head: u32, at: u32) -> f32 {
    if head < QUERY_HEADS {
        return query_norm[at];
    }
    return key_norm[at];
}

fn normed(head: u32, source: u32, scale: f32, at: u32) -> f32 {
    if params.has_norms == 0u {
        return qkv[source + at];
    }
    return qkv[source + at] * (scale * norm_value(head, at));
}

fn rotated(head: u32, source: u32, scale: f32, position: u32, at: u32) -> f32 {
    let own = normed(head, source, scale, at);
    if at >= 2u * params.pairs {
        return own;
    }
    let is_first = at < params.pairs;
    let pair = select(at - params.pairs, at, is_first);
    let partner = normed(head, source, scale, select(pair, at + params.pairs, is_first));
    let angle = reduce_angle(f32(position) * bitcast<f32>(data[params.rotary + pair]));
    let turned = own * cos(angle) + select(partner, -partner, is_first) * sin(angle);
    return bitcast<f32>(data[params.rotary + params.pairs]) * turned;
}

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let row = place.group.x;
    let head = place.group.y;
    let slot = data[params.token_slots + 2u * row];
    if slot == PADDING {
        return;
    }
    let position = data[params.token_slots + 2u * row + 1u];
    let source = row * params.stride + head * HEAD_WIDTH;
    var scale = 1.0;
    if params.has_norms == 1u {
        var squares = 0.0;
        for (var at = place.thread; at < HEAD_WIDTH; at += THREADS) {
            squares = fma(qkv[source + at], qkv[source + at], squares);
        }
        scale = inverseSqrt(workgroup_sum(place, squares) / f32(HEAD_WIDTH) + norm_value(head, EPSILON_AT));
    }
    for (var at = place.thread; at < HEAD_WIDTH; at += THREADS) {
        let result = rotated(head, source, scale, position, at);
        if head < QUERY_HEADS {
            queries[query_start(place.groups.x, head / GROUP, row * GROUP + head % GROUP) + at] = to_f16(result);
            continue;
        }
        // A value that is not finite would give NaN even in queries that mask it. So it is stored as 0, and its key as
        // NaN, which affects only the queries that attend to it.
        let value = qkv[source + KV_HEADS * HEAD_WIDTH + at];
        let pair = bitcast<u32>(vec2(to_f16(result), f16(value)));
        let stored = bitcast<vec2<f16>>(select(F16_NANS & 0xffffu, pair, fits_f16(value)));
        let key = keys_start(slot / PAGE, head - QUERY_HEADS) + slot % PAGE * HEAD_SIZE + at;
        cache[key] = stored.x;
        cache[key + HEAD_VALUES] = stored.y;
    }
}
