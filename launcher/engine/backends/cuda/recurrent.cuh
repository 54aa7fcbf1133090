// Kernels for recurrent layers. They update the state in place, at `offset` in each sequence's
// slot. No other launch in a step writes a layer's state, so they can read it before
// `wait_for_inputs`.

// One sequence's entries in the log of draft tokens (draft_log.py). A pass's table has one Drafts
// for each Row, after the last Row. A layer's part of an entry is an Update, followed by the
// convolution's input. A Row with a negative count is a token that an earlier Row takes. Such
// Rows come last, so that their idle blocks do not keep the others from starting early.
struct Drafts {
  const char* accepted;  // the tokens of an earlier pass, which the slot does not hold yet
  long long num_accepted;
  char* saved;  // where this pass's last tokens go, in place of the slot
  long long num_saved;
  long long entry_bytes;
};

__device__ __forceinline__ Drafts drafts_of_block(const Row* rows) { return ((const Drafts*)(rows + gridDim.z))[blockIdx.z]; }

template <bool BF16>
struct alignas(8) Four {
  pair low, high;
  __device__ __forceinline__ float at(int e) const { return to_float<BF16>((e < 2 ? low : high) >> e % 2 * 16); }
};

// What one token does to the matrices:  S = decay S + change k'.
template <bool BF16, int KEY_HEADS, int HEADS, int DK, int DV>
struct Update {
  float changes[HEADS * DV];
  float decays[(HEADS + 3) / 4 * 4];
  Four<BF16> keys[KEY_HEADS][DK / 4];
};

// Load the last TAPS - 1 places of a thread's window: the end of the history, which is PAIRS wide,
// followed by the accepted tokens.
template <int PAIRS, int TAPS>
__device__ __forceinline__ void load_window(pair* window, const pair* history, const Drafts& drafts, int entry, int column) {
#pragma unroll
  for (int i = 1; i < TAPS; i++) {
    const int token = i + drafts.num_accepted - TAPS;
    const pair* input = token < 0 ? history + (token + TAPS - 1) * PAIRS : (const pair*)(drafts.accepted + token * drafts.entry_bytes + entry);
    window[i] = input[column];
  }
}

// Apply the accepted tokens to one lane's part of STACK rows of the matrices, from row `index` on.
template <bool BF16, int KEY_HEADS, int HEADS, int DK, int DV, int STACK = 1>
__device__ __forceinline__ void scan_accepted(Floats* state, const Drafts& drafts, int entry, int index, int lane) {
  const int head = index / DV;
#pragma unroll 1
  for (int token = 0; token < drafts.num_accepted; token++) {
    const auto* update = (const Update<BF16, KEY_HEADS, HEADS, DK, DV>*)(drafts.accepted + token * drafts.entry_bytes + entry);
    const float decay = update->decays[head];
#pragma unroll
    for (int p = 0; p < DK / 32; p++) {
      const Four<BF16> key = update->keys[head / (HEADS / KEY_HEADS)][p * 8 + lane];
#pragma unroll
      for (int i = 0; i < 4 * STACK; i++) {
        float& element = state[i / 4 * (DK / 32) + p].at[i % 4];
        element = element * decay + update->changes[index + i / 4] * key.at(i % 4);
      }
    }
  }
}

// Apply the accepted tokens to a slot outside a pass: first to its history, then to its matrices.
template <int CHANNELS, int TAPS>
__device__ __forceinline__ void apply_to_history(pair* history, const Drafts& drafts, int entry) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  if (column >= CHANNELS / 2) return;
  pair window[TAPS];
  load_window<CHANNELS / 2, TAPS>(window, history, drafts, entry, column);
#pragma unroll
  for (int i = 1; i < TAPS; i++) history[(i - 1) * (CHANNELS / 2) + column] = window[i];
}

template <bool BF16, int KEY_HEADS, int HEADS, int DK, int DV>
__device__ __forceinline__ void apply_to_matrices(Floats* matrices, const Drafts& drafts, int entry) {
  const int index = (blockIdx.x * blockDim.x + threadIdx.x) / 8, lane = threadIdx.x % 8;
  if (index >= HEADS * DV) return;
  Floats* slot = matrices + index * (DK / 4) + lane;
  Floats state[DK / 32];
#pragma unroll
  for (int p = 0; p < DK / 32; p++) state[p] = slot[p * 8];
  scan_accepted<BF16, KEY_HEADS, HEADS, DK, DV>(state, drafts, entry, index, lane);
#pragma unroll
  for (int p = 0; p < DK / 32; p++) slot[p * 8] = state[p];
}

// Apply a causal depthwise convolution with TAPS weights per channel. A thread takes two channels
// of SPAN tokens, and loads AHEAD tokens at a time. Only the first span's threads read and write
// the slot, which holds the last TAPS - 1 inputs. A sequence with draft tokens has only one span.
template <bool BF16, int CHANNELS, int TAPS, int SPAN, int AHEAD>
__device__ __forceinline__ void convolve(
    const pair* x, const half_bits* weight, const pair* bias, pair* out, const Row* rows, long long offset, int entry) {
  constexpr int PAIRS = CHANNELS / 2;
  start_next_kernel();
  const Row row = rows[blockIdx.z];
  const Drafts drafts = drafts_of_block(rows);
  const int column = blockIdx.x * blockDim.x + threadIdx.x, begin = blockIdx.y * SPAN, count = row.count;
  if (column >= PAIRS || begin >= count) {
    wait_for_inputs();
    if (column < PAIRS && count == 0) out[row.first * PAIRS + column] = 0;
    return;
  }
  x += row.first * PAIRS + column, out += row.first * PAIRS + column;
  pair* history = (pair*)(row.blocks[0] + offset) + column + (TAPS - 1) * PAIRS;
  float taps[2 * TAPS];
  pair window[TAPS];
#pragma unroll
  for (int i = 0; i < 2 * TAPS; i++) taps[i] = to_float<BF16>(weight[column * 2 * TAPS + i]);
  if (!begin) load_window<PAIRS, TAPS>(window, (const pair*)(row.blocks[0] + offset), drafts, entry, column);
  const int num_sure = count - drafts.num_saved;
  const pair biases = bias ? bias[column] : 0;
  wait_for_inputs();
  if (begin) {
#pragma unroll
    for (int i = 1; i < TAPS; i++) window[i] = x[(long long)(begin + i - TAPS) * PAIRS];
  }
  const int end = min(begin + SPAN, count);
  for (int first = begin; first < end; first += AHEAD) {
    pair inputs[AHEAD];
#pragma unroll
    for (int a = 0; a < AHEAD; a++) inputs[a] = x[(long long)min(first + a, end - 1) * PAIRS];
#pragma unroll
    for (int a = 0; a < AHEAD; a++) {
      if (first + a >= end) break;
      float low = to_float<BF16>(biases), high = to_float<BF16>(biases >> 16);
#pragma unroll
      for (int i = 0; i < TAPS; i++) {
        window[i] = i + 1 < TAPS ? window[(i + 1) % TAPS] : inputs[a];
        low += taps[i] * to_float<BF16>(window[i]), high += taps[TAPS + i] * to_float<BF16>(window[i] >> 16);
      }
      out[(long long)(first + a) * PAIRS] = to_pair<BF16>(low, high);
      if (first + a >= num_sure) {
        ((pair*)(drafts.saved + (first + a - num_sure) * drafts.entry_bytes + entry))[column] = inputs[a];
      } else if (first + a == num_sure - 1 && !begin) {
#pragma unroll
        for (int i = 1; i < TAPS; i++) history[(i - TAPS) * PAIRS] = window[i];
      }
    }
  }
  if (begin || count <= SPAN) return;
#pragma unroll
  for (int i = 1; i < TAPS; i++) history[(i - TAPS) * PAIRS] = x[(long long)(count + i - TAPS) * PAIRS];
}

// Run the recurrence token by token. For each head and token:
//   S = decay S;  S += gain (v - DELTA S k) k';  y = S q.
// With DELTA this is the gated delta rule, and without it Mamba-2. Eight lanes keep STACK rows of S
// in registers for all of a sequence's tokens, and load the inputs of AHEAD tokens at a time.
template <bool BF16, bool DELTA, int KEY_HEADS, int HEADS, int DK, int DV, int STACK, int AHEAD>
__device__ __forceinline__ void scan(
    const void* q, const void* k, const half_bits* v, const float* decay, const float* gain, half_bits* out,
    const Row* rows, long long offset, int entry) {
  constexpr int PIECES = DK / 32, GROUP = HEADS / KEY_HEADS;
  start_next_kernel();
  const Row row = rows[blockIdx.z];
  const Drafts drafts = drafts_of_block(rows);
  const int index = (blockIdx.x * blockDim.x + threadIdx.x) / 8 * STACK, lane = threadIdx.x % 8, head = index / DV;
  const int count = row.count, num_sure = count - drafts.num_saved;
  const size_t first = row.first;
  if (index >= HEADS * DV || count <= 0) {
    wait_for_inputs();
    if (index < HEADS * DV && count == 0 && lane < STACK) out[first * HEADS * DV + index + lane] = 0;
    return;
  }
  Floats* slot = (Floats*)(row.blocks[0] + offset) + index * (DK / 4) + lane;
  Floats state[STACK * PIECES];
#pragma unroll
  for (int p = 0; p < STACK * PIECES; p++) state[p] = slot[p * 8];
  scan_accepted<BF16, KEY_HEADS, HEADS, DK, DV, STACK>(state, drafts, entry, index, lane);
  char* const saved = drafts.saved + entry;
  const int entry_bytes = drafts.entry_bytes;
  wait_for_inputs();
#pragma unroll 1
  for (int done = 0; done < count; done += AHEAD) {
    Four<BF16> queries[AHEAD][PIECES], keys[AHEAD][PIECES];
    float values[AHEAD][STACK], decays[AHEAD], gains[AHEAD];
#pragma unroll
    for (int a = 0; a < AHEAD; a++) {
      const size_t token = first + min(done + a, count - 1), start = (token * KEY_HEADS + head / GROUP) * (DK / 4) + lane;
#pragma unroll
      for (int p = 0; p < PIECES; p++)
        queries[a][p] = ((const Four<BF16>*)q)[start + p * 8], keys[a][p] = ((const Four<BF16>*)k)[start + p * 8];
#pragma unroll
      for (int r = 0; r < STACK; r++) values[a][r] = to_float<BF16>(v[token * HEADS * DV + index + r]);
      decays[a] = decay[token * HEADS + head], gains[a] = gain[token * HEADS + head];
    }
#pragma unroll
    for (int a = 0; a < AHEAD; a++) {
      if (done + a >= count) break;
      float changes[STACK], totals[STACK];
#pragma unroll
      for (int r = 0; r < STACK; r++) {
        Floats* own = state + r * PIECES;
        float known[4] = {}, y[4] = {}, change = values[a][r];
        if (DELTA) {
#pragma unroll
          for (int i = 0; i < 4 * PIECES; i++) known[i % 4] += own[i / 4].at[i % 4] * keys[a][i / 4].at(i % 4);
          change -= decays[a] * lanes_sum<8>(known[0] + known[1] + (known[2] + known[3]));
        }
        changes[r] = change * gains[a];
#pragma unroll
        for (int i = 0; i < 4 * PIECES; i++) {
          float& element = own[i / 4].at[i % 4];
          element = element * decays[a] + changes[r] * keys[a][i / 4].at(i % 4);
          y[i % 4] += element * queries[a][i / 4].at(i % 4);
        }
        totals[r] = lanes_sum<8>(y[0] + y[1] + (y[2] + y[3]));
      }
#pragma unroll
      for (int r = 0; r < STACK; r++)
        if (lane == 0) out[(first + done + a) * HEADS * DV + index + r] = to_pair<BF16>(totals[r], 0);
      if (done + a == num_sure - 1) {
#pragma unroll
        for (int p = 0; p < STACK * PIECES; p++) slot[p * 8] = state[p];
      } else if (done + a >= num_sure) {
        auto* update = (Update<BF16, KEY_HEADS, HEADS, DK, DV>*)(saved + size_t(done + a - num_sure) * entry_bytes);
#pragma unroll
        for (int r = 0; r < STACK; r++)
          if (lane == 0) update->changes[index + r] = changes[r];
        if (lane == 0 && index % DV == 0) update->decays[head] = decays[a];
        if (index % (GROUP * DV) == 0) {
#pragma unroll
          for (int p = 0; p < PIECES; p++) update->keys[head / GROUP][p * 8 + lane] = keys[a][p];
        }
      }
    }
  }
}
