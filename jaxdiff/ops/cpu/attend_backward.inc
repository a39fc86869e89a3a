// The gradients of `attend.inc`. The weights P are computed again, and never stored (Dao, 2022):
//
//   ∂V = Pᵀ·∂O,  ∂S = P ⊙ (∂P − Σ P ⊙ ∂P)/√depth with ∂P = ∂O·Vᵀ,  ∂Q = ∂S·K,  ∂K = ∂Sᵀ·Q

// Adds Σ_query weight·rows[query] to each visible key's row of `totals`.
template <int kWide>
inline void Spread(const Queries& work, int64_t count, const Lanes<kWide>* weights,
                   const float* const* rows, float* totals) {
  constexpr int kKeys = 4;
  for (int64_t first = 0; first < count; first += kKeys) {
    const auto* shares = reinterpret_cast<const float*>(weights + first);
    const int64_t keys = count - first < kKeys ? count - first : kKeys;
    int64_t column = 0;
    for (; column + 2 * kLanes <= work.depth; column += 2 * kLanes) {
      Floats sums[kKeys][2] = {};
      for (int lane = 0; lane < work.count; ++lane) {
        const auto low = Load<Floats>(rows[lane] + column);
        const auto high = Load<Floats>(rows[lane] + column + kLanes);
#pragma GCC unroll 4
        for (int64_t key = 0; key < kKeys; ++key) {
          sums[key][0] += low * shares[key * kWide * kLanes + lane];
          sums[key][1] += high * shares[key * kWide * kLanes + lane];
        }
      }
#pragma GCC unroll 4
      for (int key = 0; key < kKeys; ++key) {
        if (key >= keys) break;
        float* total = totals + work.visible[first + key] * work.stride + column;
        Store(total, Load<Floats>(total) + sums[key][0]);
        Store(total + kLanes, Load<Floats>(total + kLanes) + sums[key][1]);
      }
    }
    for (int64_t key = 0; key < keys && column < work.depth; ++key) {
      float* total = totals + work.visible[first + key] * work.stride;
      for (int lane = 0; lane < work.count; ++lane) {
        const float share = shares[key * kWide * kLanes + lane];
        for (int64_t i = column; i < work.depth; ++i) total[i] += share * rows[lane][i];
      }
    }
  }
}

void AttendBackward(const Queries& work, const Gradients& gradients) {
  constexpr int kWide = kQueryVectors;
  auto* columns = reinterpret_cast<Lanes<kWide>*>(work.vectors);
  Lanes<kWide>* weights = columns + work.depth;
  Lanes<kWide>* of_scores = weights + work.keys + kKeysAtATime;
  Floats factors[kWide];
  const int64_t count = Weigh<kWide>(work, columns, weights, factors);
  ReadLanes<kWide>(work, gradients.of_output, 1, columns);
  Score<kWide>(work, work.value_rows, count, columns, of_scores);
  const float scale = 1 / __builtin_sqrtf(static_cast<float>(work.depth));
  for (int v = 0; v < kWide; ++v) {
    Floats mean = {};
    for (int64_t i = 0; i < count; ++i) {
      weights[i][v] *= factors[v];
      mean += weights[i][v] * of_scores[i][v];
    }
    for (int64_t i = 0; i < count; ++i) {
      of_scores[i][v] = weights[i][v] * (of_scores[i][v] - mean) * scale;
    }
    factors[v] = Floats{} + 1;
  }
  Mix<kWide>(work, work.key_rows, count, of_scores, columns);
  WriteLanes<kWide>(work, columns, factors);
  Spread<kWide>(work, count, weights, gradients.of_output, gradients.of_values);
  Spread<kWide>(work, count, of_scores, work.query, gradients.of_keys);
}
