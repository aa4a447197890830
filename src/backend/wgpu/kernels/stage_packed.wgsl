// A matmul's operands in workgroup memory, as vectors. It has STAGE_ROWS rows of STAGE_ROW values.

const STAGE_STRIDE = STAGE_ROW / 4u;
var<workgroup> stage: array<vec4<f16>, STAGE_ROWS * STAGE_STRIDE>;

fn stage_index(row: u32, column: u32) -> u32 {
    return row * STAGE_STRIDE + column / 4u;
}

fn stage_octet(row: u32, column: u32, values: Eight) {
    stage[stage_index(row, column)] = values.low;
    stage[stage_index(row, column) + 1u] = values.high;
}
