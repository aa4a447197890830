// The two products of `attention.wgsl` on cooperative matrices, which are loaded straight from the cache. The rows
// beyond a job's queries hold anything, and what is computed from them is never stored.

@group(1) @binding(0) var<storage> queries: array<f16>;
@group(2) @binding(0) var<storage> cache: array<f16>;

const QUERY_MATRICES = QUERIES / MATRIX;
const WEIGHTS_ROW = BLOCK + 8u;

var<workgroup> weights: array<f16, QUERIES * WEIGHTS_ROW>;

fn store_weights(query: u32, key: u32, four: vec4<f16>) {
    for (var i = 0u; i < 4u; i++) {
        weights[query * WEIGHTS_ROW + key + i] = four[i];
    }
}

// A subgroup multiplies two matrices of keys at a time with all queries.
fn compute_scores(place: Place, job: Job, block: u32) {
    let first_query = query_start(params.rows, job.kv_head, job.first_query);
    for (var key = 2u * MATRIX * place.subgroup; key < BLOCK; key += 2u * MATRIX * place.subgroups) {
        let page = page_keys(job, block + key);
        if page == PADDING {
            continue;
        }
        var sums = array<array<Sums, 2>, QUERY_MATRICES>();
        for (var dimension = 0u; dimension < HEAD_SIZE; dimension += MATRIX) {
            let at = page + key % PAGE * HEAD_SIZE + dimension;
            let first = coopLoad<Right>(&cache[at], HEAD_SIZE);
            let second = coopLoad<Right>(&cache[at + MATRIX * HEAD_SIZE], HEAD_SIZE);
            for (var i = 0u; i < QUERY_MATRICES; i++) {
                let rows = coopLoadT<Left>(&queries[first_query + i * MATRIX * HEAD_SIZE + dimension], HEAD_SIZE);
                sums[i][0] = coopMultiplyAdd(rows, first, sums[i][0]);
                sums[i][1] = coopMultiplyAdd(rows, second, sums[i][1]);
            }
        }
        for (var i = 0u; i < QUERY_MATRICES; i++) {
            coopStoreT(sums[i][0], &scores[i * MATRIX * SCORES_ROW + key], SCORES_ROW);
            coopStoreT(sums[i][1], &scores[i * MATRIX * SCORES_ROW + key + MATRIX], SCORES_ROW);
        }
    }
}

// Sets `block_sums`. A subgroup sums one matrix of dimensions at a time, and passes it on in place of the scores.
fn sum_values(place: Place, job: Job, block: u32) {
    var pages: array<u32, BLOCK / PAGE>;
    for (var page = 0u; page < BLOCK / PAGE; page++) {
        pages[page] = page_keys(job, block + page * PAGE);
    }
    for (var dimension = MATRIX * place.subgroup; dimension < HEAD_SIZE; dimension += MATRIX * place.subgroups) {
        var sums = array<Sums, QUERY_MATRICES>();
        for (var page = 0u; page < BLOCK / PAGE; page++) {
            if pages[page] == PADDING {
                continue;
            }
            for (var slot = 0u; slot < PAGE; slot += MATRIX) {
                let at = pages[page] + HEAD_VALUES + slot * HEAD_SIZE + dimension;
                let values = coopLoadT<Right>(&cache[at], HEAD_SIZE);
                for (var i = 0u; i < QUERY_MATRICES; i++) {
                    let rows = coopLoadT<Left>(&weights[i * MATRIX * WEIGHTS_ROW + page * PAGE + slot], WEIGHTS_ROW);
                    sums[i] = coopMultiplyAdd(rows, values, sums[i]);
                }
            }
        }
        for (var i = 0u; i < QUERY_MATRICES; i++) {
            coopStoreT(sums[i], &scores[i * MATRIX * SCORES_ROW + dimension], SCORES_ROW);
        }
    }
    workgroupBarrier();
    for (var item = 0u; item < ITEMS; item++) {
        let at = min(item_query(place.thread, item), QUERIES - 1u) * SCORES_ROW + item_dimension(place.thread, item);
        block_sums[item] = vec4(scores[at], scores[at + 1u], scores[at + 2u], scores[at + 3u]);
    }
    workgroupBarrier();
}
