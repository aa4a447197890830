//! The memory budget, which limits the memory that requests hold from the first byte of the body to the last byte of
//! the response.
//!
//! Each request has an [`Account`] with the server's [`Budget`]. Memory is reserved before it is allocated, and
//! dropping the [`Reservation`] releases it.

mod scope;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

pub use scope::{current_account, extend, reserve, reserve_ahead};

/// A request that holds at most this many bytes counts as small, and may use the headroom that large ones cannot.
const SMALL_REQUEST_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum BudgetError {
    #[error("the request needs more than this server's limit of {0} MiB for a request (limits.request_memory_mib)")]
    TooLarge(usize),
    #[error("open requests fill this server's limit of {0} MiB for all (limits.total_memory_mib); try again later")]
    Full(usize),
    #[error("the client has left")]
    ClientLeft,
}

pub struct Budget {
    per_request: usize,
    total: usize,
    held: AtomicUsize,
}

impl Budget {
    pub fn new(request_mib: usize, total_mib: usize) -> Arc<Self> {
        let mut budget = Self { per_request: request_mib << 20, total: total_mib << 20, held: AtomicUsize::new(0) };
        // A request that even an idle server could not fit must fail as too large, and not be told to retry.
        budget.per_request = budget.per_request.min(budget.ceiling(true, true));
        Arc::new(budget)
    }

    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    pub fn open_account(self: &Arc<Self>) -> Arc<Account> {
        let budget = Arc::clone(self);
        Arc::new(Account { budget, held: 0.into(), is_running: false.into(), is_closed: false.into() })
    }

    /// The total usage up to which a request may reserve memory. As the budget fills, large requests are refused before
    /// small ones, and new requests before running ones.
    fn ceiling(&self, is_large: bool, is_new: bool) -> usize {
        self.total / 16 * (16 - 2 * usize::from(is_large) - usize::from(is_new))
    }
}

/// The memory that one request has reserved.
pub struct Account {
    budget: Arc<Budget>,
    held: AtomicUsize,
    is_running: AtomicBool,
    is_closed: AtomicBool,
}

impl Account {
    /// An account without limits, for work that is not part of a client's request.
    pub fn unlimited() -> Arc<Self> {
        Budget::new(usize::MAX >> 22, usize::MAX >> 21).open_account()
    }

    /// The maximum number of bytes that this account may hold.
    pub fn limit(&self) -> usize {
        self.budget.per_request
    }

    pub fn empty_reservation(self: &Arc<Self>) -> Reservation {
        Reservation { account: Arc::clone(self), bytes: 0 }
    }

    pub fn reserve(self: &Arc<Self>, bytes: usize) -> Result<Reservation, BudgetError> {
        self.charge(bytes).map(|()| Reservation { account: Arc::clone(self), bytes })
    }

    /// Reserves `bytes` until the account itself is dropped.
    pub fn charge(&self, bytes: usize) -> Result<(), BudgetError> {
        let Budget { per_request, total, ref held } = *self.budget;
        let add = |counter: &AtomicUsize, max: usize| {
            counter.fetch_update(Relaxed, Relaxed, |held| held.checked_add(bytes).filter(|&sum| sum <= max))
        };
        let own = add(&self.held, per_request).map_err(|_| BudgetError::TooLarge(per_request >> 20))? + bytes;
        let ceiling = self.budget.ceiling(own > SMALL_REQUEST_BYTES, !self.is_running.load(Relaxed));
        if add(held, ceiling).is_err() {
            self.held.fetch_sub(bytes, Relaxed);
            return Err(BudgetError::Full(total >> 20));
        }
        Ok(())
    }

    fn release(&self, bytes: usize) {
        self.held.fetch_sub(bytes, Relaxed);
        self.budget.held.fetch_sub(bytes, Relaxed);
    }

    /// Records that the engine has accepted the request, which gives its reservations priority over those of new
    /// requests.
    pub fn mark_running(&self) {
        self.is_running.store(true, Relaxed);
    }

    /// Records that the client has disconnected, so that the preparation of its request stops at the next check.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    pub fn check_open(&self) -> Result<(), BudgetError> {
        if self.is_closed.load(Relaxed) { Err(BudgetError::ClientLeft) } else { Ok(()) }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.release(self.held.load(Relaxed));
    }
}

pub struct Reservation {
    account: Arc<Account>,
    bytes: usize,
}

impl Reservation {
    /// Grows the reservation to `bytes`. Does nothing if it is already at least that large.
    pub fn grow_to(&mut self, bytes: usize) -> Result<(), BudgetError> {
        if bytes > self.bytes {
            self.account.charge(bytes - self.bytes)?;
            self.bytes = bytes;
        }
        Ok(())
    }

    pub fn resize(&mut self, bytes: usize) -> Result<(), BudgetError> {
        self.grow_to(bytes)?;
        self.account.release(std::mem::replace(&mut self.bytes, bytes) - bytes);
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.account.release(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn large_new_requests_are_refused_first() {
        let budget = Budget::new(100, 160);
        let [first, second, small] = [(); 3].map(|()| budget.open_account());
        assert_eq!(first.charge(100 * MIB + 1), Err(BudgetError::TooLarge(100)));
        // The ceiling is 13/16 of 160 = 130 MiB for a large new request, and 14/16 = 140 MiB for a large running one.
        assert_eq!([first.charge(100 * MIB), second.charge(30 * MIB)], [Ok(()); 2]);
        assert_eq!(second.charge(1), Err(BudgetError::Full(160)));
        second.mark_running();
        assert_eq!([second.charge(10 * MIB), second.charge(1)], [Ok(()), Err(BudgetError::Full(160))]);
        assert_eq!([small.charge(MIB), small.charge(1)], [Ok(()), Err(BudgetError::Full(160))]);
        assert_eq!(Budget::new(100, 16).open_account().charge(14 * MIB), Err(BudgetError::TooLarge(13)));
    }

    #[test]
    fn track_charges_for_its_result_and_reports_an_ignored_refusal() {
        let budget = Budget::new(8, 100);
        let account = budget.open_account();
        let kept = account.track(|| {
            reserve_ahead(6 * MIB).unwrap();
            std::hint::black_box(vec![1u8; 3 * MIB]);
            std::hint::black_box(vec![1u8; 3 * MIB])
        });
        assert!(kept.is_ok() && (3 * MIB..3 * MIB + 999).contains(&budget.held()));
        assert_eq!(account.track(|| reserve_ahead(6 * MIB).is_ok()), Err(BudgetError::TooLarge(8)));
        account.close();
        assert_eq!(account.track(|| reserve_ahead(1).is_ok()), Err(BudgetError::ClientLeft));
        drop(account);
        assert_eq!(budget.held(), 0);
    }

    proptest! {
        #![proptest_config(crate::testing::cases(300))]

        #[test]
        fn the_total_is_the_sum_of_the_live_reservations(steps in prop::collection::vec((0..6usize, 0..9 * MIB), 0..40)) {
            let budget = Budget::new(8, 16);
            let accounts = [(); 3].map(|()| budget.open_account());
            let mut reservations: [_; 6] = std::array::from_fn(|at| accounts[at / 2].empty_reservation());
            let mut sizes = [0; 6];
            for (at, bytes) in steps {
                if reservations[at].resize(bytes).is_ok() {
                    sizes[at] = bytes;
                }
                prop_assert_eq!(budget.held(), sizes.iter().sum::<usize>());
                prop_assert!(budget.held() <= 16 * MIB && sizes.chunks(2).all(|own| own[0] + own[1] <= 8 * MIB));
            }
            drop(reservations);
            prop_assert_eq!(budget.held(), 0);
        }
    }
}
