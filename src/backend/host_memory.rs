//! How much memory the host has for this process.

use std::path::Path;

use rlimit::Resource;
use sysinfo::System;

use super::cgroup;
use super::memory_limit::{Limit, Scope};

/// The memory of the machine, or the least limit of this process's container or `ulimit`.
pub fn total_host_memory() -> usize {
    limits().iter().map(|limit| limit.total).min().unwrap_or(usize::MAX)
}

pub fn free_host_memory() -> usize {
    limits().iter().map(Limit::free).min().unwrap_or(usize::MAX)
}

pub fn limits() -> Vec<Limit> {
    let mut system = System::new();
    system.refresh_memory();
    // On macOS, `available_memory` includes the pages that programs are using, and `used_memory` is the true figure.
    let (total, used) = (system.total_memory() as usize, system.used_memory() as usize);
    let machine = (total > 0).then_some(Limit { scope: Scope::Machine, total, used });
    machine.into_iter().chain(cgroup::limits(Path::new("/"))).chain(process_limits()).collect()
}

/// Those of `ulimit -d` and `ulimit -v`, which count a cache in full as soon as it is mapped.
fn process_limits() -> impl Iterator<Item = Limit> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    [(Resource::DATA, "VmData:"), (Resource::AS, "VmSize:")].into_iter().filter_map(move |(resource, key)| {
        let kibibytes: usize = status.split_once(key)?.1.split_whitespace().next()?.parse().ok()?;
        Some(Limit { scope: Scope::Process, total: resource.get_soft().ok()? as usize, used: kibibytes << 10 })
    })
}
