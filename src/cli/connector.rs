//! Checks the flags of the cache on disk and of separate prefill and decode servers.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use url::Url;

use super::options::{DisaggregationMode, ServeOptions};
use crate::connector::{ConnectorConfig, PendingConnector, Role};

pub fn open(options: &ServeOptions) -> Result<Option<PendingConnector>> {
    let ServeOptions { cache_dir, cache_dir_mib, disaggregation_mode: mode, prefill_urls, .. } = options;
    ensure!(cache_dir.is_some() || !options.given.contains(&"cache_dir_mib"), "--cache-dir-mib needs --cache-dir");
    ensure!(
        (*mode == Some(DisaggregationMode::Decode)) == prefill_urls.as_ref().is_some_and(|urls| !urls.is_empty()),
        "--disaggregation-mode decode and --prefill-urls need each other"
    );
    let key =
        || options.kv_transfer_key.clone().map(|key| key.0).context("--disaggregation-mode needs --kv-transfer-key");
    let role = match mode {
        None => Role::Both,
        Some(DisaggregationMode::Prefill) => key().map(|_| Role::Prefill)?,
        Some(DisaggregationMode::Decode) => {
            let prefill_urls = prefill_urls.iter().flatten().map(|url| parse_url(url)).collect::<Result<_>>()?;
            Role::Decode { prefill_urls, key: key()? }
        }
    };
    let limit = u64::from(cache_dir_mib.get()) << 20;
    let timeout = Duration::from_secs(options.kv_transfer_timeout.get().into());
    PendingConnector::open(ConnectorConfig { disk: cache_dir.clone().map(|path| (path, limit)), role, timeout })
}

fn parse_url(text: &str) -> Result<Url> {
    let is_plain = |url: &Url| {
        let has_extras = !url.username().is_empty() || url.password().or(url.query()).or(url.fragment()).is_some();
        matches!(url.scheme(), "http" | "https") && !has_extras
    };
    // The text is left out, because it may hold a password.
    let url = Url::parse(text).ok().filter(is_plain);
    url.context("--prefill-urls takes URLs like http://10.0.0.5:8000, with no user and no query")
}
