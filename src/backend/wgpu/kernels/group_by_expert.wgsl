// Sorts the indices of the assignments by expert, and divides each expert's into tiles. The grid is one workgroup.
//
// The atomics leave the order of the experts, and of an expert's assignments, to chance. No result depends on either,
// because a matmul treats all rows alike, and stores each under the index of its assignment.

struct Params {
    // The number of rows that are not padding.
    tokens: u32,
    experts: u32,
    top_k: u32,
    tile_rows: u32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> data: array<u32>;
@group(1) @binding(0) var<storage> assignments: array<Assignment>;
@group(2) @binding(0) var<storage, read_write> sorted: array<u32>;
@group(3) @binding(0) var<storage, read_write> tiles: array<ExpertTile>;
@group(4) @binding(0) var<storage, read_write> tile_count: u32;

const THREADS = 256u;

// An expert's cursor first counts its assignments, and then is the place in `sorted` of its next one.
var<workgroup> cursors: array<atomic<u32>, MAX_EXPERTS>;
var<workgroup> sorted_used: atomic<u32>;
var<workgroup> tiles_used: atomic<u32>;

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let count = data[params.tokens] * params.top_k;
    for (var expert = place.thread; expert < params.experts; expert += THREADS) {
        atomicStore(&cursors[expert], 0u);
    }
    if place.thread == 0u {
        atomicStore(&sorted_used, 0u);
        atomicStore(&tiles_used, 0u);
    }
    workgroupBarrier();
    for (var index = place.thread; index < count; index += THREADS) {
        atomicAdd(&cursors[assignments[index].expert], 1u);
    }
    workgroupBarrier();
    for (var expert = place.thread; expert < params.experts; expert += THREADS) {
        let rows = atomicLoad(&cursors[expert]);
        let first = atomicAdd(&sorted_used, rows);
        atomicStore(&cursors[expert], first);
        var tile = atomicAdd(&tiles_used, div_ceil(rows, params.tile_rows));
        for (var row = 0u; row < rows; row += params.tile_rows) {
            tiles[tile] = ExpertTile(expert, first + row, min(params.tile_rows, rows - row));
            tile++;
        }
    }
    workgroupBarrier();
    for (var index = place.thread; index < count; index += THREADS) {
        sorted[atomicAdd(&cursors[assignments[index].expert], 1u)] = index;
    }
    if place.thread == 0u {
        tile_count = atomicLoad(&tiles_used);
    }
}
