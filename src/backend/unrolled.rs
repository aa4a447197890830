//! Unrolls the kernels' short loops in the source, so that each index is a constant.

/// Runs `body` for each `index` below the constant `count`. That is at most 6, for a register tile's rows or panels,
/// or it is the literal 8, for the quads of a sub-block or the sub-blocks of a superblock.
///
/// LLVM would unroll a `for` loop too, but only after a kernel has been inlined into one large function. There, each of
/// the hundreds of small loops takes it time in proportion to that function's size.
macro_rules! unrolled {
    ($index:ident, 8, $body:block) => {
        unrolled!(@values $index, 8, $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident, $count:expr, $body:block) => {
        unrolled!(@values $index, $count, $body, 0 1 2 3 4 5)
    };
    (@values $index:ident, $count:expr, $body:block, $($value:literal)*) => {{
        const { assert!($count <= [$($value),*].len()) };
        $(if const { $value < $count } {
            let $index: usize = $value;
            $body
        })*
    }};
}
