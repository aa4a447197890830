//! Reads the environment variables of the GPU back ends. A value that is not understood ends start-up.

use std::ffi::OsString;
use std::fs::File;

use anyhow::{Context, Result, bail};

use super::tiles::Tile;

pub fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

pub fn choice<T: Copy>(name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
    let Some(value) = variable(name) else { return Ok(None) };
    match choices.iter().find(|(word, _)| value == *word) {
        Some(&(_, choice)) => Ok(Some(choice)),
        None => {
            bail!("{name} is {value:?}; use {}", Vec::from_iter(choices.iter().map(|choice| choice.0)).join(" or "))
        }
    }
}

pub fn tile(name: &str) -> Result<Option<Tile>> {
    choice(name, &[("small", Tile::Small), ("medium", Tile::Medium), ("large", Tile::Large)])
}

/// Opens the file that a variable names, to append to it.
pub fn log_file(name: &str) -> Result<Option<File>> {
    let open = |path: OsString| {
        let file = File::options().create(true).append(true).open(&path);
        file.with_context(|| format!("cannot write to {path:?}, which {name} names"))
    };
    variable(name).map(open).transpose()
}
