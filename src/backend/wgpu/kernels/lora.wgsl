// What both kernels of LoRA adapters share. The layout is that of `backend/lora.rs`: a line is 16 words, each with two
// bf16 columns of one row. Workgroups loop over tiles of rows that share an adapter, and a row's sums have the same
// order in every tile.

const LANES = 16u;

// A tile of rows, with one part of their adapter. `a` and `b` count words from the start of `slots`.
struct Tile {
    first_row: u32,
    rows: u32,
    rank: u32,
    scale: f32,
    a: u32,
    b: u32,
}

fn read_tile(number: u32, part: u32) -> Tile {
    let entry = params.lists + data[params.header] + 3u * number;
    let slot = data[entry] * params.slot_words;
    let header = slot + 4u * part;
    let a = slot + slots[header + 2u] * LANES;
    let b = slot + slots[header + 3u] * LANES;
    return Tile(data[entry + 1u], data[entry + 2u], slots[header], bitcast<f32>(slots[header + 1u]), a, b);
}

fn add_pair(sum: f32, weights: u32, values: vec2<f32>) -> f32 {
    return fma(values.y, bitcast<f32>(weights & 0xffff0000u), fma(values.x, bitcast<f32>(weights << 16u), sum));
}
