// Vectors of kLanes numbers. `instruction_sets.cc` includes this once for each set.

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

template <typename T>
inline T Load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
inline void Store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <typename To, typename From>
inline To Bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return Load<To>(&value);
}

// e^x for x ≤ 0, as 2^n·e^r with |r| ≤ ln(2)/2 and Taylor's series to r^7. Below e^−87 it is 0.
inline Floats Exp(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the last bits.
  const Floats shifted = x * 1.44269504F + kRounder;
  const Floats n = shifted - kRounder;
  const Floats r = x - n * 0.693359375F + n * 2.12194440e-4F;  // ln 2, in two parts
  Floats series = r * (1.F / 5040) + 1.F / 720;
  for (const float term : {1.F / 120, 1.F / 24, 1.F / 6, 0.5F, 1.F, 1.F})
    series = series * r + term;
  const auto power = Bits<Floats>((Bits<Words>(shifted) + 127) << 23);
  return x < -87.F ? Floats{} : series * power;
}
