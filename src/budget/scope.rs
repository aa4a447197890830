//! Accounts for the work of preparing a request: parsing, rendering, tokenizing and checking.
//!
//! The allocator measures what the thread holds so far, so the code only announces its large allocations.

use std::cell::RefCell;
use std::sync::Arc;

use super::{Account, Refusal, Reservation};
use crate::backend::allocator::net_bytes;

struct Scope {
    start: isize,
    reservation: Reservation,
    refusal: Option<Refusal>,
}

impl Scope {
    fn held(&self) -> usize {
        (net_bytes() - self.start).max(0) as usize
    }
}

thread_local! {
    static SCOPE: RefCell<Option<Scope>> = const { RefCell::new(None) };
}

/// Ends the scope, also on a panic.
struct ScopeGuard;

impl Drop for ScopeGuard {
    fn drop(&mut self) {
        SCOPE.take();
    }
}

impl Account {
    /// Runs `work` at this account's expense, and charges it for what the result holds. A refusal inside is returned
    /// whatever `work` made of it, so callers in between may wrap it in errors of their own.
    pub fn track<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> Result<T, Refusal> {
        self.check_open()?;
        let _guard = ScopeGuard;
        SCOPE.set(Some(Scope { start: net_bytes(), reservation: self.empty_reservation(), refusal: None }));
        let result = work();
        let mut scope = SCOPE.take().expect("scopes do not nest");
        scope.refusal.map_or_else(|| scope.reservation.resize(scope.held()), Err)?;
        // The result's memory stays charged until the account is dropped.
        scope.reservation.bytes = 0;
        Ok(result)
    }
}

/// Reserves `bytes` beyond what this thread has allocated in [`Account::track`], until its end. It also fails once the
/// client has left. Outside of `track` it does nothing.
pub fn reserve_ahead(bytes: usize) -> Result<(), Refusal> {
    SCOPE.with_borrow_mut(|scope| {
        let Some(scope) = scope else { return Ok(()) };
        let needed = scope.held().saturating_add(bytes);
        let outcome = scope.reservation.account.check_open().and_then(|()| scope.reservation.grow_to(needed));
        outcome.inspect_err(|&refusal| scope.refusal = Some(refusal))
    })
}

/// Makes room for `more` items in a list, within the budget. It grows by a quarter, so that little is unused.
pub fn reserve<T>(list: &mut Vec<T>, more: usize) -> Result<(), Refusal> {
    if list.len() + more > list.capacity() {
        let capacity = (list.len() + more).max(list.capacity() / 4 * 5 + 64);
        // The allocator may hold the old block and the new one at once.
        reserve_ahead(capacity.saturating_mul(size_of::<T>()))?;
        list.reserve_exact(capacity - list.len());
    }
    Ok(())
}

pub fn extend<T: Copy>(list: &mut Vec<T>, items: &[T]) -> Result<(), Refusal> {
    reserve(list, items.len()).map(|()| list.extend_from_slice(items))
}

/// The account that this thread is working for, or else an unlimited one.
pub fn current_account() -> Arc<Account> {
    let account = SCOPE.with_borrow(|scope| scope.as_ref().map(|scope| Arc::clone(&scope.reservation.account)));
    account.unwrap_or_else(Account::unlimited)
}
