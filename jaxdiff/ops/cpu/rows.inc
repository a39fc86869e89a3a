// What is done to one token between products. The references are in `networks/layers.py`.

// Σ (x − centre), or with kSquared Σ (x − centre)².
template <bool kSquared>
inline float Sum(const float* x, int64_t width, float centre) {
  Floats sums = {};
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    const Floats term = Load<Floats>(x + i) - centre;
    sums += kSquared ? term * term : term;
  }
  float sum = 0;
  for (; i < width; ++i) sum += (x[i] - centre) * (kSquared ? x[i] - centre : 1);
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum;
}

// y = (x − μ)/√(mean((x − μ)²) + ε)·scale + bias, where μ is the mean or 0.
void Normalize(const Norm& norm, const float* __restrict x, float* __restrict y) {
  const int64_t width = norm.width;
  const auto count = static_cast<float>(width);
  const float mean = norm.centres ? Sum<false>(x, width, 0) / count : 0;
  const float factor = 1 / __builtin_sqrtf(Sum<true>(x, width, mean) / count + norm.epsilon);
  for (int64_t i = 0; i < width; ++i) y[i] = (x[i] - mean) * (factor * norm.scale[i]);
  for (int64_t i = 0; norm.bias != nullptr && i < width; ++i) y[i] += norm.bias[i];
}

// Rotates coordinates i and i + half by the angle whose cosine and sine are given.
void Rotate(const float* __restrict x, const float* cos, const float* sin, int64_t half,
            float* __restrict y) {
  for (int64_t i = 0; i < half; ++i) y[i] = x[i] * cos[i] - x[half + i] * sin[i];
  for (int64_t i = 0; i < half; ++i) y[half + i] = x[half + i] * cos[i] + x[i] * sin[i];
}
