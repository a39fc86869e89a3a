// Rounds vectors to int16 for `blocks.inc`: x ≈ scale·q.
//
// A vector is scaled to a length just under 2^15. So each entry fits an int16, and by
// Cauchy–Schwarz the product of two vectors fits an int32.

constexpr float kRoundedLength = 32700;

// Returns ‖x‖/kRoundedLength. Squares of a tiny vector would vanish, so their sum is of x/largest.
template <typename Number>
inline Number ScaleOf(Number largest, Number root_of_squares) {
  return largest * root_of_squares * (1 / kRoundedLength);
}

constexpr float kTiniest = 1e-30F;  // A vector below it is rounded to zeros.

// The nearest integers, in the low 16 bits.
inline Words Nearest(Floats x) { return Bits<Words>(x + 0x1.8p23F); }

inline Floats Largest(Floats largest, Floats x) {
  const auto magnitude = Bits<Floats>(Bits<Words>(x) & 0x7fffffffU);
  return magnitude > largest ? magnitude : largest;
}

// Rounds 2·kDepth consecutive numbers at most, into kDepth words. Returns the scale.
float RoundRow(const float* row, int64_t length, uint32_t* words) {
  Floats x[2 * kDepth / kLanes];
  const int64_t vectors = (length + 2 * kGroup - 1) / (2 * kGroup) * (2 * kGroup / kLanes);
  for (int64_t i = length / kLanes; i < vectors; ++i) x[i] = Floats{};
  __builtin_memcpy(x, row, length * sizeof(float));
  Floats each_largest = Floats{} + kTiniest;
  for (int64_t i = 0; i < vectors; i += 2) {
    each_largest = Largest(each_largest, Largest(Largest(Floats{}, x[i]), x[i + 1]));
  }
  float largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    largest = each_largest[lane] > largest ? each_largest[lane] : largest;
  }
  const float inverse = 1 / largest;
  Floats each_sum = {};
  for (int64_t i = 0; i < vectors; i += 2) {
    const Floats first = x[i] * inverse;
    const Floats second = x[i + 1] * inverse;
    each_sum += first * first + second * second;
  }
  float squares = 0;
  for (int lane = 0; lane < kLanes; ++lane) squares += each_sum[lane];
  const float scale = ScaleOf(largest, __builtin_sqrtf(squares < 1 ? 1 : squares));
  const float factor = 1 / scale;
  for (int64_t i = 0; i < vectors; ++i) {
    Store(words + i * kLanes / 2, __builtin_convertvector(Nearest(x[i] * factor), Halves));
  }
  return scale;
}

// Rounds kHalf adjacent columns of 2·kDepth rows at most, into words of shape [kDepth, kHalf].
void RoundColumns(const float* corner, int64_t stride, int64_t length, uint32_t* words,
                  float* scales) {
  for (int64_t column = 0; column < kHalf; column += kLanes) {
    Floats x[2 * kDepth + 1];
    Floats largest = Floats{} + kTiniest;
    for (int64_t i = 0; i < length; ++i) {
      x[i] = Load<Floats>(corner + i * stride + column);
      largest = Largest(largest, x[i]);
    }
    x[length] = Floats{};
    const Floats inverse = 1 / largest;
    Floats roots = {};
    for (int64_t i = 0; i < length; i += 2) {
      const Floats first = x[i] * inverse;
      const Floats second = x[i + 1] * inverse;
      roots += first * first + second * second;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      roots[lane] = __builtin_sqrtf(roots[lane] < 1 ? 1 : roots[lane]);
    }
    const Floats scale = ScaleOf(largest, roots);
    const Floats factor = 1 / scale;
    Store(scales + column, scale);
    for (int64_t i = 0; i < length; i += 2) {
      const Words pairs = (Nearest(x[i] * factor) & 0xffff) | Nearest(x[i + 1] * factor) << 16;
      Store(words + i / 2 * kHalf + column, pairs);
    }
  }
}
