// Gated delta layers, as `backend/gated_delta.rs` describes them. One block runs one value head of one span, token by
// token, so the result does not depend on how a prompt is chunked. The state matrix stays in registers, with four
// threads (a quad) for each value column. The next chunk of tokens is copied to shared memory while one is computed.

constexpr u32 DELTA_THREADS = 4 * VALUE_SIZE, THREAD_KEYS = KEY_SIZE / 4;
// The width of a token's query, key and value: for one head, and for all heads.
constexpr u32 HEAD_CHANNELS = 2 * KEY_SIZE + VALUE_SIZE;
constexpr u32 CHANNELS = 2 * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE;
// A head's saved state is the convolution's last inputs, followed by the state matrix.
constexpr u32 CONV_STATE = (CONV_SIZE - 1) * HEAD_CHANNELS, HEAD_STATE = CONV_STATE + KEY_SIZE * VALUE_SIZE;

struct Save {
  u32 end_row, state;
};

// `from` is the slot of the initial state, or PADDING at the start of a sequence.
struct DeltaSpan {
  u32 first_row, from, saves, save_count;
};

struct DeltaWeights {
  float convolution[CHANNELS][CONV_SIZE], rates[VALUE_HEADS], dt_bias[VALUE_HEADS], norm[VALUE_SIZE], epsilon;
};

// The inputs of up to DELTA_CHUNK tokens: each token's query, key, value and output gate. They are convolved and
// normalised in place, and the delta rule overwrites the value with the output.
struct Chunk {
  float tokens[DELTA_CHUNK][HEAD_CHANNELS + VALUE_SIZE];
};

// What a block keeps in shared memory beside its chunks.
struct Carry {
  float conv_state[CONV_SIZE - 1][HEAD_CHANNELS], decays[DELTA_CHUNK], betas[DELTA_CHUNK];
};

// The column in the input of a value in a chunk's row.
__device__ u32 channel_of(u32 at) {
  const u32 key_head = blockIdx.y / (VALUE_HEADS / KEY_HEADS);
  if (at >= HEAD_CHANNELS) return CHANNELS + blockIdx.y * VALUE_SIZE + at - HEAD_CHANNELS;
  return at < 2 * KEY_SIZE ? (at / KEY_SIZE * KEY_HEADS + key_head) * KEY_SIZE + at % KEY_SIZE
                           : 2 * KEY_HEADS * KEY_SIZE + blockIdx.y * VALUE_SIZE + at - 2 * KEY_SIZE;
}

__device__ void copy_chunk(Chunk& chunk, const float* input, u64 stride, u32 count) {
  constexpr u32 ROW_PIECES = sizeof(chunk.tokens[0]) / PIECE;
  for (u32 piece = threadIdx.x; piece < count * ROW_PIECES; piece += DELTA_THREADS) {
    const u32 token = piece / ROW_PIECES, at = piece % ROW_PIECES * 4;
    copy_async(&chunk.tokens[token][at], input + token * stride + channel_of(at));
  }
  commit_copies();
}

// Applies the causal convolution and SiLU, and computes each token's decay and beta. A channel always belongs to the
// same thread, so `conv_state` needs no barrier.
__device__ void convolve(
    Chunk& chunk, Carry& carry, const DeltaWeights& weights, const float* input, u64 stride, u32 count) {
  for (u32 at = threadIdx.x; at < HEAD_CHANNELS; at += DELTA_THREADS) {
    float window[CONV_SIZE], taps[CONV_SIZE];
#pragma unroll
    for (u32 tap = 0; tap < CONV_SIZE; tap++) taps[tap] = weights.convolution[channel_of(at)][tap];
#pragma unroll
    for (u32 tap = 1; tap < CONV_SIZE; tap++) window[tap] = carry.conv_state[tap - 1][at];
#pragma unroll 2
    for (u32 token = 0; token < count; token++) {
      float sum = 0.0f;
#pragma unroll
      for (u32 tap = 0; tap < CONV_SIZE; tap++) {
        window[tap] = tap + 1 < CONV_SIZE ? window[(tap + 1) % CONV_SIZE] : chunk.tokens[token][at];
        sum = __fmaf_rn(window[tap], taps[tap], sum);
      }
      chunk.tokens[token][at] = sum * sigmoid(sum);
    }
#pragma unroll
    for (u32 tap = 1; tap < CONV_SIZE; tap++) carry.conv_state[tap - 1][at] = window[tap];
  }
  if (threadIdx.x < count) {
    const float* scalars = input + threadIdx.x * stride + CHANNELS + VALUE_HEADS * VALUE_SIZE + blockIdx.y;
    const float dt = scalars[VALUE_HEADS] + weights.dt_bias[blockIdx.y];
    carry.decays[threadIdx.x] = expf(weights.rates[blockIdx.y] * (fmaxf(dt, 0.0f) + log1pf(expf(-fabsf(dt)))));
    carry.betas[threadIdx.x] = sigmoid(scalars[0]);
  }
}

__device__ float warp_sum_squares(const float* values, u32 size) {
  float squares = 0.0f;
  for (u32 at = lane(); at < size; at += WARP) squares = __fmaf_rn(values[at], values[at], squares);
  return warp_reduce_sum(squares);
}

// One warp normalises one query or one key. A query is also divided by sqrt(KEY_SIZE).
__device__ void l2_normalize(Chunk& chunk, u32 count) {
#pragma unroll 1
  for (u32 task = threadIdx.x / WARP; task < 2 * count; task += DELTA_THREADS / WARP) {
    float* values = chunk.tokens[task / 2] + task % 2 * KEY_SIZE;
    const float scale = rsqrtf((warp_sum_squares(values, KEY_SIZE) + 1e-6f) * (task % 2 ? 1 : KEY_SIZE));
    for (u32 at = lane(); at < KEY_SIZE; at += WARP) values[at] *= scale;
  }
}

// The threads of a quad take four key dimensions each in turn, which avoids bank conflicts in shared memory.
__device__ u32 key_dimension(u32 i) { return i / 4 * 16 + quad_lane() * 4 + i % 4; }

__device__ void delta_rule(Chunk& chunk, const Carry& carry, float (&state)[THREAD_KEYS], u32 count) {
#pragma unroll 1
  for (u32 token = 0; token < count; token++) {
    const float *query = chunk.tokens[token], *key = query + KEY_SIZE, decay = carry.decays[token];
    float& value = chunk.tokens[token][2 * KEY_SIZE + threadIdx.x / 4];
    const float target = value;
    float kv_memory = 0.0f, output = 0.0f;
#pragma unroll
    for (u32 i = 0; i < THREAD_KEYS; i++) kv_memory = __fmaf_rn(key[key_dimension(i)], state[i], kv_memory);
    const float delta = __fmaf_rn(-decay, quad_reduce_sum(kv_memory), target) * carry.betas[token];
#pragma unroll
    for (u32 i = 0; i < THREAD_KEYS; i++) {
      state[i] = __fmaf_rn(key[key_dimension(i)], delta, __fmul_rn(state[i], decay));
      output = __fmaf_rn(query[key_dimension(i)], state[i], output);
    }
    output = quad_reduce_sum(output);
    if (quad_lane() == 0) value = output;
  }
}

// Applies RMSNorm and the SiLU output gate. One warp handles one token.
__device__ void norm_and_gate(
    const Chunk& chunk, const DeltaWeights& weights, u16* output, u64 output_stride, u32 count) {
#pragma unroll 1
  for (u32 token = threadIdx.x / WARP; token < count; token += DELTA_THREADS / WARP) {
    const float* values = chunk.tokens[token] + 2 * KEY_SIZE;
    const float scale = rsqrtf(warp_sum_squares(values, VALUE_SIZE) / VALUE_SIZE + weights.epsilon);
    for (u32 at = lane(); at < VALUE_SIZE; at += WARP) {
      const float gate = values[VALUE_SIZE + at];
      output[token * output_stride + blockIdx.y * VALUE_SIZE + at] =
          f32_to_half(values[at] * scale * weights.norm[at] * gate * sigmoid(gate));
    }
  }
}

// `list` has the offset in `data` and the number of the spans. `states` points to this layer. The grid is (any number
// of blocks, value heads).
extern "C" __global__ void __launch_bounds__(DELTA_THREADS, 1) gated_delta(
    const u32* data, const u32* list, const DeltaWeights* weights, const float* input, u64 input_stride, float* states,
    u64 state_values, u16* output, u64 output_stride) {
  __shared__ Carry carry;
  Chunk* const chunks = reinterpret_cast<Chunk*>(dynamic_shared);
  u32 turn = 0;
  states += blockIdx.y * HEAD_STATE;
  for (u32 span_index = blockIdx.x; span_index < list[1]; span_index += gridDim.x) {
    const DeltaSpan span = reinterpret_cast<const DeltaSpan*>(data + list[0])[span_index];
    const Save* saves = reinterpret_cast<const Save*>(data + span.saves);
    // A chunk ends at the next save, if not before.
    const auto start_chunk = [&](u32 row, u32 index) {
      const u32 count = index < span.save_count ? min(DELTA_CHUNK, saves[index].end_row - row) : 0;
      copy_chunk(chunks[++turn % 2], input + row * input_stride, input_stride, count);
      return count;
    };
    u32 row = span.first_row, next_count = start_chunk(row, 0);
    const float* from = span.from == PADDING ? nullptr : states + span.from * state_values;
    float state[THREAD_KEYS];
#pragma unroll
    for (u32 i = 0; i < THREAD_KEYS; i++) state[i] = from ? from[CONV_STATE + i * DELTA_THREADS + threadIdx.x] : 0.0f;
    for (u32 at = threadIdx.x; at < HEAD_CHANNELS; at += DELTA_THREADS)
      for (u32 tap = 0; tap < CONV_SIZE - 1; tap++)
        carry.conv_state[tap][at] = from ? from[tap * HEAD_CHANNELS + at] : 0.0f;

    for (u32 index = 0; index < span.save_count; index++) {
      const Save save = saves[index];
      while (row < save.end_row) {
        Chunk& chunk = chunks[turn % 2];
        const u32 count = next_count;
        // After the barrier, this chunk has arrived, and no warp still reads the one before it.
        await_copies<0>();
        __syncthreads();
        next_count = start_chunk(row + count, index + (row + count == save.end_row));
        convolve(chunk, carry, *weights, input + row * input_stride, input_stride, count);
        __syncthreads();
        l2_normalize(chunk, count);
        __syncthreads();
        delta_rule(chunk, carry, state, count);
        __syncthreads();
        norm_and_gate(chunk, *weights, output + row * output_stride, output_stride, count);
        row += count;
      }
      float* to = states + save.state * state_values;
#pragma unroll
      for (u32 i = 0; i < THREAD_KEYS; i++) to[CONV_STATE + i * DELTA_THREADS + threadIdx.x] = state[i];
      for (u32 at = threadIdx.x; at < HEAD_CHANNELS; at += DELTA_THREADS)
        for (u32 tap = 0; tap < CONV_SIZE - 1; tap++) to[tap * HEAD_CHANNELS + at] = carry.conv_state[tap][at];
    }
    __syncthreads();
  }
}
