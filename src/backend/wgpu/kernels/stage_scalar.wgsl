// A matmul's operands in workgroup memory, as scalars, since Metal loads a matrix from nothing else. It has STAGE_ROWS
// rows of STAGE_ROW values.

const STAGE_STRIDE = STAGE_ROW;
var<workgroup> stage: array<f16, STAGE_ROWS * STAGE_STRIDE>;

fn stage_index(row: u32, column: u32) -> u32 {
    return row * STAGE_STRIDE + column;
}

fn stage_four(at: u32, values: vec4<f16>) {
    stage[at] = values.x;
    stage[at + 1u] = values.y;
    stage[at + 2u] = values.z;
    stage[at + 3u] = values.w;
}

fn stage_octet(row: u32, column: u32, values: Eight) {
    stage_four(stage_index(row, column), values.low);
    stage_four(stage_index(row, column) + 4u, values.high);
}
