// Helpers for all kernels. A kernel is several of these files, after constants that `source.rs` writes.
//
// Each bind group holds one whole buffer, and those that are only read come first. `params` has the offsets into them,
// which count 32-bit words unless they say otherwise. `data` is always the buffer that the step has uploaded.
//
// Metal compiles with fast math. So no kernel computes with infinities, and values are tested by their bits. Where two
// kernels must give the same bits, sums are chains of `fma`, and other expressions are held apart by `rounded`.

// The sentinel for "none". It marks, for example, the rows and queries that only pad a step.
const PADDING = 0xffffffffu;
const LOG2_E = 1.44269504;
const F16_MAX_BITS = 0x477fe000u;
const F16_NANS = 0x7fff7fffu;
// 16-bit activations are f16, and hold their values divided by this, because those of real models can overflow f16.
const ACTIVATION_SCALE = 64.0;

fn div_ceil(count: u32, size: u32) -> u32 {
    return (count + size - 1u) / size;
}

// A kernel that needs `rounded` sets this to its workgroup's z, which is 0, though the compiler cannot know.
var<private> opaque_zero: u32;

// Keeps the compiler from merging the operation that gave `value` with the next one.
fn rounded(value: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(value) | opaque_zero);
}

fn rounded_four(values: vec4<f32>) -> vec4<f32> {
    return bitcast<vec4<f32>>(bitcast<vec4<u32>>(values) | vec4(opaque_zero));
}

fn fits_f16(value: f32) -> bool {
    return (bitcast<u32>(value) & 0x7fffffffu) <= F16_MAX_BITS;
}

// A device may clamp a value that is too large. Here it becomes NaN, which fails its request.
fn to_f16(value: f32) -> f16 {
    let bits = select(F16_NANS, bitcast<u32>(vec2(f16(value))), fits_f16(value));
    return bitcast<vec2<f16>>(bits).x;
}

fn to_activation(value: f32) -> f16 {
    return to_f16(rounded(value) * (1.0 / ACTIVATION_SCALE));
}

fn four_halves(words: vec2<u32>) -> vec4<f16> {
    return vec4(bitcast<vec2<f16>>(words.x), bitcast<vec2<f16>>(words.y));
}

// Eight neighbouring values of a row.
struct Eight {
    low: vec4<f16>,
    high: vec4<f16>,
}

fn eight_halves(words: vec4<u32>) -> Eight {
    return Eight(four_halves(words.xy), four_halves(words.zw));
}

fn sigmoid(value: f32) -> f32 {
    return rounded(1.0 / (1.0 + exp2(min(-LOG2_E * rounded(value), 120.0))));
}

// ln(1 + x). Near 1, a GPU's logarithm is exact only in absolute terms, so a series takes over.
fn log1p(x: f32) -> f32 {
    let series = x * fma(x, fma(x, fma(x, fma(x, fma(x, -1.0 / 6.0, 0.2), -0.25), 1.0 / 3.0), -0.5), 1.0);
    return select(log(1.0 + x), series, abs(x) < 0.0625);
}

// SwiGLU or GeGLU. The tanh approximation of GELU is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 x^3)).
fn gated_activation(gate: f32, up: f32, is_gelu: bool) -> f32 {
    let argument = select(gate, gate * fma(0.0713548163 * gate, gate, 1.59576912), is_gelu);
    return rounded(gate * sigmoid(argument)) * up;
}

// An integer that sorts like the float.
fn sort_key(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
}

// A thread's place in its workgroup, and its workgroup's in the grid. Subgroups have 4 to 128 lanes, and take the
// threads in order, which the start-up check verifies.
struct Place {
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_size) lanes: u32,
}

// A token and one of its experts. Its index is token * top_k + rank.
struct Assignment {
    expert: u32,
    weight: f32,
}

// Up to one matmul tile's rows of the assignments of one expert. They start at `first` in the sorted assignments.
struct ExpertTile {
    expert: u32,
    first: u32,
    rows: u32,
}
