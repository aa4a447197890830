//! The environment variables of the wgpu back end.

use std::fs::File;

use anyhow::{Context, Result};

use crate::backend::gpu::settings::{choice, log_file, tile, variable};
use crate::backend::gpu::tiles::Tile;

/// Even the smallest model needs buffers of this size.
const MIN_BINDING_MIB: u32 = 2;

pub struct Settings {
    pub uses_matrices: bool,
    pub tile: Option<Tile>,
    /// A limit on the size of a buffer. The device's own limit applies if that is lower.
    pub max_buffer_bytes: usize,
    pub profile: Option<File>,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let parse_limit = |value: std::ffi::OsString| {
            let mebibytes =
                value.to_str().and_then(|text| text.parse::<u32>().ok()).filter(|&mib| mib >= MIN_BINDING_MIB);
            mebibytes.map(|mebibytes| (mebibytes as usize) << 20).with_context(|| {
                format!("SCONCE_WGPU_BINDING_MIB is {value:?}; use a whole number from {MIN_BINDING_MIB}")
            })
        };
        Ok(Self {
            uses_matrices: choice("SCONCE_WGPU_MATRICES", &[("0", false), ("1", true)])?.unwrap_or(true),
            tile: tile("SCONCE_WGPU_TILE")?,
            max_buffer_bytes: variable("SCONCE_WGPU_BINDING_MIB").map_or(Ok(usize::MAX), parse_limit)?,
            profile: log_file("SCONCE_WGPU_PROFILE")?,
        })
    }
}
