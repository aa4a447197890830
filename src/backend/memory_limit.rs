//! One limit on the host memory that this process can use.

/// The device and inode numbers of a cgroup's folder. A path cannot identify a cgroup, because every container sees its
/// own as `/sys/fs/cgroup`.
pub type CgroupId = (u64, u64);

/// Which processes a memory limit covers.
#[derive(Debug, PartialEq)]
pub enum Scope {
    Machine,
    Cgroup(CgroupId),
    Process,
}

#[derive(Debug, PartialEq)]
pub struct Limit {
    pub scope: Scope,
    pub total: usize,
    /// The bytes in use, not counting the page cache, which the kernel can reclaim.
    pub used: usize,
}

impl Limit {
    pub fn free(&self) -> usize {
        self.total.saturating_sub(self.used)
    }
}
