//! The environment variables of the CUDA back end.

use std::fs::File;

use anyhow::Result;

use crate::backend::gpu::blas_probe::BlasUse;
use crate::backend::gpu::settings::{choice, log_file, tile};
use crate::backend::gpu::tiles::Tile;

pub struct Settings {
    pub blas: BlasUse,
    pub tile: Option<Tile>,
    pub uses_graphs: bool,
    pub profile: Option<File>,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let blas = choice("SCONCE_CUDA_MATMUL", &[("cublas", BlasUse::Always), ("own", BlasUse::Never)])?;
        Ok(Self {
            blas: blas.unwrap_or(BlasUse::Probed),
            tile: tile("SCONCE_CUDA_TILE")?,
            uses_graphs: choice("SCONCE_CUDA_GRAPHS", &[("0", false), ("1", true)])?.unwrap_or(true),
            profile: log_file("SCONCE_CUDA_PROFILE")?,
        })
    }
}
