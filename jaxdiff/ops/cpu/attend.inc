// softmax(q·Kᵀ/√depth + bias)·V over the visible keys. The reference is `attention.attend`.
//
// A lane holds one query. Keys that no query sees are never read, so an empty cache costs nothing.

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

// Lists the keys that any query sees, with a bit for each query that does. Returns their number.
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
    work.visible[count] = static_cast<uint32_t>(key);
    seen_by[count++] = seen_by[key];
  }
  // `Score` reads whole blocks.
  for (int64_t spare = 0; spare < kKeysAtATime; ++spare) work.visible[count + spare] = 0;
  return count;
}

// q·k for each visible key. Meanwhile the next keys and these keys' values are fetched.
inline void Score(const Queries& work, int64_t count, const Floats* queries, Floats* scores) {
  constexpr int64_t kLine = 16;  // floats of a cache line
  const int64_t depth = work.depth;
  for (int64_t first = 0; first < count; first += kKeysAtATime) {
    const float* rows[kKeysAtATime];
    Floats sums[kKeysAtATime] = {};
#pragma GCC unroll 8
    for (int i = 0; i < kKeysAtATime; ++i)
      rows[i] = work.key_rows + work.visible[first + i] * depth;
    const float* next_keys = rows[kKeysAtATime - 1] + depth;
    const float* values = work.value_rows + work.visible[first] * depth;
    for (int64_t column = 0; column < depth; ++column) {
      __builtin_prefetch((column % 2 == 0 ? next_keys : values) + column / 2 * kLine, 0, 2);
#pragma GCC unroll 8
      for (int i = 0; i < kKeysAtATime; ++i) sums[i] += queries[column] * rows[i][column];
    }
#pragma GCC unroll 8
    for (int i = 0; i < kKeysAtATime; ++i) scores[first + i] = sums[i];
  }
}

// Turns each score into exp(score + bias − the largest), or 0 if hidden. Returns their sum.
inline Floats Exponentiate(const Queries& work, int64_t count, Floats* scores) {
  Words lane_bits;
  for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1U << lane;
  Floats largest = Floats{} - __FLT_MAX__;
  for (int64_t i = 0; i < count; ++i) {
    for (int lane = 0; work.bias[0] != nullptr && lane < work.count; ++lane) {
      scores[i][lane] += work.bias[lane][work.visible[i]];
    }
    scores[i] = (lane_bits & work.seen_by[i]) != 0 ? scores[i] : Floats{} - __builtin_inff();
    largest = scores[i] > largest ? scores[i] : largest;
  }
  Floats total = {};
  for (int64_t i = 0; i < count; ++i) {
    scores[i] = Exp(scores[i] - largest);
    total += scores[i];
  }
  return total;
}

// Writes kColumns columns of factor·Σ weight·value.
template <int kColumns>
inline void Mix(const Queries& work, int64_t count, const Floats* weights, Floats factor,
                int64_t first_column) {
  Floats sums[kColumns] = {};
  for (int64_t i = 0; i < count; ++i) {
    const float* row = work.value_rows + work.visible[i] * work.depth + first_column;
#pragma GCC unroll 8
    for (int column = 0; column < kColumns; ++column) sums[column] += weights[i] * row[column];
  }
  float mixed[kColumns][kLanes];
#pragma GCC unroll 8
  for (int column = 0; column < kColumns; ++column) Store(mixed[column], sums[column] * factor);
  for (int lane = 0; lane < work.count; ++lane) {
    for (int column = 0; column < kColumns; ++column) {
      work.output[lane][first_column + column] = mixed[column][lane];
    }
  }
}

// A query that sees no key gets zeros.
void Attend(const Queries& work) {
  auto* queries = reinterpret_cast<Floats*>(work.vectors);
  Floats* scores = queries + work.depth;
  const float scale = 1 / __builtin_sqrtf(static_cast<float>(work.depth));
  for (int64_t column = 0; column < work.depth; ++column) queries[column] = Floats{};
  for (int lane = 0; lane < work.count; ++lane) {
    for (int64_t column = 0; column < work.depth; ++column) {
      queries[column][lane] = scale * work.query[lane][column];
    }
  }
  const int64_t count = FindVisible(work);
  Score(work, count, queries, scores);
  const Floats total = Exponentiate(work, count, scores);
  const Floats factor = total == 0 ? Floats{} : 1 / total;
  int64_t column = 0;
  for (; column + 8 <= work.depth; column += 8) Mix<8>(work, count, scores, factor, column);
  for (; column < work.depth; ++column) Mix<1>(work, count, scores, factor, column);
}
