// softmax(q·Kᵀ/√depth + bias)·V over the visible keys. The reference is `attention.attend`.
//
// A lane holds one query. Keys that no query sees are never read, so an empty cache costs nothing.

constexpr int kQueryVectors = kLanes == 16 ? 2 : 3;  // the most at a time

// One number for each query.
template <int kWide>
using Lanes = Floats[kWide];

// How many keys or columns the registers hold sums for, beside so many vectors of queries.
template <int kWide>
constexpr int kBesideQueries = kWide == 1 || kLanes == 16 ? kKeysAtATime : 4;

// Returns a number of keys past which no query sees any. A server's cache is mostly empty.
inline int64_t KeysInUse(const Queries& work) {
  constexpr int64_t kBlock = 256;
  for (int64_t end = work.keys; end > kBlock; end -= kBlock) {
    uint8_t is_seen = 0;
    for (int lane = 0; lane < work.count; ++lane) {
      const uint8_t* block = work.mask[lane] + end - kBlock;
      for (int64_t key = 0; key < kBlock; ++key) is_seen |= block[key];
    }
    if (is_seen != 0) return end;
  }
  return work.keys < kBlock ? work.keys : kBlock;
}

// Lists the rows of the keys that any query sees, with a bit for each query that does. Returns
// their number.
inline int64_t FindVisible(const Queries& work) {
  uint32_t* __restrict seen_by = work.seen_by;
  const int64_t keys = KeysInUse(work);
  for (int64_t key = 0; key < keys; ++key) seen_by[key] = 0;
  for (int lane = 0; lane < work.count; ++lane) {
    const uint8_t* mask = work.mask[lane];
    for (int64_t key = 0; key < keys; ++key) seen_by[key] |= (mask[key] & 1U) << lane;
  }
  int64_t count = 0;
  for (int64_t key = 0; key < keys; ++key) {
    if (seen_by[key] == 0) continue;
    work.visible[count] = static_cast<uint32_t>(work.slots == nullptr ? key : work.slots[key]);
    seen_by[count++] = seen_by[key];
  }
  // `Score` reads whole blocks.
  for (int64_t spare = 0; spare < kKeysAtATime; ++spare) work.visible[count + spare] = 0;
  return count;
}

// q·k for each visible key. Meanwhile the next keys and these keys' values are fetched.
template <int kWide>
inline void Score(const Queries& work, const float* key_rows, int64_t count,
                  const Lanes<kWide>* queries, Lanes<kWide>* scores) {
  constexpr int kKeys = kBesideQueries<kWide>;
  constexpr int64_t kLine = 16;  // floats of a cache line
  const int64_t depth = work.depth;
  for (int64_t first = 0; first < count; first += kKeys) {
    const float* rows[kKeys];
    Floats sums[kKeys][kWide] = {};
#pragma GCC unroll 8
    for (int i = 0; i < kKeys; ++i) rows[i] = key_rows + work.visible[first + i] * work.stride;
    const float* next_keys = rows[kKeys - 1] + depth;
    const float* values = work.value_rows + work.visible[first] * work.stride;
    for (int64_t column = 0; column < depth; ++column) {
      if constexpr (kWide == 1) {
        __builtin_prefetch((column % 2 == 0 ? next_keys : values) + column / 2 * kLine, 0, 2);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kKeys; ++i) {
#pragma GCC unroll 3
        for (int v = 0; v < kWide; ++v) sums[i][v] += queries[column][v] * rows[i][column];
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kKeys; ++i) {
#pragma GCC unroll 3
      for (int v = 0; v < kWide; ++v) scores[first + i][v] = sums[i][v];
    }
  }
}

// Turns one vector's scores into exp(score + bias − the largest), or 0 if hidden. Returns their
// sum.
template <int kWide>
inline Floats Exponentiate(const Queries& work, int64_t count, int vector, Lanes<kWide>* scores) {
  const int64_t first = vector * kLanes;
  Words lane_bits;
  for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1U << (first + lane);
  const int64_t biased = work.bias[0] == nullptr ? 0 : work.count - first;
  for (int lane = 0; lane < biased && lane < kLanes; ++lane) {
    const float* bias = work.bias[first + lane];
    for (int64_t i = 0; i < count; ++i) scores[i][vector][lane] += bias[work.visible[i]];
  }
  Floats largest = Floats{} - __FLT_MAX__;
  for (int64_t i = 0; i < count; ++i) {
    Floats& score = scores[i][vector];
    score = (lane_bits & work.seen_by[i]) != 0 ? score : Floats{} - __builtin_inff();
    largest = score > largest ? score : largest;
  }
  Floats total = {};
  for (int64_t i = 0; i < count; ++i) {
    scores[i][vector] = Exp(scores[i][vector] - largest);
    total += scores[i][vector];
  }
  return total;
}

// Adds Σ weight·value over the visible keys from `first` up to `end`, in kColumns columns.
template <int kWide, int kColumns>
inline void MixColumns(const Queries& work, const float* value_rows, int64_t first, int64_t end,
                       const Lanes<kWide>* weights, int64_t first_column, Lanes<kWide>* mixed) {
  Floats sums[kColumns][kWide];
#pragma GCC unroll 24
  for (int i = 0; i < kColumns * kWide; ++i) {
    sums[i / kWide][i % kWide] = mixed[first_column + i / kWide][i % kWide];
  }
  for (int64_t key = first; key < end; ++key) {
    const float* row = value_rows + work.visible[key] * work.stride + first_column;
#pragma GCC unroll 24
    for (int i = 0; i < kColumns * kWide; ++i) {
      sums[i / kWide][i % kWide] += weights[key][i % kWide] * row[i / kWide];
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kColumns * kWide; ++i) {
    mixed[first_column + i / kWide][i % kWide] = sums[i / kWide][i % kWide];
  }
}

// Sets `mixed` to Σ weight·value over the visible keys, of which a few at a time stay in the cache.
template <int kWide>
inline void Mix(const Queries& work, const float* value_rows, int64_t count,
                const Lanes<kWide>* weights, Lanes<kWide>* mixed) {
  constexpr int kColumns = kBesideQueries<kWide>;
  constexpr int64_t kKeysInCache = 64;
  __builtin_memset(mixed, 0, work.depth * sizeof *mixed);
  for (int64_t first = 0; first < count; first += kKeysInCache) {
    const int64_t end = first + kKeysInCache < count ? first + kKeysInCache : count;
    int64_t column = 0;
    for (; column + kColumns <= work.depth; column += kColumns) {
      MixColumns<kWide, kColumns>(work, value_rows, first, end, weights, column, mixed);
    }
    for (; column < work.depth; ++column) {
      MixColumns<kWide, 1>(work, value_rows, first, end, weights, column, mixed);
    }
  }
}

// Puts factor·rows[i] into lane i of `columns`.
template <int kWide>
inline void ReadLanes(const Queries& work, const float* const* rows, float factor,
                      Lanes<kWide>* columns) {
  __builtin_memset(columns, 0, work.depth * sizeof *columns);
  for (int lane = 0; lane < work.count; ++lane) {
    for (int64_t column = 0; column < work.depth; ++column) {
      columns[column][lane / kLanes][lane % kLanes] = factor * rows[lane][column];
    }
  }
}

// Writes each lane of `columns`, times its factor, to that query's output.
template <int kWide>
inline void WriteLanes(const Queries& work, const Lanes<kWide>* columns, const Floats* factors) {
  for (int lane = 0; lane < work.count; ++lane) {
    const float factor = factors[lane / kLanes][lane % kLanes];
    for (int64_t column = 0; column < work.depth; ++column) {
      work.output[lane][column] = columns[column][lane / kLanes][lane % kLanes] * factor;
    }
  }
}

// Sets the attention weights to weights·factors, with `columns` as scratch. Returns how many keys
// are visible. A query that sees none has a factor of 0.
template <int kWide>
inline int64_t Weigh(const Queries& work, Lanes<kWide>* columns, Lanes<kWide>* weights,
                     Floats* factors) {
  ReadLanes<kWide>(work, work.query, 1 / __builtin_sqrtf(static_cast<float>(work.depth)), columns);
  const int64_t count = FindVisible(work);
  Score<kWide>(work, work.key_rows, count, columns, weights);
  for (int v = 0; v < kWide; ++v) {
    const Floats total = Exponentiate<kWide>(work, count, v, weights);
    factors[v] = total == 0 ? Floats{} : 1 / total;
  }
  return count;
}

// The number of vectors of queries is a constant of each version, so that sums stay in registers.
template <int kWide = kQueryVectors>
void Attend(const Queries& work) {
  if constexpr (kWide > 1) {
    if (work.count <= (kWide - 1) * kLanes) return Attend<kWide - 1>(work);
  }
  auto* columns = reinterpret_cast<Lanes<kWide>*>(work.vectors);
  Lanes<kWide>* weights = columns + work.depth;
  Floats factors[kWide];
  const int64_t count = Weigh<kWide>(work, columns, weights, factors);
  Mix<kWide>(work, work.value_rows, count, weights, columns);
  WriteLanes<kWide>(work, columns, factors);
}
