// Gated delta layers, as `backend/gated_delta.rs` describes them. A workgroup runs one value head of one span, token by
// token, so the result does not depend on how a prompt is chunked. The state matrix stays in registers, with two
// threads for each value column. The grid is (any number of workgroups, value heads).
//
// Sizes and places that end in `FOURS` count vectors of four values.

struct Params {
    // The header of the list of spans, and the place from which offsets count.
    header: u32,
    lists: u32,
    input_stride: u32,
    output_stride: u32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> data: array<u32>;
@group(1) @binding(0) var<storage> weights: array<f32>;
@group(2) @binding(0) var<storage> input: array<vec4<f32>>;
@group(3) @binding(0) var<storage, read_write> states: array<vec4<f32>>;
@group(4) @binding(0) var<storage, read_write> output: array<f16>;

const THREADS = 256u;
// The number of tokens between two barriers.
const CHUNK = 8u;
// The width of a token's queries, keys and values. Its gates, betas and time steps follow them in the input.
const CHANNELS = 2u * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE;
const KEY_FOURS = KEY_SIZE / 4u;
const HEAD_FOURS = 2u * KEY_FOURS + VALUE_SIZE / 4u;
const STATE_THREADS = 2u * VALUE_SIZE;
const OWN_FOURS = KEY_FOURS / 2u;
// A head's saved state is the convolution's last inputs, followed by the state matrix.
const CONV_FOURS = (CONV_SIZE - 1u) * HEAD_FOURS;
const STATE_FOURS = CONV_FOURS + KEY_FOURS * VALUE_SIZE;
// `weights` has the convolution, and then these.
const RATES = CHANNELS * CONV_SIZE;
const DT_BIAS = RATES + VALUE_HEADS;
const NORM = DT_BIAS + VALUE_HEADS;
const EPSILON = NORM + VALUE_SIZE;

// Each token's query, key and value.
var<workgroup> chunk: array<array<vec4<f32>, HEAD_FOURS>, CHUNK>;
var<workgroup> conv_state: array<vec4<f32>, CONV_FOURS>;
// Each token's decay and beta.
var<workgroup> scalars: array<vec2<f32>, CHUNK>;
var<workgroup> outputs: array<array<f32, VALUE_SIZE>, CHUNK>;
var<private> state: array<vec4<f32>, OWN_FOURS>;

fn input_value(row: u32, column: u32) -> f32 {
    return input[(row * params.input_stride + column) / 4u][column % 4u];
}

// The column in the input of a place in a chunk's row.
fn channel_of(head: u32, four: u32) -> u32 {
    if four >= 2u * KEY_FOURS {
        return 2u * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + 4u * (four - 2u * KEY_FOURS);
    }
    return (four / KEY_FOURS * KEY_HEADS + head / (VALUE_HEADS / KEY_HEADS)) * KEY_SIZE + four % KEY_FOURS * 4u;
}

// Applies the causal convolution and SiLU to four channels. They always belong to the same thread, so `conv_state`
// needs no barrier.
fn convolve(head: u32, four: u32, row: u32, count: u32) {
    let channel = channel_of(head, four);
    var taps: array<vec4<f32>, CONV_SIZE>;
    var window: array<vec4<f32>, CONV_SIZE>;
    for (var tap = 0u; tap < CONV_SIZE; tap++) {
        let at = (channel + vec4(0u, 1u, 2u, 3u)) * CONV_SIZE + tap;
        taps[tap] = vec4(weights[at.x], weights[at.y], weights[at.z], weights[at.w]);
    }
    for (var tap = 1u; tap < CONV_SIZE; tap++) {
        window[tap] = conv_state[(tap - 1u) * HEAD_FOURS + four];
    }
    for (var token = 0u; token < count; token++) {
        for (var tap = 1u; tap < CONV_SIZE; tap++) {
            window[tap - 1u] = window[tap];
        }
        window[CONV_SIZE - 1u] = input[((row + token) * params.input_stride + channel) / 4u];
        var sum = vec4(0.0);
        for (var tap = 0u; tap < CONV_SIZE; tap++) {
            sum = fma(window[tap], taps[tap], sum);
        }
        chunk[token][four] = sum * vec4(sigmoid(sum.x), sigmoid(sum.y), sigmoid(sum.z), sigmoid(sum.w));
    }
    for (var tap = 1u; tap < CONV_SIZE; tap++) {
        conv_state[(tap - 1u) * HEAD_FOURS + four] = window[tap];
    }
}

fn decay_and_beta(head: u32, row: u32) -> vec2<f32> {
    let beta = CHANNELS + VALUE_HEADS * VALUE_SIZE + head;
    let dt = input_value(row, beta + VALUE_HEADS) + weights[DT_BIAS + head];
    let softplus = max(dt, 0.0) + log1p(exp(-abs(dt)));
    return vec2(exp(weights[RATES + head] * softplus), sigmoid(input_value(row, beta)));
}

// A subgroup normalises one query or one key. A query is also divided by sqrt(KEY_SIZE).
fn l2_normalize(place: Place, count: u32) {
    for (var task = place.subgroup; task < 2u * count; task += place.subgroups) {
        let first = task % 2u * KEY_FOURS;
        var squares = 0.0;
        for (var four = first + place.lane; four < first + KEY_FOURS; four += place.lanes) {
            squares += dot(chunk[task / 2u][four], chunk[task / 2u][four]);
        }
        let scale = inverseSqrt((subgroupAdd(squares) + 1e-6) * select(1.0, f32(KEY_SIZE), first == 0u));
        for (var four = first + place.lane; four < first + KEY_FOURS; four += place.lanes) {
            chunk[task / 2u][four] *= scale;
        }
    }
}

// The sum over both threads of a column.
fn column_sum(terms: vec4<f32>) -> f32 {
    let own = (terms.x + terms.y) + (terms.z + terms.w);
    return own + subgroupShuffleXor(own, 1u);
}

fn delta_rule(thread: u32, count: u32) {
    let column = thread / 2u;
    for (var token = 0u; token < count; token++) {
        let decay = scalars[token].x;
        var memory = vec4(0.0);
        for (var i = 0u; i < OWN_FOURS; i++) {
            memory = fma(chunk[token][KEY_FOURS + 2u * i + thread % 2u], state[i], memory);
        }
        let value = chunk[token][2u * KEY_FOURS + column / 4u][column % 4u];
        let delta = vec4(fma(-decay, column_sum(memory), value) * scalars[token].y);
        var result = vec4(0.0);
        for (var i = 0u; i < OWN_FOURS; i++) {
            state[i] = fma(chunk[token][KEY_FOURS + 2u * i + thread % 2u], delta, state[i] * decay);
            result = fma(chunk[token][2u * i + thread % 2u], state[i], result);
        }
        let sum = column_sum(result);
        if thread % 2u == 0u {
            outputs[token][column] = sum;
        }
    }
}

// Applies RMSNorm and the SiLU output gate. A subgroup handles one token.
fn norm_and_gate(place: Place, row: u32, count: u32) {
    for (var token = place.subgroup; token < count; token += place.subgroups) {
        var squares = 0.0;
        for (var at = place.lane; at < VALUE_SIZE; at += place.lanes) {
            squares = fma(outputs[token][at], outputs[token][at], squares);
        }
        let scale = inverseSqrt(subgroupAdd(squares) / f32(VALUE_SIZE) + weights[EPSILON]);
        for (var at = place.lane; at < VALUE_SIZE; at += place.lanes) {
            let column = place.group.y * VALUE_SIZE + at;
            let gate = input_value(row + token, CHANNELS + column);
            let value = outputs[token][at] * scale * weights[NORM + at] * gate * sigmoid(gate);
            output[(row + token) * params.output_stride + column] = to_activation(value);
        }
    }
}

fn run_chunk(place: Place, row: u32, count: u32) {
    if place.thread < HEAD_FOURS {
        convolve(place.group.y, place.thread, row, count);
    } else if place.thread >= THREADS - count {
        let token = THREADS - 1u - place.thread;
        scalars[token] = decay_and_beta(place.group.y, row + token);
    }
    workgroupBarrier();
    l2_normalize(place, count);
    workgroupBarrier();
    if place.thread < STATE_THREADS {
        delta_rule(place.thread, count);
    }
    workgroupBarrier();
    norm_and_gate(place, row, count);
}

// A saved value, or 0 at the start of a sequence, where `slot` is PADDING.
fn saved(slot: u32, head: u32, four: u32) -> vec4<f32> {
    if slot == PADDING {
        return vec4(0.0);
    }
    return states[(slot * VALUE_HEADS + head) * STATE_FOURS + four];
}

fn load_state(thread: u32, slot: u32, head: u32) {
    if thread < STATE_THREADS {
        for (var i = 0u; i < OWN_FOURS; i++) {
            state[i] = saved(slot, head, CONV_FOURS + i * STATE_THREADS + thread);
        }
    }
    if thread < HEAD_FOURS {
        for (var four = thread; four < CONV_FOURS; four += HEAD_FOURS) {
            conv_state[four] = saved(slot, head, four);
        }
    }
}

fn save_state(thread: u32, slot: u32, head: u32) {
    let start = (slot * VALUE_HEADS + head) * STATE_FOURS;
    if thread < STATE_THREADS {
        for (var i = 0u; i < OWN_FOURS; i++) {
            states[start + CONV_FOURS + i * STATE_THREADS + thread] = state[i];
        }
    }
    if thread < HEAD_FOURS {
        for (var four = thread; four < CONV_FOURS; four += HEAD_FOURS) {
            states[start + four] = conv_state[four];
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    for (var index = place.group.x; index < data[params.header + 1u]; index += place.groups.x) {
        // A span has its first row, the slot of its first state, and the offset and the number of its saves.
        let span = params.lists + data[params.header] + 4u * index;
        var row = data[span];
        load_state(place.thread, data[span + 1u], place.group.y);
        for (var save = 0u; save < data[span + 3u]; save++) {
            // A save has the row after its last token, and its slot.
            let at = params.lists + data[span + 2u] + 2u * save;
            while row < data[at] {
                let count = min(CHUNK, data[at] - row);
                run_chunk(place, row, count);
                row += count;
            }
            save_state(place.thread, data[at + 1u], place.group.y);
        }
    }
}
