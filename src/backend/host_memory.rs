//! Finds how much host memory this process can use.

use std::path::Path;

use rlimit::Resource;
use sysinfo::System;

use super::cgroup;
use super::memory_limit::{Limit, Scope};

/// The smallest of the machine's memory, the container's limits and the `ulimit` limits.
pub fn total_host_memory() -> usize {
    limits().iter().map(|limit| limit.total).min().unwrap_or(usize::MAX)
}

/// The bytes that are free under the tightest limit.
pub fn free_host_memory() -> usize {
    limits().iter().map(Limit::free).min().unwrap_or(usize::MAX)
}

/// Every limit that applies to this process: the machine's memory, its cgroups and its resource limits.
pub fn limits() -> Vec<Limit> {
    let mut system = System::new();
    system.refresh_memory();
    // This uses `used_memory`, because on macOS `available_memory` includes pages that programs are using.
    let (total, used) = (system.total_memory() as usize, system.used_memory() as usize);
    let machine = (total > 0).then_some(Limit { scope: Scope::Machine, total, used });
    machine.into_iter().chain(cgroup::limits(Path::new("/"))).chain(process_limits()).collect()
}

/// The limits of `ulimit -d` and `ulimit -v`. They count the whole KV cache as soon as it is mapped.
fn process_limits() -> impl Iterator<Item = Limit> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    [(Resource::DATA, "VmData:"), (Resource::AS, "VmSize:")].into_iter().filter_map(move |(resource, key)| {
        let kibibytes: usize = status.split_once(key)?.1.split_whitespace().next()?.parse().ok()?;
        Some(Limit { scope: Scope::Process, total: resource.get_soft().ok()? as usize, used: kibibytes << 10 })
    })
}
