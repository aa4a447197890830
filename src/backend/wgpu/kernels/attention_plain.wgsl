// The two products of `attention.wgsl`, without cooperative matrices.

@group(1) @binding(0) var<storage> queries: array<vec4<u32>>;
@group(2) @binding(0) var<storage> cache: array<vec4<u32>>;

var<workgroup> weights: array<array<vec4<f16>, BLOCK / 4u + 1u>, QUERIES>;

fn store_weights(query: u32, key: u32, four: vec4<f16>) {
    weights[query][key / 4u] = four;
}

fn add_products(sum: f32, left: vec4<f16>, right: vec4<f16>) -> f32 {
    let a = vec4<f32>(left);
    let b = vec4<f32>(right);
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

// A thread multiplies one key with all queries.
fn compute_scores(place: Place, job: Job, block: u32) {
    let position = block + place.thread;
    if position < job.start || position >= job.end {
        return;
    }
    let key = (page_keys(job, position) + position % PAGE * HEAD_SIZE) / 8u;
    let first_query = query_start(params.rows, job.kv_head, job.first_query) / 8u;
    var sums = array<f32, QUERIES>();
    for (var piece = 0u; piece < HEAD_SIZE / 8u; piece++) {
        let keys = eight_halves(cache[key + piece]);
        for (var pair = 0u; pair < QUERIES; pair += 2u) {
            if pair < job.queries {
                for (var query = pair; query < pair + 2u; query++) {
                    let own = eight_halves(queries[first_query + query * (HEAD_SIZE / 8u) + piece]);
                    sums[query] = add_products(add_products(sums[query], own.low, keys.low), own.high, keys.high);
                }
            }
        }
    }
    for (var query = 0u; query < QUERIES; query++) {
        scores[query * SCORES_ROW + place.thread] = sums[query];
    }
}

fn load_values(at: u32) -> vec4<f32> {
    let words = cache[at / 8u];
    return vec4<f32>(four_halves(select(words.xy, words.zw, at % 8u == 4u)));
}

// Sets `block_sums`.
fn sum_values(place: Place, job: Job, block: u32) {
    block_sums = array<vec4<f32>, ITEMS>();
    for (var page = 0u; page < BLOCK; page += PAGE) {
        let keys = page_keys(job, block + page);
        if keys == PADDING || item_query(place.thread, 0u) >= job.queries {
            continue;
        }
        for (var slot = 0u; slot < PAGE; slot += 4u) {
            for (var item = 0u; item < ITEMS; item++) {
                let at = keys + HEAD_VALUES + slot * HEAD_SIZE + item_dimension(place.thread, item);
                let four = vec4<f32>(weights[min(item_query(place.thread, item), QUERIES - 1u)][(page + slot) / 4u]);
                let first = fma(four.xxxx, load_values(at), block_sums[item]);
                let second = fma(four.yyyy, load_values(at + HEAD_SIZE), first);
                let third = fma(four.zzzz, load_values(at + 2u * HEAD_SIZE), second);
                block_sums[item] = fma(four.wwww, load_values(at + 3u * HEAD_SIZE), third);
            }
        }
    }
}
