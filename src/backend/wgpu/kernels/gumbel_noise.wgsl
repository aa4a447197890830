// The sampler's noise. It must match `backend/gumbel_noise.rs`. A 64-bit integer is a `vec2<u32>`, low word first.

fn multiply_high(a: u32, b: u32) -> u32 {
    let low = (a & 0xffffu) * (b & 0xffffu);
    let middle = (a >> 16u) * (b & 0xffffu) + (low >> 16u);
    let other_middle = (a & 0xffffu) * (b >> 16u) + (middle & 0xffffu);
    return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other_middle >> 16u);
}

fn multiply_64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return vec2(a.x * b.x, multiply_high(a.x, b.x) + a.x * b.y + a.y * b.x);
}

fn xor_shifted(bits: vec2<u32>, shift: u32) -> vec2<u32> {
    return bits ^ vec2((bits.x >> shift) | (bits.y << (32u - shift)), bits.y >> shift);
}

fn noise_bits(key: vec2<u32>, id: u32) -> vec2<u32> {
    let seed = key ^ multiply_64(vec2(id + 1u, 0u), vec2(0x7f4a7c15u, 0x9e3779b9u));
    let first = multiply_64(xor_shifted(seed, 30u), vec2(0x1ce4e5b9u, 0xbf58476du));
    return xor_shifted(multiply_64(xor_shifted(first, 27u), vec2(0x133111ebu, 0x94d049bbu)), 31u);
}

// With n leading ones, the uniform number is at least 2^-(n + 1) below 1, so the noise is below (n + 1) ln 2.
fn gumbel_bound(bits: vec2<u32>) -> f32 {
    return 0.7 * f32(select(countLeadingZeros(~bits.y), 64u, bits.y == 0xffffffffu) + 1u);
}

fn gumbel(bits: vec2<u32>) -> f32 {
    // A uniform number near 1 is represented by its distance from 1, which keeps its precision.
    let is_high = bits.y >= 0x80000000u;
    let small = select(bits, ~bits, is_high);
    let distance = fma(f32((small.x >> 11u) | 1u), 0x1p-53f, f32(small.y) * 0x1p-32f);
    return -log(-select(log(distance), log1p(-distance), is_high));
}
