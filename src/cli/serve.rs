//! `sconce serve`: opens the socket, checks who may use it, and serves while the model loads.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use super::options::{Secret, ServeOptions};
use super::{peers, startup};
use crate::api::{self, Access, Keys, ListenOptions, Listener};

pub fn run(mut options: ServeOptions) -> Result<()> {
    let runtime = startup::new_runtime()?;
    // The socket is bound before the model loads, so that a port in use is reported at once.
    let listener = runtime.block_on(async { bind(&options) })?;
    options.port = listener.address().map_or(options.port, |address| address.port());
    let is_loopback = listener.address().is_none_or(|address| address.ip().to_canonical().is_loopback());
    let access = open_access(&options, is_loopback)?;
    let listen_options = ListenOptions {
        access: access.clone(),
        root_path: options.root_path.clone(),
        max_connections: options.max_connections.get() as usize,
        request_time: options.limits()?.request_seconds.seconds(),
        drain_time: Duration::from_secs(options.drain_seconds.into()),
    };
    let handle = runtime.handle().clone();
    let outcome = runtime.block_on(api::listen(listener, listen_options, move |enter| {
        startup::start(&options, access, &handle, enter).inspect(|(server, _)| server.access.log())
    }));
    // A blocking thread may still be tokenizing for a client that has disconnected.
    runtime.shutdown_timeout(Duration::from_millis(100));
    outcome
}

fn bind(ServeOptions { uds, host, port, .. }: &ServeOptions) -> Result<Listener> {
    match uds {
        Some(path) => Listener::unix(path)
            .map_err(|error| anyhow!("cannot listen on {}: {error}; choose another --uds", path.display())),
        None => Listener::tcp(host, *port)
            .map_err(|error| anyhow!("cannot listen on {host} port {port}: {error}; choose another --port or --host")),
    }
}

fn open_access(options: &ServeOptions, is_loopback: bool) -> Result<Access> {
    let [mut keys, mut admin_key, mut transfer_key]: [Keys; 3] = Default::default();
    ensure!(!options.api_key.as_ref().is_some_and(Vec::is_empty), "the config file's api_key must not be empty");
    options.api_key.iter().flatten().try_for_each(|Secret(key)| keys.add(key, "--api-key"))?;
    options.api_key_file.iter().try_for_each(|path| keys.add_file(path))?;
    // A server that has taken the place of vLLM or llama-server must not be left open.
    if keys.is_empty() {
        peers::api_keys().iter().try_for_each(|(key, variable)| keys.add(key, variable))?;
        peers::api_key_file().iter().try_for_each(|path| keys.add_file(Path::new(path)))?;
    }
    options.admin_api_key.iter().try_for_each(|Secret(key)| admin_key.add(key, "--admin-api-key"))?;
    options.kv_transfer_key.iter().try_for_each(|Secret(key)| transfer_key.add(key, "--kv-transfer-key"))?;
    let access = Access {
        transfer_key,
        keys,
        has_admin: options.enable_admin,
        admin_key,
        admin_without_key: options.admin_without_key,
        origins: options.allowed_origins.clone().unwrap_or_default(),
        hosts: options.allowed_hosts.clone().unwrap_or_default(),
        own_host: options.host.clone(),
        is_loopback,
    };
    access.check().map(|()| access)
}
