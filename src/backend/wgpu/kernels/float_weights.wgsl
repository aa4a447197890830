// How kernels read 16-bit weights, in the layout that `gpu/packing.rs` gives them for a device without BLAS.
//
// As in every format, a thread reads a *step*: 16 columns of the rows `quad` and `quad` + 8 of a strip. Places in
// `weights` count pieces of 16 bytes.

struct Codes {
    pieces: array<vec4<u32>, 4>,
}

fn strip_pieces(inputs: u32) -> u32 {
    return 2u * inputs;
}

fn load_step(strip: u32, inputs: u32, quad: u32, step: u32) -> Codes {
    let at = strip + 32u * step + quad;
    return Codes(array(weights[at], weights[at + 8u], weights[at + 16u], weights[at + 24u]));
}

fn bf16_to_f16(words: vec2<u32>) -> vec4<f16> {
    let bits = vec4(words.x << 16u, words.x & 0xffff0000u, words.y << 16u, words.y & 0xffff0000u);
    return vec4<f16>(bitcast<vec4<f32>>(bits));
}

// Octet `octet` of a step has the step's columns from `octet` / 2 * 8 on, in the lower row if `octet` is odd.
fn expand(codes: Codes, step: u32, octet: u32) -> Eight {
    let words = codes.pieces[octet];
    if IS_BF16 == 1u {
        return Eight(bf16_to_f16(words.xy), bf16_to_f16(words.zw));
    }
    return eight_halves(words);
}
