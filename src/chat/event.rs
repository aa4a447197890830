//! The parts of an answer, in the order in which they are generated. Every protocol writes its response from these.

/// No event holds an empty text.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Reasoning(String),
    Text(String),
    /// A call begins, of the function with this name.
    CallStart(String),
    /// A piece of the JSON object that holds the current call's arguments.
    Arguments(String),
    /// The call is complete. One that was cut off has no such event, and is the last thing in its answer.
    CallEnd,
}
