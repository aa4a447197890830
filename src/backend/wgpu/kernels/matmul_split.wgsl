// The end of the kernels for few rows. Their workgroup takes one strip, and all parts of the inputs at once, so that a
// narrow matrix still fills the GPU. This is split-K within a workgroup.

// The sums of each part and token with the strip's 16 rows.
var<workgroup> part_sums: array<f32, PARTS * TOKENS * 16u>;

fn add_parts_and_store(place: Place, tile: Tile) {
    workgroupBarrier();
    for (var item = place.thread; item < 8u * tile.rows; item += THREADS) {
        var sums = vec2(0.0);
        for (var part = 0u; part < params.parts; part++) {
            let at = (part * TOKENS + item / 8u) * 16u + item % 8u;
            sums += vec2(part_sums[at], part_sums[at + 8u]);
        }
        store_pair(tile, item / 8u, place.group.y, item % 8u, sums);
    }
}
