// Paged attention for spans of any length, with an online softmax as in FlashAttention. A workgroup runs one job of
// `gpu/attention_jobs.rs` at a time, for up to QUERIES queries. The grid is (KV heads, any number of workgroups).
//
// It takes the context in *blocks* of 128 absolute positions, whose scores exist only in workgroup memory. Each block
// has a softmax of its own. Blocks are merged into their segment, and segments into the job's result, from first to
// last. What a query masks gets a weight of exactly 0, so its bits depend neither on its tile nor on split-KV.
//
// `attention_plain.wgsl` or `attention_cooperative.wgsl` does the two products.

struct Params {
    // The header of the list of jobs, and the place from which offsets count.
    header: u32,
    lists: u32,
    // A long dispatch is cut into `shares`, and this one runs every job whose index leaves the remainder `share`.
    share: u32,
    shares: u32,
    rows: u32,
    scale: f32,
    // A query sees this many positions, which include its own.
    window: u32,
    gates: u32,
    gate_stride: u32,
    output_stride: u32,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> data: array<u32>;
@group(3) @binding(0) var<storage> qkv: array<f32>;
@group(4) @binding(0) var<storage, read_write> partials: array<f32>;
@group(5) @binding(0) var<storage, read_write> output: array<f16>;

const THREADS = 128u;
const BLOCK = 128u;
const SCORES_ROW = max(BLOCK, HEAD_SIZE) + 4u;
// A thread keeps the sums of up to ITEMS items, each of which is four dimensions of a query.
const HEAD_ITEMS = HEAD_SIZE / 4u;
const ITEMS = (QUERIES * HEAD_ITEMS + THREADS - 1u) / THREADS;

struct Job {
    first_query: u32,
    queries: u32,
    row_to_position: u32,
    pages: u32,
    start: u32,
    end: u32,
    partial: u32,
    kv_head: u32,
}

var<workgroup> scores: array<f32, QUERIES * SCORES_ROW>;
// For each query, `xy` merges the block into the segment, and `zw` the segment into the result.
var<workgroup> merge_factors: array<vec4<f32>, QUERIES>;
var<workgroup> results: array<Softmax, QUERIES>;
var<private> block_sums: array<vec4<f32>, ITEMS>;

fn item_query(thread: u32, item: u32) -> u32 {
    return (thread + item * THREADS) / HEAD_ITEMS;
}

fn item_dimension(thread: u32, item: u32) -> u32 {
    return (thread + item * THREADS % HEAD_ITEMS) % HEAD_ITEMS * 4u;
}

fn load_job(index: u32, kv_head: u32) -> Job {
    let at = params.lists + data[params.header] + 7u * index;
    return Job(data[at], data[at + 1u], data[at + 2u], data[at + 3u], data[at + 4u], data[at + 5u], data[at + 6u],
        kv_head);
}

// The first key of the page that holds `position`, or PADDING if the job does not read that page.
fn page_keys(job: Job, position: u32) -> u32 {
    let page = position / PAGE;
    if page < job.start / PAGE || page * PAGE >= job.end {
        return PADDING;
    }
    return keys_start(data[params.lists + job.pages + page], job.kv_head);
}

// This mirrors `segment_length` in `gpu/attention_jobs.rs`.
fn starts_segment(position: u32) -> bool {
    let seen = max(min(position, params.window), BLOCK * SEGMENTS_PER_DOUBLING);
    return (position & ((1u << firstLeadingBit(seen)) / SEGMENTS_PER_DOUBLING - 1u)) == 0u;
}

// Four scores of a query. `distance` is from the block's start to the query, and for a later key it wraps around.
fn masked_scores(query: u32, key: u32, distance: u32) -> vec4<f32> {
    let at = query * SCORES_ROW + key;
    let scaled = vec4(scores[at], scores[at + 1u], scores[at + 2u], scores[at + 3u]) * rounded(LOG2_E * params.scale);
    let is_seen = distance - key - vec4(0u, 1u, 2u, 3u) < vec4(params.window);
    return select(vec4(2.0 * MASKED), rounded_four(scaled), is_seen);
}

// Turns a query's scores into the weights of the block's values. Four neighbouring threads share a query.
fn weigh(job: Job, thread: u32, block: u32) -> Softmax {
    let query = thread / 4u;
    let distance = (job.first_query + query) / GROUP + job.row_to_position - block;
    var largest = vec4(MASKED);
    for (var key = 0u; key < BLOCK; key += 16u) {
        largest = max(largest, masked_scores(query, key + thread % 4u * 4u, distance));
    }
    var max_score = max(max(largest.x, largest.y), max(largest.z, largest.w));
    max_score = max(max_score, subgroupShuffleXor(max_score, 1u));
    max_score = max(max_score, subgroupShuffleXor(max_score, 2u));
    var sums = vec4(0.0);
    for (var key = 0u; key < BLOCK; key += 16u) {
        let gaps = masked_scores(query, key + thread % 4u * 4u, distance) - max_score;
        let weights = vec4(weight_of(gaps.x), weight_of(gaps.y), weight_of(gaps.z), weight_of(gaps.w));
        store_weights(query, key + thread % 4u * 4u, vec4<f16>(weights));
        sums = rounded_four(sums + weights);
    }
    var exp_sum = rounded(rounded(sums.x + sums.y) + rounded(sums.z + sums.w));
    exp_sum = rounded(exp_sum + subgroupShuffleXor(exp_sum, 1u));
    return Softmax(max_score, exp_sum + subgroupShuffleXor(exp_sum, 2u));
}

fn store_item(job: Job, query: u32, dimension: u32, sums: vec4<f32>) {
    if job.partial == PADDING {
        store_output(job.kv_head, job.first_query + query, dimension, sums, results[query].exp_sum);
        return;
    }
    let start = partial_start(job.partial + query, job.kv_head);
    for (var i = 0u; i < 4u; i++) {
        partials[start + dimension + i] = sums[i];
    }
    if dimension == 0u {
        partials[start + HEAD_SIZE] = results[query].max_score;
        partials[start + HEAD_SIZE + 1u] = results[query].exp_sum;
    }
}

fn run_job(place: Place, job: Job) {
    let has_query = place.thread / 4u < job.queries;
    let is_first_of_query = has_query && place.thread % 4u == 0u;
    var segment = EMPTY_SOFTMAX;
    var total = EMPTY_SOFTMAX;
    var segment_sums = array<vec4<f32>, ITEMS>();
    var total_sums = array<vec4<f32>, ITEMS>();
    for (var block = job.start / BLOCK * BLOCK; block < job.end; block += BLOCK) {
        let ends_segment = block + BLOCK >= job.end || starts_segment(block + BLOCK);
        compute_scores(place, job, block);
        workgroupBarrier();
        if has_query {
            var factors = vec4(merge_softmax(&segment, weigh(job, place.thread, block)), 0.0, 0.0);
            if ends_segment {
                factors = vec4(factors.xy, merge_softmax(&total, segment));
                segment = EMPTY_SOFTMAX;
            }
            if is_first_of_query {
                merge_factors[place.thread / 4u] = factors;
                results[place.thread / 4u] = total;
            }
        }
        workgroupBarrier();
        sum_values(place, job, block);
        for (var item = 0u; item < ITEMS; item++) {
            let factors = merge_factors[min(item_query(place.thread, item), job.queries - 1u)];
            segment_sums[item] = merge_sums(segment_sums[item], block_sums[item], factors.xy);
            if ends_segment {
                total_sums[item] = merge_sums(total_sums[item], segment_sums[item], factors.zw);
                segment_sums[item] = vec4(0.0);
            }
        }
    }
    for (var item = 0u; item < ITEMS; item++) {
        if item_query(place.thread, item) < job.queries {
            store_item(job, item_query(place.thread, item), item_dimension(place.thread, item), total_sums[item]);
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    opaque_zero = place.group.z;
    let first = place.group.y * params.shares + params.share;
    for (var index = first; index < data[params.header + 1u]; index += place.groups.y * params.shares) {
        run_job(place, load_job(index, place.group.x));
    }
}
