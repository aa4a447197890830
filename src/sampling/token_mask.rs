//! The set of tokens that the constraints allow at one position.

use llguidance::toktrie::SimpleVob;

use super::SamplingContext;

#[derive(Clone)]
pub struct TokenMask {
    /// The mask never allows an id at or above this number.
    pub num_valid_ids: usize,
    /// `None` allows every valid id that is not in `banned`.
    allowed: Option<SimpleVob>,
    /// In ascending order. This list is empty when `allowed` is set.
    banned: Vec<u32>,
    /// The number of allowed ids.
    pub num_allowed: usize,
}

impl TokenMask {
    /// Allows every token that the tokenizer has.
    pub fn unconstrained(context: &SamplingContext) -> Self {
        Self::below(context, usize::MAX)
    }

    /// Allows every token that the tokenizer has, up to the end of a row of `width` logits.
    pub fn below(context: &SamplingContext, width: usize) -> Self {
        let num_valid_ids = context.num_valid_ids().min(width);
        let mut mask = Self { num_valid_ids, allowed: None, banned: Vec::new(), num_allowed: num_valid_ids };
        mask.ban(context.tokenizer.unused_ids().iter().copied());
        mask
    }

    /// Whether every id below `num_valid_ids` is allowed.
    pub fn is_unconstrained(&self) -> bool {
        self.num_allowed == self.num_valid_ids
    }

    pub fn allows(&self, id: u32) -> bool {
        (id as usize) < self.num_valid_ids
            && self.banned.binary_search(&id).is_err()
            && self.allowed.as_ref().is_none_or(|allowed| allowed.is_allowed(id))
    }

    /// Returns the allowed ids, if the mask has an allow-list of at most `limit` tokens.
    pub fn allowed_ids_if_few(&self, limit: usize) -> Option<Vec<u32>> {
        self.allowed.as_ref().filter(|_| self.num_allowed <= limit).map(SimpleVob::to_list)
    }

    /// Sets the logits of the tokens that are not allowed to minus infinity.
    pub fn apply(&self, logits: &mut [f32]) {
        self.banned.iter().for_each(|&id| logits[id as usize] = f32::NEG_INFINITY);
        let words = self.allowed.as_ref().map_or(&[][..], SimpleVob::as_slice);
        for (logits, &word) in logits.chunks_mut(32).zip(words).filter(|&(_, &word)| word != u32::MAX) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }

    /// Removes `ids` from the allowed tokens, and returns how many tokens that removed.
    pub fn ban(&mut self, ids: impl IntoIterator<Item = u32>) -> usize {
        let mut ids: Vec<u32> = ids.into_iter().filter(|&id| self.allows(id)).collect();
        ids.sort_unstable();
        ids.dedup();
        match &mut self.allowed {
            Some(allowed) => ids.iter().for_each(|&id| allowed.disallow_token(id)),
            None => {
                self.banned.extend(&ids);
                self.banned.sort_unstable();
            }
        }
        self.num_allowed -= ids.len();
        ids.len()
    }

    /// Removes all tokens that are not in `set`, and returns how many tokens that removed.
    pub fn keep_only(&mut self, mut set: SimpleVob) -> usize {
        self.banned.drain(..).for_each(|id| set.disallow_token(id));
        if let Some(allowed) = &self.allowed {
            set.and(allowed);
        }
        let previous_count = std::mem::replace(&mut self.num_allowed, set.num_set());
        self.allowed = Some(set);
        previous_count.saturating_sub(self.num_allowed)
    }
}
