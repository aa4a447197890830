//! Reads the memory limits that Linux's control groups (cgroups) put on this process.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::memory_limit::{Limit, Scope};

/// The names under which one version of cgroups reports memory.
struct CgroupFiles {
    controller: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The keys of `memory.stat` that count memory which the kernel can reclaim.
    reclaimable: &'static [&'static str],
}

const V1: CgroupFiles = CgroupFiles {
    controller: "memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    reclaimable: &["total_active_file", "total_inactive_file"],
};
/// `memory.high` counts as a limit, because the kernel heavily throttles a cgroup that exceeds it.
const V2: CgroupFiles = CgroupFiles {
    controller: "",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
};

/// The limits of this process's cgroup and of its ancestors. Each limit's usage includes all descendants of that
/// cgroup. `root` is `/`, except in tests.
pub fn limits(root: &Path) -> Vec<Limit> {
    let groups = std::fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut limits = Vec::new();
    for (controllers, group) in groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        for files in [V1, V2].iter().filter(|files| controllers.split(',').any(|name| name == files.controller)) {
            // A container may have its own cgroup mounted as the root. Then only the last ancestor's folder exists.
            let mount = root.join("sys/fs/cgroup").join(files.controller);
            limits.extend(Path::new(group).ancestors().filter_map(|group| files.read(mount.join(group))));
        }
    }
    limits
}

impl CgroupFiles {
    fn read(&self, folder: PathBuf) -> Option<Limit> {
        let text = |file: &str| std::fs::read_to_string(folder.join(file)).unwrap_or_default();
        let (number, stat) = (|file: &str| text(file).trim().parse::<usize>().ok(), text("memory.stat"));
        let value = |key: &str| stat.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok());
        // Version 1 also reports the limit of ancestors that a container cannot see.
        let total =
            self.limits.iter().filter_map(|file| number(file)).chain(value("hierarchical_memory_limit")).min()?;
        let reclaimable = self.reclaimable.iter().filter_map(|key| value(key)).reduce(|sum, bytes| sum + bytes);
        // Some sandboxes have no `memory.stat`. Their usage may be all page cache, so it is taken as 0.
        let used = number(self.usage).zip(reclaimable).map_or(0, |(usage, cache)| usage.saturating_sub(cache));
        let metadata = folder.metadata().ok()?;
        Some(Limit { scope: Scope::Cgroup((metadata.dev(), metadata.ino())), total, used })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds a fake cgroup tree, and returns the total and the free bytes of each limit in it.
    fn limits_of(groups: &str, files: &[(&str, &str)]) -> Vec<(usize, usize)> {
        let root = tempfile::tempdir().unwrap();
        let files = files.iter().map(|&(name, text)| (format!("sys/fs/cgroup/{name}"), text));
        for (name, text) in files.chain([("proc/self/cgroup".into(), groups)]) {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        }
        limits(root.path()).iter().map(|limit| (limit.total, limit.free())).collect()
    }

    #[test]
    fn version_2_has_two_limits_and_a_parent_counts_the_siblings() {
        let files = [
            ("pod/us/memory.max", "900"),
            ("pod/us/memory.high", "700"),
            ("pod/us/memory.current", "150"),
            ("pod/us/memory.stat", "anon 100\nfile 50\ninactive_file 20\nactive_file 30"),
            ("pod/memory.max", "1000"),
            ("pod/memory.high", "max"),
            ("pod/memory.current", "950"),
            // Shared memory is counted under `file`, but cannot be reclaimed.
            (
                "pod/memory.stat",
                "anon 600\nfile 340\nshmem 200\ninactive_file 100\nactive_file 40\nslab_reclaimable 10",
            ),
            ("memory.max", "max"),
        ];
        assert_eq!(limits_of("0::/pod/us", &files), [(700, 600), (1000, 200)]);
        assert_eq!(limits_of("0::/elsewhere", &files), []);
    }

    #[test]
    fn a_cgroup_is_identified_by_its_inode_and_not_by_its_path() {
        let root = tempfile::tempdir().unwrap();
        let [own, moved] = ["own", "moved"].map(|name| root.path().join(name));
        let create = || {
            std::fs::create_dir(&own).unwrap();
            std::fs::write(own.join("memory.max"), "400").unwrap();
            V2.read(own.clone()).unwrap().scope
        };
        let first = create();
        std::fs::rename(&own, &moved).unwrap();
        assert_ne!(create(), first);
        assert_eq!(V2.read(moved).unwrap().scope, first);
    }

    #[test]
    fn a_container_sees_its_own_group_as_the_root() {
        let v1 = [
            ("memory/memory.limit_in_bytes", "9223372036854771712"),
            ("memory/memory.usage_in_bytes", "500"),
            ("memory/memory.stat", "active_file 1\nhierarchical_memory_limit 800\ntotal_active_file 300"),
        ];
        assert_eq!(limits_of("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/", &v1), [(800, 600)]);
        assert_eq!(limits_of("0::/", &[("memory.max", "400"), ("memory.current", "390")]), [(400, 400)]);
    }
}
