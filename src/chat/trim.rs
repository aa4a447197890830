//! Trims whitespace from the ends of streamed text.

/// Holds trailing whitespace back until other text follows it.
#[derive(Clone, Default)]
pub struct Trimmer {
    held: String,
    /// Whether whitespace before the next text is kept. It always is once some text has been released.
    keeps_leading: bool,
}

impl Trimmer {
    pub fn keeping_leading_space() -> Self {
        Self { held: String::new(), keeps_leading: true }
    }

    /// Adds a piece of text, and returns the text that can be sent now.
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
