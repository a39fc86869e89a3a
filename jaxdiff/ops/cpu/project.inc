// y = Wx for one panel of W and a few tokens. The reference is `projection.project`.
//
// A lane holds one output, and sums over the inputs in their order. So a token's result is the
// same to the last bit whatever tokens are beside it.

constexpr int kVectors = 2;  // of outputs at a time
constexpr int64_t kSlice = kVectors * kLanes;

// Copies a token into its place in a tile. For int8 weights it is rounded to int16, x ≈ scale·q.
// Returns the scale.
float PrepareToken(const float* token, int64_t width, bool quantize, Group* groups) {
  constexpr float kLargest = 32767;
  constexpr float kRounder = 0x1.8p23F;
  uint32_t largest = Bits<uint32_t>(1e-30F);
  for (int64_t i = 0; quantize && i < width; ++i) {
    const uint32_t magnitude = Bits<uint32_t>(token[i]) & 0x7fffffffU;
    largest = magnitude > largest ? magnitude : largest;
  }
  const float inverse = kLargest / Bits<float>(largest);
  for (int64_t start = 0; start < width; start += kGroup, groups += kTileTokens) {
    Group group{};
    if (start + kGroup <= width) {
      __builtin_memcpy(group.values, token + start, sizeof group);
    } else {
      __builtin_memcpy(group.values, token + start, (width - start) * sizeof(float));
    }
    if (!quantize) {
      *groups = group;
      continue;
    }
    uint16_t rounded[kGroup];
    for (int i = 0; i < kGroup; ++i) {
      rounded[i] = static_cast<uint16_t>(Bits<uint32_t>(group.values[i] * inverse + kRounder));
    }
    __builtin_memcpy(groups, rounded, sizeof rounded);
  }
  return quantize ? Bits<float>(largest) / kLargest : 1;
}

// Walks through a panel's steps, and asks memory for later ones so that they arrive meanwhile.
// If it is the only sweep over its groups, those are close ahead. Otherwise each sweep takes its
// share of the next groups.
template <int64_t kStepBytes>
class Reader {
 public:
  Reader(const Tile& tile, int64_t first_output)
      : round_(tile.panel + first_output * kStepBytes / kPanel), stream_bytes_(tile.stream_bytes) {
    const int64_t sweeps = tile.passes * kPanel / kSlice;
    const int64_t sweep = (tile.pass * kPanel + first_output) / kSlice;
    const int64_t bytes = tile.groups * kGroup * kPanel * BytesOf(tile.type) / kStreams;
    const int64_t ahead = (tile.is_followed ? bytes : 0) + sweep * bytes / sweeps;
    upcoming_ = tile.panel + (sweeps == 1 ? kCloseAhead : ahead);
    stride_ = kStepBytes / sweeps;
  }

  [[nodiscard]] const std::byte* Step(int stream) const {
    for (int64_t line = 0; line < kStepBytes * kSlice / kPanel; line += 64) {
      __builtin_prefetch(upcoming_ + stream * stream_bytes_ + line, 0, 2);
    }
    return round_ + stream * stream_bytes_;
  }

  void NextRound() {
    round_ += kStepBytes;
    upcoming_ += stride_;
  }

 private:
  static constexpr int64_t kCloseAhead = 512;
  const std::byte* round_;
  int64_t stream_bytes_;
  const std::byte* upcoming_;
  int64_t stride_;
};

// The weights of input `which` of a step. A word of bfloat16 holds two inputs' weights.
template <Type kType>
inline Floats Widen(const std::byte* weights, int which) {
  if constexpr (kType == Type::kFloat32) return Load<Floats>(weights);
  if constexpr (kType == Type::kFloat16) return WidenFloat16(weights);
  const auto words = Load<Words>(weights);
  return Bits<Floats>(which == 0 ? words << 16 : words & 0xffff0000U);
}

template <Type kType, int kTokens>
void MultiplyFloats(const Tile& tile, int64_t first_output) {
  constexpr int kInputs = kType == Type::kBfloat16 ? 2 : 1;  // a step
  constexpr int64_t kOutputBytes = kInputs * BytesOf(kType);
  Reader<kPanel * kOutputBytes> reader(tile, first_output);
  Floats sums[kTokens][kVectors];
#pragma GCC unroll 12
  for (int token = 0; token < kTokens; ++token) {
    sums[token][0] = Load<Floats>(&tile.sums[token][first_output]);
    sums[token][1] = Load<Floats>(&tile.sums[token][first_output + kLanes]);
  }
  for (int64_t first = 0; first < tile.groups * kGroup; first += kStreams * kInputs) {
    const auto* inputs = reinterpret_cast<const float*>(tile.inputs + first / kGroup * kTileTokens);
    inputs += first % kGroup;
#pragma GCC unroll 4
    for (int stream = 0; stream < kStreams; ++stream, inputs += kInputs) {
      const std::byte* weights = reader.Step(stream);
#pragma GCC unroll 2
      for (int which = 0; which < kInputs; ++which) {
        const Floats low = Widen<kType>(weights, which);
        const Floats high = Widen<kType>(weights + kLanes * kOutputBytes, which);
#pragma GCC unroll 12
        for (int token = 0; token < kTokens; ++token) {
          sums[token][0] += low * inputs[token * kGroup + which];
          sums[token][1] += high * inputs[token * kGroup + which];
        }
      }
    }
    reader.NextRound();
  }
#pragma GCC unroll 12
  for (int token = 0; token < kTokens; ++token) {
    Store(&tile.sums[token][first_output], sums[token][0]);
    Store(&tile.sums[token][first_output + kLanes], sums[token][1]);
  }
}

// Within a group the sum is of integers, and so exact: 32·127·32767 < 2^31.
template <int kTokens>
void MultiplyInt8(const Tile& tile, int64_t first_output) {
  Reader<2 * kPanel> reader(tile, first_output);
  for (int64_t group = 0; group < tile.groups; ++group) {
    const Group* inputs = tile.inputs + group * kTileTokens;
    Ints sums[kTokens][kVectors] = {};
    __builtin_prefetch(tile.scales + (group + 8) * kPanel);
#pragma GCC unroll 1
    for (int pair = 0; pair < kGroup / 2; reader.NextRound()) {
#pragma GCC unroll 1
      for (int stream = 0; stream < kStreams; ++stream, ++pair) {
        const std::byte* weights = reader.Step(stream);
        const Ints low = WidenInt8(weights);
        const Ints high = WidenInt8(weights + 2 * kLanes);
#pragma GCC unroll 12
        for (int token = 0; token < kTokens; ++token) {
          const Ints pairs = Ints{} + Load<int32_t>(&inputs[token].values[pair]);
          sums[token][0] = AddPairProducts(sums[token][0], low, pairs);
          sums[token][1] = AddPairProducts(sums[token][1], high, pairs);
        }
      }
    }
#pragma GCC unroll 2
    for (int vector = 0; vector < kVectors; ++vector) {
      const int64_t output = first_output + vector * kLanes;
      const auto halves = Load<Halves>(tile.scales + group * kPanel + output);
      const auto scales = Bits<Floats>(__builtin_convertvector(halves, Words) << 16);
#pragma GCC unroll 12
      for (int token = 0; token < kTokens; ++token) {
        float* total = &tile.sums[token][output];
        const Floats sum = __builtin_convertvector(sums[token][vector], Floats);
        Store(total, Load<Floats>(total) + scales * sum);
      }
    }
  }
}

// The number of tokens is a constant of each version, so that all sums stay in registers.
template <int kTokens = kTileTokens>
void Multiply(const Tile& tile) {
  if constexpr (kTokens > 1) {
    if (tile.tokens < kTokens) return Multiply<kTokens - 1>(tile);
  }
  for (int64_t output = 0; output < kPanel; output += kSlice) {
    if (tile.type == Type::kFloat32) MultiplyFloats<Type::kFloat32, kTokens>(tile, output);
    if (tile.type == Type::kBfloat16) MultiplyFloats<Type::kBfloat16, kTokens>(tile, output);
    if (tile.type == Type::kFloat16) MultiplyFloats<Type::kFloat16, kTokens>(tile, output);
    if (tile.type == Type::kInt8) MultiplyInt8<kTokens>(tile, output);
  }
}
