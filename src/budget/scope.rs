//! Charges a request for the memory used to prepare it: parsing, template rendering, tokenizing and validation.
//!
//! The allocator measures how much the thread has allocated so far, so code only needs to announce a large allocation
//! before making it.

use std::cell::RefCell;
use std::sync::Arc;

use super::{Account, BudgetError, Reservation};
use crate::backend::allocator::net_bytes;

struct Scope {
    /// The thread's net allocated bytes when the scope began.
    start: isize,
    reservation: Reservation,
    refusal: Option<BudgetError>,
}

impl Scope {
    fn held(&self) -> usize {
        (net_bytes() - self.start).max(0) as usize
    }
}

thread_local! {
    static SCOPE: RefCell<Option<Scope>> = const { RefCell::new(None) };
}

/// Clears the thread's scope when dropped, so that a panic clears it too.
struct ScopeGuard;

impl Drop for ScopeGuard {
    fn drop(&mut self) {
        SCOPE.take();
    }
}

impl Account {
    /// Runs `work` with this thread's allocations charged to the account. The memory that is still allocated afterwards
    /// stays charged. If a reservation inside `work` was refused, that refusal is returned whatever `work` returned, so
    /// code in between may wrap it in its own error type.
    pub fn track<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> Result<T, BudgetError> {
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

/// Reserves `bytes` on top of what this thread has allocated in the current [`Account::track`] call, until that call
/// ends. It fails if the budget is exceeded or the client has disconnected. Outside of `track` it does nothing.
pub fn reserve_ahead(bytes: usize) -> Result<(), BudgetError> {
    SCOPE.with_borrow_mut(|scope| {
        let Some(scope) = scope else { return Ok(()) };
        let needed = scope.held().saturating_add(bytes);
        let outcome = scope.reservation.account.check_open().and_then(|()| scope.reservation.grow_to(needed));
        outcome.inspect_err(|&refusal| scope.refusal = Some(refusal))
    })
}

/// Like `Vec::reserve`, but within the budget. The capacity grows by a quarter, so that little of it is unused.
pub fn reserve<T>(list: &mut Vec<T>, more: usize) -> Result<(), BudgetError> {
    if list.len() + more > list.capacity() {
        let capacity = (list.len() + more).max(list.capacity() / 4 * 5 + 64);
        // While reallocating, the old and the new block may both exist, so the whole new capacity is reserved.
        reserve_ahead(capacity.saturating_mul(size_of::<T>()))?;
        list.reserve_exact(capacity - list.len());
    }
    Ok(())
}

/// Like `Vec::extend_from_slice`, but within the budget.
pub fn extend<T: Copy>(list: &mut Vec<T>, items: &[T]) -> Result<(), BudgetError> {
    reserve(list, items.len()).map(|()| list.extend_from_slice(items))
}

/// The account of the current [`Account::track`] call, or an unlimited account outside of one.
pub fn current_account() -> Arc<Account> {
    let account = SCOPE.with_borrow(|scope| scope.as_ref().map(|scope| Arc::clone(&scope.reservation.account)));
    account.unwrap_or_else(Account::unlimited)
}
