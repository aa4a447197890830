//! Patterns for the markup of calls, and a matcher that reads one character at a time.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Piece {
    Word(&'static str),
    OneOf(&'static [&'static str]),
    /// A marker, which may be a token of its own.
    Tag(&'static str),
    /// The name of a function that may be called, between these two texts.
    Name(&'static str, &'static str),
    /// JSON's whitespace, or nothing.
    Space,
    /// The model's own id for a call, which is dropped.
    Id,
    /// This many of the following pieces may be left out together.
    Optional(usize),
}

pub fn is_space(character: char) -> bool {
    matches!(character, ' ' | '\t' | '\n' | '\r')
}

/// Alternative sequences of pieces. None may end with a piece that can be empty.
pub struct Phrases<'a> {
    pub alternatives: &'a [Vec<Piece>],
    pub names: &'a [String],
}

/// One way in which the text so far can be the start of a phrase.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    alternative: usize,
    /// The index of the name that the text has.
    pub name: Option<usize>,
    piece: usize,
    /// Which of the piece's texts is being read, and how many of its bytes have been.
    choice: usize,
    offset: usize,
}

pub enum Progress {
    Partial,
    Complete(Cursor),
    Failed,
}

impl Phrases<'_> {
    pub fn start(&self) -> Vec<Cursor> {
        let mut cursors = Vec::new();
        for alternative in 0..self.alternatives.len() {
            self.enter(Cursor { alternative, ..Cursor::default() }, 0, &mut cursors);
        }
        cursors
    }

    pub fn advance(&self, cursors: &mut Vec<Cursor>, character: char) -> Progress {
        let mut buffer = [0; 4];
        let read = character.encode_utf8(&mut buffer).as_bytes();
        for mut cursor in std::mem::take(cursors) {
            let text = match self.alternatives[cursor.alternative][cursor.piece] {
                Piece::Word(text) | Piece::Tag(text) => [text, "", ""],
                Piece::OneOf(texts) => [texts[cursor.choice], "", ""],
                Piece::Name(before, after) => {
                    cursor.name = Some(cursor.choice);
                    [before, &self.names[cursor.choice], after]
                }
                run => {
                    let is_in_id = character.is_ascii_alphanumeric() || matches!(character, '_' | '-');
                    if if run == Piece::Id { is_in_id } else { is_space(character) } {
                        self.enter(cursor, cursor.piece, cursors);
                    }
                    continue;
                }
            };
            let mut unread = text.iter().flat_map(|part| part.bytes()).skip(cursor.offset);
            if read.iter().all(|&byte| unread.next() == Some(byte)) {
                match unread.next() {
                    Some(_) => cursors.push(Cursor { offset: cursor.offset + read.len(), ..cursor }),
                    None => self.enter(cursor, cursor.piece + 1, cursors),
                }
            }
        }
        match cursors.iter().find(|cursor| cursor.piece == self.alternatives[cursor.alternative].len()) {
            Some(&cursor) => Progress::Complete(cursor),
            None if cursors.is_empty() => Progress::Failed,
            None => Progress::Partial,
        }
    }

    /// Adds the cursors at the start of a piece, and at the later pieces that the text may skip to.
    fn enter(&self, from: Cursor, piece: usize, cursors: &mut Vec<Cursor>) {
        let (choices, next) = match self.alternatives[from.alternative].get(piece) {
            Some(Piece::Optional(count)) => (0, [Some(piece + 1), Some(piece + 1 + count)]),
            Some(Piece::Space | Piece::Id) => (1, [Some(piece + 1), None]),
            Some(Piece::OneOf(texts)) => (texts.len(), [None; 2]),
            Some(Piece::Name(..)) => (self.names.len(), [None; 2]),
            Some(Piece::Word(_) | Piece::Tag(_)) | None => (1, [None; 2]),
        };
        cursors.extend((0..choices).map(|choice| Cursor { piece, choice, offset: 0, ..from }));
        next.into_iter().flatten().for_each(|piece| self.enter(from, piece, cursors));
    }
}
