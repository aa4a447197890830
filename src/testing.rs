//! What unit tests share.

use proptest::test_runner::{Config, RngSeed};

/// A property test that tries the same cases on every run.
pub fn cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
