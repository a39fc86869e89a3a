// Compiles the kernels once for each instruction set. A set gives its vectors' width, how many
// tokens fit its registers, and the three operations that compilers do not find by themselves:
//
//   WidenFloat16     kLanes float16 as float32
//   WidenInt8        2·kLanes int8 as int16
//   AddPairProducts  sum + a₀·b₀ + a₁·b₁, where each lane of a and b holds two int16
//
// The last adds in assembly, or GCC would regroup the sums and run out of registers.

#include <initializer_list>
#include <iterator>

#include "kernels.h"

#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(name) \
  PRAGMA(clang attribute push(__attribute__((target(name))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(name) PRAGMA(GCC push_options) PRAGMA(GCC target(name))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace jaxdiff {
namespace {

namespace plain {
constexpr int64_t kLanes = 4;
constexpr int kTileTokens = 6;
#include "vectors.inc"

// For finite values. XLA turns subnormal float32 off, so subnormal halves go through integers.
inline Floats WidenFloat16(const std::byte* from) {
  const Words bits = __builtin_convertvector(Load<Halves>(from), Words);
  const auto magnitude = Bits<Ints>(bits & 0x7fff);
  const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24F;
  const auto normal = Bits<Floats>((magnitude << 13) + ((127 - 15) << 23));
  return Bits<Floats>(Bits<Words>(magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}
inline Ints WidenInt8(const std::byte* from) {
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  return Bits<Ints>(__builtin_convertvector(Load<Bytes>(from), Shorts));
}
inline Ints AddPairProducts(Ints sum, Ints a, Ints b) {
  const Ints a_first = Bits<Ints>(Bits<Words>(a) << 16) >> 16;
  const Ints b_first = Bits<Ints>(Bits<Words>(b) << 16) >> 16;
  return sum + a_first * b_first + (a >> 16) * (b >> 16);
}
#include "kernels.inc"
}  // namespace plain

bool Always() { return true; }

#ifdef __x86_64__
BEGIN_TARGET("avx2,fma,f16c")
namespace avx2 {
constexpr int64_t kLanes = 8;
constexpr int kTileTokens = 6;
#include "vectors.inc"

inline Floats WidenFloat16(const std::byte* from) { return _mm256_cvtph_ps(Load<__m128i>(from)); }
inline Ints WidenInt8(const std::byte* from) {
  return Bits<Ints>(_mm256_cvtepi8_epi16(Load<__m128i>(from)));
}
inline Ints AddPairProducts(Ints sum, Ints a, Ints b) {
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(Bits<__m256i>(a), Bits<__m256i>(b))));
  return sum;
}
#include "kernels.inc"
}  // namespace avx2
END_TARGET

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
namespace avx512 {
constexpr int64_t kLanes = 16;
constexpr int kTileTokens = 12;
#include "vectors.inc"

inline Floats WidenFloat16(const std::byte* from) {
  return _mm512_maskz_cvtph_ps(0xffff, Load<__m256i>(from));
}
inline Ints WidenInt8(const std::byte* from) {
  return Bits<Ints>(_mm512_cvtepi8_epi16(Load<__m256i>(from)));
}
inline Ints AddPairProducts(Ints sum, Ints a, Ints b) {
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16(Bits<__m512i>(a), Bits<__m512i>(b))));
  return sum;
}
#include "kernels.inc"
}  // namespace avx512
END_TARGET

BEGIN_TARGET("avx512vnni,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
namespace vnni {
using avx512::kLanes, avx512::kTileTokens, avx512::WidenFloat16, avx512::WidenInt8;
#include "vectors.inc"

inline Ints AddPairProducts(Ints sum, Ints a, Ints b) {
  return Bits<Ints>(_mm512_dpwssd_epi32(Bits<__m512i>(sum), Bits<__m512i>(a), Bits<__m512i>(b)));
}
#include "kernels.inc"
}  // namespace vnni
END_TARGET

// Every processor with AVX2 and FMA has F16C, and every one with AVX-512 BW has the rest.
bool HasAvx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
bool HasAvx512() { return __builtin_cpu_supports("avx512bw"); }
bool HasVnni() { return HasAvx512() && __builtin_cpu_supports("avx512vnni"); }
#endif

constexpr InstructionSet kSets[] = {
#ifdef __x86_64__
    vnni::Kernels("avx512_vnni", HasVnni),
    avx512::Kernels("avx512", HasAvx512),
    avx2::Kernels("avx2", HasAvx2),
#endif
    plain::Kernels("plain", Always),
};

}  // namespace

const InstructionSet* InstructionSetAt(int index) {
  return 0 <= index && index < static_cast<int>(std::size(kSets)) ? &kSets[index] : nullptr;
}

}  // namespace jaxdiff
