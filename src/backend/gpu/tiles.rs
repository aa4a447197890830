//! The matmul's tiles. All give the same bits, so a choice among them changes only the speed.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Tile {
    Small,
    Medium,
    Large,
}

impl Tile {
    /// The smallest tile that holds this many rows, and so reads each weight once.
    pub fn fitting(rows: usize) -> Self {
        match rows {
            ..=16 => Self::Small,
            17..=64 => Self::Medium,
            _ => Self::Large,
        }
    }

    /// The tiles that could be the fastest.
    pub fn candidates(rows: usize) -> &'static [Self] {
        match rows {
            ..=32 => &[Self::Small, Self::Medium],
            33..=64 => &[Self::Small, Self::Medium, Self::Large],
            _ => &[Self::Medium, Self::Large],
        }
    }
}
