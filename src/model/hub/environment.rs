//! Reads huggingface_hub's environment variables, with its defaults.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::Url;

use crate::fields::read_text;

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// The flags that take the place of variables. Like those, they hold for every download of the process.
pub struct HubOverrides {
    pub cache_folder: Option<PathBuf>,
    pub token: Option<String>,
    pub is_offline: bool,
}

static OVERRIDES: OnceLock<HubOverrides> = OnceLock::new();

impl HubOverrides {
    pub fn install(self) {
        OVERRIDES.get_or_init(|| self);
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(name).filter(|value| !value.is_empty())?);
    Some(path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| user_home().join(rest)))
}

fn user_home() -> PathBuf {
    std::env::home_dir().unwrap_or_else(std::env::temp_dir)
}

fn home() -> PathBuf {
    let caches = || path("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache"));
    path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

pub fn cache_folder() -> PathBuf {
    let given = OVERRIDES.get().and_then(|flags| flags.cache_folder.clone());
    given
        .or_else(|| path("HF_HUB_CACHE"))
        .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
        .unwrap_or_else(|| home().join("hub"))
}

pub fn is_offline() -> bool {
    OVERRIDES.get().is_some_and(|flags| flags.is_offline) || is_on("HF_HUB_OFFLINE")
}

pub fn endpoint() -> Result<Url> {
    let url = Url::parse(variable("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co")).ok();
    url.filter(|url| ["http", "https"].contains(&url.scheme())).context("HF_ENDPOINT must be an http or https address")
}

pub fn token() -> Option<String> {
    if let Some(token) = OVERRIDES.get().and_then(|flags| flags.token.as_ref()).filter(|token| !token.is_empty()) {
        return Some(token.clone());
    }
    let stored = || read_text(&path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"))).ok();
    let token = variable("HF_TOKEN").or_else(stored)?.trim().to_owned();
    (!token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")).then_some(token)
}

/// Reads a timeout in seconds from the variable `name`. As in huggingface_hub, 0 means the default.
pub fn timeout(name: &str) -> Result<Duration> {
    let Some(text) = variable(name) else { return Ok(DEFAULT_TIMEOUT) };
    let time = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = time.with_context(|| format!("{name} must be a number of seconds, not {text:?}"))?;
    Ok(if time.is_zero() { DEFAULT_TIMEOUT } else { time })
}
