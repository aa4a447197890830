//! Loops over a register tile's rows or panels, written out by a macro.

/// Runs `body` for each `index` below the constant `count`, which is at most 6.
///
/// LLVM would unroll a `for` loop too, but only after a kernel has been inlined into one large function. There, each of
/// the hundreds of small loops takes it time in proportion to that function's size.
macro_rules! unrolled {
    ($index:ident, $count:expr, $body:block) => {
        unrolled!(@values $index, $count, $body, 0 1 2 3 4 5)
    };
    (@values $index:ident, $count:expr, $body:block, $($value:literal)*) => {{
        const { assert!($count <= 6) };
        $(if const { $value < $count } {
            let $index: usize = $value;
            $body
        })*
    }};
}
