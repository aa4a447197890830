// The layout of a layer's cache, and of the step's queries. Both are f16, and places in them count values. A head has
// HEAD_WIDTH values in the activations. Here it has HEAD_SIZE, of which the rest stay 0.

const PAGE = 32u;
const GROUP = QUERY_HEADS / KV_HEADS;
// A page holds the KV heads, and each head its keys and then its values, token by token.
const HEAD_VALUES = PAGE * HEAD_SIZE;

fn keys_start(page: u32, kv_head: u32) -> u32 {
    return (page * KV_HEADS + kv_head) * 2u * HEAD_VALUES;
}

// The queries of a KV head follow each other, so a tile of them is one matrix. Query q is head q % GROUP of row
// q / GROUP.
fn query_start(rows: u32, kv_head: u32, query: u32) -> u32 {
    return (kv_head * rows * GROUP + query) * HEAD_SIZE;
}
