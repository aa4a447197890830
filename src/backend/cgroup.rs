//! The memory limits that Linux's control groups put on this process.

use std::path::{Path, PathBuf};

/// A limit that this process shares with all others in a control group.
#[derive(Debug, PartialEq)]
pub struct CgroupLimit {
    pub folder: PathBuf,
    pub total: usize,
    /// What the group and those below it hold, without the file cache, which the kernel would give up.
    pub used: usize,
}

/// The files of one version of control groups.
struct Layout {
    controller: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// Keys of `memory.stat`.
    reclaimable: &'static [&'static str],
}

const V1: Layout = Layout {
    controller: "memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    reclaimable: &["total_active_file", "total_inactive_file"],
};
/// Above `memory.high`, the kernel slows a group down to a crawl.
const V2: Layout = Layout {
    controller: "",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
};

/// The limits of this process's group and of every group above it. `root` is `/`, except in tests.
pub fn limits(root: &Path) -> Vec<CgroupLimit> {
    let groups = std::fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut limits = Vec::new();
    for (controllers, group) in groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        for layout in [V1, V2].iter().filter(|layout| controllers.split(',').any(|name| name == layout.controller)) {
            // Where a container has its own group mounted as the root, only the last of these exists.
            let mount = root.join("sys/fs/cgroup").join(layout.controller);
            limits.extend(Path::new(group).ancestors().filter_map(|group| layout.read(mount.join(group))));
        }
    }
    limits
}

impl Layout {
    fn read(&self, folder: PathBuf) -> Option<CgroupLimit> {
        let text = |file: &str| std::fs::read_to_string(folder.join(file)).unwrap_or_default();
        let (number, stat) = (|file: &str| text(file).trim().parse::<usize>().ok(), text("memory.stat"));
        let value = |key: &str| stat.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok());
        // Version 1 also tells the limit of parents that a container cannot see.
        let total =
            self.limits.iter().filter_map(|file| number(file)).chain(value("hierarchical_memory_limit")).min()?;
        let reclaimable = self.reclaimable.iter().filter_map(|key| value(key)).reduce(|sum, bytes| sum + bytes);
        // Some sandboxes have no statistics, and their usage may be all file cache.
        let used = number(self.usage).zip(reclaimable).map_or(0, |(usage, cache)| usage.saturating_sub(cache));
        Some(CgroupLimit { folder, total, used })
    }
}
