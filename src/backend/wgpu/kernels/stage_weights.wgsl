// Expands a thread's step of weights into the stage. `row` is the upper of its two rows there, and `step` counts from
// the stage's first column, which starts a slice.
fn stage_step(row: u32, step: u32, codes: Codes) {
    stage_octet(row, 16u * step, expand(codes, step, 0u));
    stage_octet(row + 8u, 16u * step, expand(codes, step, 1u));
    stage_octet(row, 16u * step + 8u, expand(codes, step, 2u));
    stage_octet(row + 8u, 16u * step + 8u, expand(codes, step, 3u));
}
