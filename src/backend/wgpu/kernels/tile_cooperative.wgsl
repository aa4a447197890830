// Multiplies the stages of `matmul_tiled.wgsl` on cooperative matrices. Each of the first TEAMS subgroups has two
// strips, and half of each *round* of 32 tokens.
//
// Metal cannot add two matrices, so a part's sums pass through workgroup memory, and the threads keep the totals.

// A matrix's rows must start at multiples of 16 bytes.
const STAGE_ROW = 64u + 8u;
const ROUNDS = TOKENS / 32u;
const ROW_MATRICES = 32u / MATRIX;
const ROUND_MATRICES = 16u / MATRIX;
const TOKEN_MATRICES = ROUNDS * ROUND_MATRICES;
const SUMS_ROW = 64u + 4u;
// In a round, a thread keeps one quad's totals for this many tokens.
const ROUND_TOTALS = 32u * 32u / THREADS;

var<workgroup> round_sums: array<f32, 32u * SUMS_ROW>;
var<private> sums: array<array<Sums, ROW_MATRICES>, TOKEN_MATRICES>;
var<private> totals: array<vec2<f32>, ROUNDS * ROUND_TOTALS>;

fn team_row(team: u32, i: u32) -> u32 {
    return team % 2u * 32u + i * MATRIX;
}

fn team_token(team: u32, j: u32) -> u32 {
    return j / ROUND_MATRICES * 32u + team / 2u * 16u + j % ROUND_MATRICES * MATRIX;
}

fn total_token(thread: u32, i: u32) -> u32 {
    return i * (THREADS / 32u) + thread / 32u;
}

fn multiply_stage(place: Place) {
    if place.subgroup >= TEAMS {
        return;
    }
    for (var column = 0u; column < 64u; column += MATRIX) {
        var rows: array<Left, ROW_MATRICES>;
        for (var i = 0u; i < ROW_MATRICES; i++) {
            rows[i] = coopLoadT<Left>(&stage[stage_index(team_row(place.subgroup, i), column)], STAGE_STRIDE);
        }
        for (var j = 0u; j < TOKEN_MATRICES; j++) {
            let at = stage_index(FIRST_INPUT_ROW + team_token(place.subgroup, j), column);
            let inputs = coopLoad<Right>(&stage[at], STAGE_STRIDE);
            for (var i = 0u; i < ROW_MATRICES; i++) {
                sums[j][i] = coopMultiplyAdd(rows[i], inputs, sums[j][i]);
            }
        }
    }
}

fn finish_round(place: Place, round: u32) {
    if place.subgroup < TEAMS {
        for (var j = 0u; j < ROUND_MATRICES; j++) {
            for (var i = 0u; i < ROW_MATRICES; i++) {
                let at = team_token(place.subgroup, j) * SUMS_ROW + team_row(place.subgroup, i);
                coopStore(sums[round * ROUND_MATRICES + j][i], &round_sums[at], SUMS_ROW);
                sums[round * ROUND_MATRICES + j][i] = Sums();
            }
        }
    }
    workgroupBarrier();
    for (var i = 0u; i < ROUND_TOTALS; i++) {
        let at = total_token(place.thread, i) * SUMS_ROW + place.thread / 8u % 4u * 16u + place.thread % 8u;
        totals[round * ROUND_TOTALS + i] += vec2(round_sums[at], round_sums[at + 8u]);
    }
}

fn finish_part(place: Place) {
    finish_round(place, 0u);
    if ROUNDS == 2u {
        workgroupBarrier();
        finish_round(place, ROUNDS - 1u);
    }
}

fn store_totals(place: Place, tile: Tile) {
    let strip = 4u * place.group.y + place.thread / 8u % 4u;
    for (var i = 0u; i < ROUNDS * ROUND_TOTALS; i++) {
        store_pair(tile, total_token(place.thread, i), strip, place.thread % 8u, totals[i]);
    }
}
