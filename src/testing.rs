//! Helpers for unit tests.

use proptest::test_runner::{Config, RngSeed};

/// A proptest configuration with a fixed seed, so that every run tries the same cases.
pub fn cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
