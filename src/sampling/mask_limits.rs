//! Limits on the total size of sampling masks, which stay in memory until their responses have been sent.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::SamplingError;

/// The maximum numbers of token ids in masks, for one request and for the server. Clones share the server's count.
#[derive(Clone)]
pub struct MaskLimits {
    pub per_request: usize,
    pub total: usize,
    in_use: Arc<AtomicUsize>,
}

impl MaskLimits {
    pub fn new(per_request: Option<usize>, total: Option<usize>) -> Self {
        let per_request = per_request.unwrap_or(1 << 24);
        Self { per_request, total: total.unwrap_or(8 * per_request), in_use: Arc::default() }
    }
}

/// Counts the token ids in one request's masks. They count against the server's limit until this value is dropped.
pub struct MaskCount {
    ids: AtomicUsize,
    limits: MaskLimits,
}

impl MaskCount {
    pub fn new(limits: &MaskLimits) -> Self {
        Self { ids: AtomicUsize::new(0), limits: limits.clone() }
    }

    pub fn add(&self, ids: usize) -> Result<(), SamplingError> {
        let MaskLimits { per_request, total, ref in_use } = self.limits;
        match (self.ids.fetch_add(ids, Relaxed) + ids, in_use.fetch_add(ids, Relaxed) + ids) {
            (of_request, _) if of_request > per_request => Err(SamplingError::MasksTooLarge(per_request)),
            (_, of_server) if of_server > total => Err(SamplingError::MasksFillServer(total)),
            _ => Ok(()),
        }
    }
}

/// A clone belongs to another request, so its count starts at zero.
impl Clone for MaskCount {
    fn clone(&self) -> Self {
        Self::new(&self.limits)
    }
}

impl Drop for MaskCount {
    fn drop(&mut self) {
        self.limits.in_use.fetch_sub(*self.ids.get_mut(), Relaxed);
    }
}
