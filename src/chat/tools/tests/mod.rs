mod harness;
mod parsing;
mod walks;
