//! The environment variables of the CUDA back end. A value that is not understood ends start-up.

use std::ffi::OsString;
use std::fs::File;

use anyhow::{Context, Result, bail};

use crate::backend::gpu::blas_probe::BlasUse;
use crate::backend::gpu::tiles::Tile;

pub struct Settings {
    pub blas: BlasUse,
    pub tile: Option<Tile>,
    pub uses_graphs: bool,
    pub profile: Option<File>,
}

fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

fn choice<T: Copy>(name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
    let Some(value) = variable(name) else { return Ok(None) };
    match choices.iter().find(|(word, _)| value == *word) {
        Some(&(_, choice)) => Ok(Some(choice)),
        None => {
            bail!("{name} is {value:?}; use {}", Vec::from_iter(choices.iter().map(|choice| choice.0)).join(" or "))
        }
    }
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let blas = choice("SCONCE_CUDA_MATMUL", &[("cublas", BlasUse::Always), ("own", BlasUse::Never)])?;
        let tiles = [("small", Tile::Small), ("medium", Tile::Medium), ("large", Tile::Large)];
        let open = |path: OsString| {
            let file = File::options().create(true).append(true).open(&path);
            file.with_context(|| format!("cannot write to {path:?}, which SCONCE_CUDA_PROFILE names"))
        };
        Ok(Self {
            blas: blas.unwrap_or(BlasUse::Probed),
            tile: choice("SCONCE_CUDA_TILE", &tiles)?,
            uses_graphs: choice("SCONCE_CUDA_GRAPHS", &[("0", false), ("1", true)])?.unwrap_or(true),
            profile: variable("SCONCE_CUDA_PROFILE").map(open).transpose()?,
        })
    }
}
