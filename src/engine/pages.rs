//! The cache's book-keeping: who holds each page, and which pages can be found again by their tokens. It holds no
//! tensors.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::backend::{PAGE_TOKENS, PageId};

/// What comes before a page.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Prefix {
    /// Nothing. Sequences with different salts share no page.
    Start(Option<Arc<str>>),
    /// The published page with this serial number, which no other content ever gets.
    After(u64),
}

/// The map hashes this and then compares it whole, so a collision of hashes cannot yield a wrong page.
type Key = (Prefix, [u32; PAGE_TOKENS]);

#[derive(Default)]
struct Page {
    holders: usize,
    published: Option<(Key, u64)>,
    /// Its key in `Pages::idle`, while it is there.
    idle_since: u64,
}

pub struct Pages {
    capacity: usize,
    /// The pages that were ever used. The others have never been touched.
    pages: Vec<Page>,
    by_content: HashMap<Key, PageId>,
    /// Used before, and holding nothing of value.
    blank: Vec<PageId>,
    /// Published and not held, by the time of their release.
    idle: BTreeMap<u64, PageId>,
    clock: u64,
}

impl Pages {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            pages: Vec::new(),
            by_content: HashMap::new(),
            blank: Vec::new(),
            idle: BTreeMap::new(),
            clock: 0,
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The pages that nobody holds.
    pub fn available(&self) -> usize {
        self.capacity - self.pages.len() + self.blank.len() + self.idle.len()
    }

    pub fn holders(&self, page: PageId) -> usize {
        self.pages[page as usize].holders
    }

    /// Prefers a blank page to an untouched one, and either to evicting the page that has been idle longest.
    pub fn allocate(&mut self) -> Option<PageId> {
        let page = match self.blank.pop() {
            Some(page) => page,
            None if self.pages.len() < self.capacity => {
                self.pages.push(Page::default());
                self.pages.len() as PageId - 1
            }
            None => self.idle.pop_first()?.1,
        };
        if let Some((key, _)) = self.pages[page as usize].published.take() {
            self.by_content.remove(&key);
        }
        self.pages[page as usize].holders = 1;
        Some(page)
    }

    pub fn hold(&mut self, page: PageId) {
        let page = &mut self.pages[page as usize];
        if page.holders == 0 {
            self.idle.remove(&page.idle_since);
        }
        page.holders += 1;
    }

    pub fn release(&mut self, id: PageId) {
        let page = &mut self.pages[id as usize];
        page.holders -= 1;
        match page.holders {
            0 if page.published.is_some() => {
                self.clock += 1;
                page.idle_since = self.clock;
                self.idle.insert(self.clock, id);
            }
            0 => self.blank.push(id),
            _ => {}
        }
    }

    /// The published page that holds `tokens` after `prefix`.
    pub fn find(&self, prefix: Prefix, tokens: &[u32; PAGE_TOKENS]) -> Option<PageId> {
        self.by_content.get(&(prefix, *tokens)).copied()
    }

    /// The prefix of whatever follows a published page.
    pub fn after(&self, page: PageId) -> Prefix {
        Prefix::After(self.pages[page as usize].published.as_ref().expect("only a published page is a prefix").1)
    }

    /// Makes a full, held page findable. If its content is published already, the caller's hold moves to that page.
    #[must_use]
    pub fn publish(&mut self, page: PageId, prefix: Prefix, tokens: &[u32; PAGE_TOKENS]) -> PageId {
        let key = (prefix, *tokens);
        if let Some(&twin) = self.by_content.get(&key) {
            self.hold(twin);
            self.release(page);
            return twin;
        }
        self.clock += 1;
        self.pages[page as usize].published = Some((key.clone(), self.clock));
        self.by_content.insert(key, page);
        page
    }
}
