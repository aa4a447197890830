//! The markup around the arguments of a call. The grammar and the parser are both made from this description, so they
//! agree on what a call is.

use super::dialect::{ARGS_TAG, CALL_ID_TAG, PYTHON_TAG, ToolDialect};
use super::phrase::Piece::{self, Id, Name, OneOf, Optional, Space, Tag, Word};

/// Calls are written as `open start head link ARGUMENTS end (separator head link ARGUMENTS end)* finish`.
#[derive(Debug, Default)]
pub struct Syntax {
    pub start: Vec<Piece>,
    /// Names the function. Text is a call once it has reached the end of a head.
    pub head: Vec<Piece>,
    pub link: Vec<Piece>,
    pub end: Vec<Piece>,
    /// Empty if each call has an opening tag of its own.
    pub separator: Vec<Piece>,
    pub finish: Vec<Piece>,
}

impl Syntax {
    /// The pieces from an opening tag, if there is one, to the end of the first head.
    pub fn opening(&self, tag: Option<&'static str>) -> Vec<Piece> {
        tag.map(Tag).iter().chain(&self.start).chain(&self.head).copied().collect()
    }

    pub fn of(dialect: ToolDialect) -> Self {
        // These pieces end where JSON's own tokens do, so that one lexer can follow a call and a JSON answer at once.
        let key = |quoted| [Word(quoted), Space, Word(":"), Space];
        let (brace, comma, quote) = ([Word("{"), Space], [Space, Word(","), Space], "\"");
        let name = [&key(r#""name""#)[..], &[Name(quote, quote)]].concat();
        let close = Vec::from_iter(dialect.close().into_iter().flat_map(|tag| [Space, Tag(tag)]));
        let object = Self {
            head: [&brace[..], &name].concat(),
            link: [&comma[..], &key(r#""arguments""#)].concat(),
            end: vec![Space, Word("}")],
            ..Self::default()
        };
        match dialect {
            ToolDialect::Hermes => Self { start: vec![Space], end: [&object.end[..], &close].concat(), ..object },
            ToolDialect::Xml => {
                Self { start: vec![Space], head: vec![Name("<function=", ">")], end: close, ..Self::default() }
            }
            ToolDialect::SmolLm2 | ToolDialect::Mistral | ToolDialect::Granite => {
                let id = optional(&[&comma[..], &key(r#""id""#), &[Word(quote), Id, Word(quote)]].concat());
                Self {
                    start: vec![Space, Word("["), Space],
                    end: if dialect == ToolDialect::Mistral { [id, object.end].concat() } else { object.end },
                    separator: comma.into(),
                    finish: [&[Space, Word("]")][..], &close].concat(),
                    ..object
                }
            }
            ToolDialect::MistralArgs => Self {
                head: [&[Name("", "")][..], &optional(&[Tag(CALL_ID_TAG), Id]), &[Tag(ARGS_TAG)]].concat(),
                link: vec![Space],
                ..Self::default()
            },
            ToolDialect::Llama3 => {
                let kind = optional(&[&key(r#""type""#)[..], &[Word(r#""function""#)], &comma].concat());
                // No tag announces a call, so only this key tells it from other JSON with a name. With its colon, the
                // key is longer than an answer's JSON string, and the greedy lexer then follows only the call.
                let arguments = [OneOf(&[r#""parameters":"#, r#""arguments":"#])];
                Self {
                    start: optional(&[Tag(PYTHON_TAG), Space]),
                    head: [&brace[..], &kind, &name, &comma, &arguments].concat(),
                    link: vec![Space],
                    separator: vec![Space, Word(";"), Space],
                    ..object
                }
            }
        }
    }
}

fn optional(pieces: &[Piece]) -> Vec<Piece> {
    [&[Optional(pieces.len())], pieces].concat()
}
