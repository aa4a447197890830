//! The roofline model: measures this CPU's memory bandwidth and peak arithmetic, and prints the token rates that they
//! allow for some models' shapes.

use sconce::internals::{DeviceChoice, Hardware, roofline};

struct Shape {
    name: &'static str,
    /// The weights of the layers that every token reads.
    dense_weights: f64,
    /// The weights of all routed experts, and the fraction of them that a token chooses.
    expert_weights: f64,
    chosen: f64,
    head_weights: f64,
    /// The KV cache elements per token: 2 × KV heads × head size × layers.
    cache_values: f64,
    /// The query heads that read each KV head.
    group: f64,
}

const SHAPES: [Shape; 3] = [
    Shape {
        name: "Qwen3-0.6B",
        dense_weights: 440e6,
        expert_weights: 0.0,
        chosen: 0.0,
        head_weights: 156e6,
        cache_values: 2.0 * 8.0 * 128.0 * 28.0,
        group: 2.0,
    },
    Shape {
        name: "Granite 3.1 1B-A400M",
        dense_weights: 75.5e6,
        expert_weights: 1208e6,
        chosen: 8.0 / 32.0,
        head_weights: 50.3e6,
        cache_values: 2.0 * 8.0 * 64.0 * 24.0,
        group: 2.0,
    },
    Shape {
        name: "Four layers of Qwen3-30B-A3B",
        dense_weights: 75.5e6,
        expert_weights: 2416e6,
        chosen: 8.0 / 128.0,
        head_weights: 311e6,
        cache_values: 2.0 * 4.0 * 128.0 * 4.0,
        group: 8.0,
    },
];

/// A format's mean bytes per weight in the layers and in the head, and the CPU's operations per second with it.
struct Format {
    name: &'static str,
    bytes: [f64; 2],
    operations: f64,
}

fn main() -> anyhow::Result<()> {
    let Hardware { isa, pool, .. } = Hardware::open(DeviceChoice::Cpu, None)?;
    let (bandwidth, flops) = (roofline::bandwidth(isa, &pool)?, roofline::peak_flops(isa, &pool));
    let (int8_ops, low_bit_ops) =
        (roofline::peak_int8_ops::<false>(isa, &pool), roofline::peak_int8_ops::<true>(isa, &pool));
    let [gigabytes, gigaflops, bytes, low_bit] = [bandwidth, flops, int8_ops, low_bit_ops].map(|rate| rate / 1e9);
    println!(
        "{isa}, {} threads: {gigabytes:.1} GB/s, {gigaflops:.0} GFLOP/s, {bytes:.0} GOP/s with 8-bit weights, \
         {low_bit:.0} with narrower ones",
        pool.threads()
    );

    let formats = [
        Format { name: "q4_k_m", bytes: [0.6, 210.0 / 256.0], operations: low_bit_ops },
        Format { name: "q8_0", bytes: [34.0 / 32.0; 2], operations: int8_ops },
        Format { name: "bf16", bytes: [2.0; 2], operations: flops },
    ];
    for shape in &SHAPES {
        println!("{}", shape.name);
        formats.iter().for_each(|format| print_limits(shape, format, bandwidth, flops));
    }
    Ok(())
}

fn print_limits(shape: &Shape, format: &Format, bandwidth: f64, flops: f64) {
    let &Shape { dense_weights, expert_weights, chosen, head_weights, cache_values, group, .. } = shape;
    let active_weights = dense_weights + chosen * expert_weights;
    // Per token, a weight costs two operations, and a KV cache element two for each query head that reads it.
    let token_seconds =
        |weights: f64, context: f64| 2.0 * weights / format.operations + 2.0 * group * cache_values * context / flops;
    let prefill_seconds = |tokens: f64| tokens * token_seconds(active_weights, tokens / 2.0);
    let step_seconds = |streams: f64, context: f64| {
        // Tokens are taken to choose their experts at random. Those that agree more often can exceed this limit.
        let layer_weights = dense_weights + (1.0 - (1.0 - chosen).powf(streams)) * expert_weights;
        let weight_bytes = format.bytes[0] * layer_weights + format.bytes[1] * head_weights;
        let reading = (weight_bytes + 2.0 * streams * context * cache_values) / bandwidth;
        reading.max(streams * token_seconds(active_weights + head_weights, context))
    };
    println!(
        "  {} tokens/s: prefill {:.1}, single {:.1}, batch {:.1}, long {:.1}",
        format.name,
        512.0 / prefill_seconds(512.0),
        step_seconds(1.0, 64.0).recip(),
        1024.0 / (16.0 * prefill_seconds(64.0) + 63.0 * step_seconds(16.0, 96.0)),
        step_seconds(1.0, 4112.0).recip()
    );
}
