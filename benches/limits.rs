//! Measures this CPU's memory bandwidth and arithmetic, and prints the token rates that they allow for Qwen3-0.6B's
//! shape.

use sconce::internals::{DeviceChoice, Hardware, limits};

const LAYER_WEIGHTS: f64 = 440e6;
const HEAD_WEIGHTS: f64 = 156e6;
/// The cache values of one token: keys and values of 8 heads of 128 in 28 layers.
const CACHE_VALUES: f64 = 2.0 * 8.0 * 128.0 * 28.0;

fn main() -> anyhow::Result<()> {
    let Hardware { isa, pool, .. } = Hardware::open(DeviceChoice::Cpu, None)?;
    let (bytes, flops) = (limits::bandwidth(isa, &pool)?, limits::arithmetic(isa, &pool));
    println!("{isa}, {} threads: {:.1} GB/s, {:.0} GFLOP/s", pool.threads(), bytes / 1e9, flops / 1e9);

    // A weight costs a token two operations. A cache value costs four, since two query heads read it.
    let token_flops = |context: f64| 2.0 * LAYER_WEIGHTS + 4.0 * CACHE_VALUES * context;
    let prefill_seconds = |tokens: f64| tokens * token_flops(tokens / 2.0) / flops;
    let step_seconds = |streams: f64, context: f64| {
        let reading = 2.0 * (LAYER_WEIGHTS + HEAD_WEIGHTS + streams * context * CACHE_VALUES) / bytes;
        reading.max(streams * (token_flops(context) + 2.0 * HEAD_WEIGHTS) / flops)
    };
    println!("prefill {:.1} tokens/s", 512.0 / prefill_seconds(512.0));
    println!("single  {:.1} tokens/s", step_seconds(1.0, 64.0).recip());
    println!("batch   {:.1} tokens/s", 1024.0 / (16.0 * prefill_seconds(64.0) + 63.0 * step_seconds(16.0, 96.0)));
    println!("long    {:.1} tokens/s", step_seconds(1.0, 4112.0).recip());
    Ok(())
}
