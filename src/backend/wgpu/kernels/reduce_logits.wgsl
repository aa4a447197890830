// Computes what the sampling pipeline needs from a row of logits, so that the row can stay on the GPU. A workgroup
// handles one query, and a thread four logits at a time.

struct Params {
    width: u32,
    stride: u32,
    queries: u32,
    // The place from which the offsets of requested ids count.
    lists: u32,
}

struct Candidate {
    id: u32,
    logit: f32,
}

// These two mirror their namesakes in `gpu/logits_reduce.rs`.
struct ReduceQuery {
    row: u32,
    vocab_size: u32,
    flags: u32,
    inverse_temperature: f32,
    noise: vec2<u32>,
    requested: u32,
    requested_count: u32,
}

struct ReduceResult {
    // This may exceed MAX_SHORTLIST, and the shortlist is then unusable.
    shortlist_len: u32,
    is_complete: u32,
    is_invalid: u32,
    max_logit: f32,
    mass: f32,
    weighted_gap: f32,
    tempered_mass: f32,
    noise_bound: f32,
    shortlist: array<Candidate, MAX_SHORTLIST>,
    contenders: array<Candidate, CONTENDERS>,
    requested: array<f32, MAX_REQUESTED>,
}

var<immediate> params: Params;
@group(0) @binding(0) var<storage> logits: array<vec4<f32>>;
@group(1) @binding(0) var<storage> data: array<u32>;
@group(2) @binding(0) var<storage, read_write> results: array<ReduceResult>;

const THREADS = 256u;
const CONTENDERS = 32u;
// Each thread finds four maxima of its logits, and the maximum with this rank is the threshold. The shortlist is every
// token above the threshold, which is about a tenth more tokens than the rank.
const THRESHOLD_RANK = 160u;
const COMPUTE_MASS = 1u;
const COMPUTE_CONTENDERS = 2u;
// It is below every logit that a matmul of f16 factors can give, and stands for minus infinity.
const LOWEST = -1e30;
// The loads of this many vectors are all in flight before the first is used.
const BATCH = 4u;

// A thread's best token by Gumbel-max score, and the score of its second best.
struct Draw {
    winner: Candidate,
    top: f32,
    runner_up: f32,
}

var<workgroup> shortlist_len: atomic<u32>;
var<workgroup> counts_by_bit: array<atomic<u32>, 32>;
var<workgroup> draws: array<Draw, THREADS>;

fn load_query(index: u32) -> ReduceQuery {
    let at = params.queries + 8u * index;
    let noise = vec2(data[at + 4u], data[at + 5u]);
    return ReduceQuery(data[at], data[at + 1u], data[at + 2u], bitcast<f32>(data[at + 3u]), noise, data[at + 6u],
        data[at + 7u]);
}

fn ids_from(first: u32) -> vec4<u32> {
    return first + vec4(0u, 1u, 2u, 3u);
}

fn batch_id(first: u32, i: u32) -> u32 {
    return first + 4u * THREADS * i;
}

// The ids from `count` on get LOWEST.
fn load_batch(row: u32, first: u32, count: u32) -> array<vec4<f32>, BATCH> {
    var batch: array<vec4<f32>, BATCH>;
    for (var i = 0u; i < BATCH; i++) {
        let bits = bitcast<vec4<u32>>(logits[(row * params.stride + min(batch_id(first, i), count - 1u)) / 4u]);
        let exists = ids_from(batch_id(first, i)) < vec4(count);
        batch[i] = bitcast<vec4<f32>>(select(bitcast<vec4<u32>>(vec4(LOWEST)), bits, exists));
    }
    return batch;
}

fn sum_of(terms: vec4<f32>) -> f32 {
    return (terms.x + terms.y) + (terms.z + terms.w);
}

// The sort key of the maximum with THRESHOLD_RANK, found by bisection.
fn find_threshold(place: Place, maxima: vec4<f32>) -> u32 {
    let keys = vec4(sort_key(maxima.x), sort_key(maxima.y), sort_key(maxima.z), sort_key(maxima.w));
    var found = 0u;
    for (var turn = 0u; turn < 32u; turn++) {
        let guess = found | (0x80000000u >> turn);
        let count = subgroupAdd(dot(vec4<u32>(keys >= vec4(guess)), vec4(1u)));
        if place.lane == 0u {
            atomicAdd(&counts_by_bit[turn], count);
        }
        workgroupBarrier();
        found = select(found, guess, atomicLoad(&counts_by_bit[turn]) >= THRESHOLD_RANK);
    }
    return found;
}

fn exp_of(gaps: vec4<f32>) -> vec4<f32> {
    return select(exp(max(gaps, vec4(-85.0))), vec4(0.0), gaps < vec4(-85.0));
}

// Writes the sums and the shortlist. The order of the shortlist varies from run to run, so the host sorts it.
fn sum_and_shortlist(place: Place, query: ReduceQuery, max_logit: f32, threshold: u32) {
    let result = &results[place.group.x];
    var mass = vec4(0.0);
    var weighted_gap = vec4(0.0);
    var tempered_mass = vec4(0.0);
    for (var first = 4u * place.thread; first < params.width; first += 4u * THREADS * BATCH) {
        let batch = load_batch(query.row, first, params.width);
        for (var i = 0u; i < BATCH; i++) {
            let gaps = batch[i] - max_logit;
            let weights = exp_of(gaps);
            mass += weights;
            weighted_gap = fma(weights, gaps, weighted_gap);
            if (query.flags & COMPUTE_MASS) != 0u {
                let can_be_drawn = ids_from(batch_id(first, i)) < vec4(query.vocab_size);
                tempered_mass += select(vec4(0.0), exp_of(gaps * query.inverse_temperature), can_be_drawn);
            }
            for (var j = 0u; j < 4u; j++) {
                if sort_key(batch[i][j]) > threshold {
                    let index = atomicAdd(&shortlist_len, 1u);
                    if index < MAX_SHORTLIST {
                        result.shortlist[index] = Candidate(batch_id(first, i) + j, batch[i][j]);
                    }
                }
            }
        }
    }
    let sums = vec3(
        workgroup_sum(place, sum_of(mass)),
        workgroup_sum(place, sum_of(weighted_gap)),
        workgroup_sum(place, sum_of(tempered_mass)),
    );
    if place.thread == 0u {
        result.shortlist_len = atomicLoad(&shortlist_len);
        result.is_complete = u32(threshold == sort_key(LOWEST));
        result.max_logit = max_logit;
        result.mass = sums.x;
        result.weighted_gap = sums.y;
        result.tempered_mass = sums.z;
    }
}

fn merge_draws(a: Draw, b: Draw) -> Draw {
    let runner_up = max(max(a.runner_up, b.runner_up), min(a.top, b.top));
    if b.top > a.top {
        return Draw(b.winner, b.top, runner_up);
    }
    return Draw(a.winner, a.top, runner_up);
}

// Finds the best token by Gumbel-max score among those of each eight threads, and an upper bound on all other scores.
fn find_contenders(place: Place, query: ReduceQuery, max_logit: f32) {
    var draw = Draw(Candidate(PADDING, 0.0), LOWEST, LOWEST);
    for (var first = 4u * place.thread; first < query.vocab_size; first += 4u * THREADS * BATCH) {
        let batch = load_batch(query.row, first, query.vocab_size);
        for (var i = 0u; i < BATCH; i++) {
            for (var j = 0u; j < 4u; j++) {
                let id = batch_id(first, i) + j;
                let gap = (batch[i][j] - max_logit) * query.inverse_temperature;
                let bits = noise_bits(query.noise, id);
                // A token below the thread's second best changes nothing, and its logarithms are skipped.
                if id < query.vocab_size && gap + gumbel_bound(bits) >= draw.runner_up {
                    draw = merge_draws(draw, Draw(Candidate(id, batch[i][j]), gap + gumbel(bits), LOWEST));
                }
            }
        }
    }
    draws[place.thread] = draw;
    workgroupBarrier();
    var bound = LOWEST;
    if place.thread < CONTENDERS {
        for (var other = place.thread + CONTENDERS; other < THREADS; other += CONTENDERS) {
            draw = merge_draws(draw, draws[other]);
        }
        results[place.group.x].contenders[place.thread] = draw.winner;
        bound = draw.runner_up;
    }
    bound = workgroup_max(place, bound);
    if place.thread == 0u {
        results[place.group.x].noise_bound = bound;
    }
}

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let query = load_query(place.group.x);
    if query.row == PADDING {
        return;
    }
    if place.thread < 32u {
        atomicStore(&counts_by_bit[place.thread], 0u);
        atomicStore(&shortlist_len, 0u);
    }
    var maxima = vec4(LOWEST);
    var magnitudes = vec4(0u);
    for (var first = 4u * place.thread; first < params.width; first += 4u * THREADS * BATCH) {
        let batch = load_batch(query.row, first, params.width);
        for (var i = 0u; i < BATCH; i++) {
            maxima = max(maxima, batch[i]);
            magnitudes = max(magnitudes, bitcast<vec4<u32>>(batch[i]) & vec4(0x7fffffffu));
        }
    }
    // Minus infinity, too, can only come from an overflow before the head.
    let is_invalid = workgroup_max(place, f32(any(magnitudes >= vec4(0x7f800000u)))) > 0.0;
    let max_logit = workgroup_max(place, max(max(maxima.x, maxima.y), max(maxima.z, maxima.w)));
    if place.thread == 0u {
        results[place.group.x].is_invalid = u32(is_invalid);
    }
    sum_and_shortlist(place, query, max_logit, find_threshold(place, maxima));
    for (var at = place.thread; at < query.requested_count; at += THREADS) {
        let id = data[params.lists + query.requested + at];
        results[place.group.x].requested[at] = logits[(query.row * params.stride + id) / 4u][id % 4u];
    }
    if (query.flags & COMPUTE_CONTENDERS) != 0u && !is_invalid {
        find_contenders(place, query, max_logit);
    }
}
