//! The roofline model: measures this CPU's memory bandwidth and peak arithmetic, and prints the token rates that they
//! allow for a model of Qwen3-0.6B's shape.

use sconce::internals::{DeviceChoice, Hardware, roofline};

const LAYER_WEIGHTS: f64 = 440e6;
const HEAD_WEIGHTS: f64 = 156e6;
/// The mean bytes per weight in a Q4_K_M file of that shape.
const Q4_K_M_BYTES: f64 = 0.655;
/// The KV cache elements per token: a key and a value for 8 heads of size 128 in 28 layers.
const CACHE_VALUES: f64 = 2.0 * 8.0 * 128.0 * 28.0;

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

    let formats = [("q4_k_m", Q4_K_M_BYTES, low_bit_ops), ("q8_0", 34.0 / 32.0, int8_ops), ("bf16", 2.0, flops)];
    for (format, weight_bytes, operations) in formats {
        // Per token, a weight costs two operations. A KV cache element costs four, since two query heads read it.
        let token_seconds =
            |weights: f64, context: f64| 2.0 * weights / operations + 4.0 * CACHE_VALUES * context / flops;
        let prefill_seconds = |tokens: f64| tokens * token_seconds(LAYER_WEIGHTS, tokens / 2.0);
        let step_seconds = |streams: f64, context: f64| {
            let reading = weight_bytes * (LAYER_WEIGHTS + HEAD_WEIGHTS) + 2.0 * streams * context * CACHE_VALUES;
            (reading / bandwidth).max(streams * token_seconds(LAYER_WEIGHTS + HEAD_WEIGHTS, context))
        };
        println!(
            "{format} tokens/s: prefill {:.1}, single {:.1}, batch {:.1}, long {:.1}",
            512.0 / prefill_seconds(512.0),
            step_seconds(1.0, 64.0).recip(),
            1024.0 / (16.0 * prefill_seconds(64.0) + 63.0 * step_seconds(16.0, 96.0)),
            step_seconds(1.0, 4112.0).recip()
        );
    }
    Ok(())
}
