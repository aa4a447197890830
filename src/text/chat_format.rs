//! The markers with which a model structures a conversation. `chat` finds them in the model's template and tokenizer,
//! and the sampler and the engine know them only from here.

use super::Tokenizer;

/// A tag such as `<think>` or `[TOOL_CALLS]`. Its first byte does not occur in it again.
#[derive(Clone, Debug)]
pub struct Marker {
    pub text: &'static str,
    /// `None` if the model spells the tag with several tokens.
    pub id: Option<u32>,
}

impl Marker {
    /// Searches a stream of bytes for the marker's text. `matched` is the number of its bytes that the stream ends
    /// with, and is updated. If the marker ends within `bytes`, this returns the bytes that follow it.
    pub fn scan<'a>(&self, matched: &mut usize, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let text = self.text.as_bytes();
        for (at, &byte) in bytes.iter().enumerate() {
            *matched = if byte == text[*matched] { *matched + 1 } else { usize::from(byte == text[0]) };
            if *matched == text.len() {
                *matched = 0;
                return Some(&bytes[at + 1..]);
            }
        }
        None
    }
}

#[derive(Clone, Debug)]
pub struct ThinkingTags {
    pub open: Marker,
    pub close: Marker,
}

#[derive(Clone, Debug, Default)]
pub struct ChatFormat {
    /// `None` if the model does not think.
    pub thinking: Option<ThinkingTags>,
    pub call_open: Option<Marker>,
    /// A second tag that some models of a family write in its place.
    pub other_call_open: Option<Marker>,
    /// `None` if a call ends with its JSON.
    pub call_close: Option<Marker>,
    /// All the markers of tool calls, among them those above.
    pub call_markers: Vec<Marker>,
    /// The texts that start an assistant's turn, without the whitespace around them.
    pub assistant_headers: Vec<String>,
    /// The ids of the added tokens that the template writes and of the end tokens, in ascending order. Together with
    /// the special tokens, they structure a conversation.
    pub template_tokens: Vec<u32>,
}

impl ChatFormat {
    /// The ids of the markers that can occur within an assistant's turn.
    pub fn marker_ids(&self) -> impl Iterator<Item = u32> {
        let thinking = self.thinking.iter().flat_map(|tags| [tags.open.id, tags.close.id]).flatten();
        thinking.chain(self.call_tokens())
    }

    /// The ids of the tokens in the markup of tool calls.
    pub fn call_tokens(&self) -> impl Iterator<Item = u32> {
        self.call_markers.iter().filter_map(|marker| marker.id)
    }

    /// The tags that open a call.
    pub fn call_opens(&self) -> impl Iterator<Item = &Marker> {
        self.call_open.iter().chain(&self.other_call_open)
    }

    /// The token that opens a call, if there is no other way to open one.
    pub fn only_call_opener(&self) -> Option<u32> {
        self.call_open.as_ref().filter(|_| self.other_call_open.is_none())?.id
    }

    /// Like [`Marker::scan`], for any tag that opens a call.
    pub fn scan_call_open<'a>(&self, matched: &mut [usize; 2], bytes: &'a [u8]) -> Option<&'a [u8]> {
        let after_tag = self.call_opens().zip(&mut *matched).find_map(|(tag, matched)| tag.scan(matched, bytes))?;
        *matched = [0; 2];
        Some(after_tag)
    }

    /// If a prompt ends within an assistant's turn, returns the tokens after that turn's header, each with its bytes.
    /// The first may start within the header, and then has only its remaining bytes.
    pub fn open_turn<'a>(&self, tokenizer: &'a Tokenizer, prompt: &[u32]) -> Option<Vec<(u32, &'a [u8])>> {
        let ends_turn = |&id: &u32| {
            (tokenizer.is_special(id) || self.template_tokens.binary_search(&id).is_ok())
                && !self.marker_ids().any(|marker| marker == id)
        };
        // The header must end at the last token that could end a turn, or after it.
        let after_boundary = prompt.iter().rposition(ends_turn).map_or(0, |at| at + 1);
        let longest = self.assistant_headers.iter().map(String::len).max()?;
        let bytes_of = |tokens: &[u32]| Vec::from_iter(tokens.iter().flat_map(|&id| tokenizer.bytes(id)).copied());
        let mut tail = bytes_of(&prompt[after_boundary.saturating_sub(longest)..after_boundary]);
        let boundary = tail.len();
        tail.extend(bytes_of(&prompt[after_boundary..]));
        let ends_header =
            |&end: &usize| self.assistant_headers.iter().any(|text| tail[..end].ends_with(text.as_bytes()));
        // A header that holds the token before the boundary is the template's, and any later one is only text.
        let holds_boundary = |&end: &usize| {
            let is_across = |text: &String| end - boundary < text.len() && tail[..end].ends_with(text.as_bytes());
            boundary > 0 && self.assistant_headers.iter().any(is_across)
        };
        let near = boundary..=tail.len().min(boundary + longest);
        let end = near.into_iter().rfind(holds_boundary).or_else(|| (boundary..=tail.len()).rfind(ends_header));
        let mut in_header = end? - boundary;
        let turn = prompt[after_boundary..].iter().filter_map(|&id| {
            let bytes = tokenizer.bytes(id);
            let skipped = in_header.min(bytes.len());
            in_header -= skipped;
            (skipped < bytes.len()).then_some((id, &bytes[skipped..]))
        });
        Some(turn.collect())
    }
}
