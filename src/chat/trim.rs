//! Trims a text that arrives in pieces.

/// Holds whitespace back until more text follows it.
#[derive(Default)]
pub struct Trimmer {
    held: String,
    /// Whitespace before the next text is kept.
    keeps_leading: bool,
}

impl Trimmer {
    pub fn keeping_leading_space() -> Self {
        Self { held: String::new(), keeps_leading: true }
    }

    pub fn push(&mut self, text: &str) -> String {
        let text = if self.keeps_leading { text } else { text.trim_start() };
        let (trimmed, trailing) = text.split_at(text.trim_end().len());
        let released = if trimmed.is_empty() { String::new() } else { self.take_held() + trimmed };
        self.keeps_leading |= !trimmed.is_empty();
        self.held += trailing;
        released
    }

    pub fn take_held(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
