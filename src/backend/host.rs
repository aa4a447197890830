//! How much memory the host has for this process.

use std::path::Path;

use sysinfo::System;

use super::cgroup;

/// The memory of the machine, or the least limit of this process's container or `ulimit`.
#[allow(dead_code)]
pub fn total_host_memory() -> usize {
    let mut system = System::new();
    system.refresh_memory();
    let groups = cgroup::limits(Path::new("/")).into_iter().map(|limit| limit.total);
    groups.chain(process_limits()).fold(system.total_memory() as usize, usize::min)
}

#[cfg(target_os = "linux")]
fn process_limits() -> Vec<usize> {
    [rlimit::Resource::DATA, rlimit::Resource::AS]
        .iter()
        .filter_map(|kind| Some(kind.get_soft().ok()? as usize))
        .collect()
}

#[cfg(not(target_os = "linux"))]
fn process_limits() -> Vec<usize> {
    Vec::new()
}
