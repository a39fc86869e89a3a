// What XLA calls. A handler checks every shape, and then shares its work out among the threads.

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <vector>

#include "attention.h"
#include "buffers.h"
#include "products.h"
#include "rounded.h"

namespace jaxdiff {
namespace {

std::atomic<uint32_t> interrupts = 0;  // See `interrupts.py`.

// A bias without entries counts as none.
ffi::Error Normalize(ffi::BufferR2<ffi::F32> x, ffi::BufferR1<ffi::F32> scale,
                     ffi::BufferR1<ffi::F32> bias, ffi::ResultBufferR2<ffi::F32> y, float epsilon,
                     bool centres) {
  const InstructionSet& set = *chosen_set;
  const int64_t rows = x.dimensions()[0];
  const int64_t width = x.dimensions()[1];
  const bool has_bias = !HasShape(bias, {0});
  if (!HasShape(scale, {width}) || (has_bias && !HasShape(bias, {width})) ||
      !HasShape(*y, {rows, width})) {
    return ffi::Error::InvalidArgument("normalize: the shapes do not fit.");
  }
  const Norm norm{width, scale.typed_data(), has_bias ? bias.typed_data() : nullptr, epsilon,
                  centres};
  ForEachRow(rows, width,
             [&](int64_t row) { set.normalize(norm, RowAt(x, {row}), RowAt(*y, {row})); });
  return ffi::Error::Success();
}

// From [batch, length, heads, depth] to [batch, heads, length, depth].
ffi::Error Rotate(ffi::BufferR4<ffi::F32> x, ffi::BufferR3<ffi::F32> cos,
                  ffi::BufferR3<ffi::F32> sin, ffi::ResultBufferR4<ffi::F32> y) {
  const InstructionSet& set = *chosen_set;
  const int64_t batch = x.dimensions()[0];
  const int64_t length = x.dimensions()[1];
  const int64_t heads = x.dimensions()[2];
  const int64_t depth = x.dimensions()[3];
  const int64_t angle_rows = OrOne(cos.dimensions()[0], batch);
  if (depth % 2 != 0 || !HasShape(cos, {angle_rows, length, depth / 2}) ||
      !HasShape(sin, {angle_rows, length, depth / 2}) ||
      !HasShape(*y, {batch, heads, length, depth})) {
    return ffi::Error::InvalidArgument("rotate: the shapes do not fit.");
  }
  ForEachRow(batch * length, heads * depth, [&](int64_t token) {
    const int64_t row = token / length;
    const int64_t position = token % length;
    for (int64_t head = 0; head < heads; ++head) {
      set.rotate(RowAt(x, {row, position, head}), RowAt(cos, {row, position}),
                 RowAt(sin, {row, position}), depth / 2, RowAt(*y, {row, head, position}));
    }
  });
  return ffi::Error::Success();
}

ffi::Error Interrupts(ffi::AnyBuffer /*step*/, ffi::ResultBufferR0<ffi::U32> count) {
  *count->typed_data() = interrupts;
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxdiff

namespace ffi = xla::ffi;

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdiff_project, jaxdiff::Project,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::U8>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<ffi::Span<const int32_t>>("types"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdiff_round_matrix, jaxdiff::RoundMatrix,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Ret<ffi::BufferR3<ffi::U32>>()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Attr<bool>("transposed"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdiff_multiply_rounded, jaxdiff::MultiplyRounded,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR3<ffi::U32>>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdiff_multiply_transposed, jaxdiff::MultiplyTransposed,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR3<ffi::U32>>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR3<ffi::U32>>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdiff_attend, jaxdiff::Attend,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR3<ffi::U8>>()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR4<ffi::F32>>()
                                  .Attr<bool>("heads_first"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdiff_attend_backward, jaxdiff::AttendBackward,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR3<ffi::U8>>()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Ret<ffi::BufferR4<ffi::F32>>()
                                  .Ret<ffi::BufferR4<ffi::F32>>()
                                  .Ret<ffi::BufferR4<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdiff_normalize, jaxdiff::Normalize,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::F32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<float>("epsilon")
                                  .Attr<bool>("centres"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdiff_rotate, jaxdiff::Rotate,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Ret<ffi::BufferR4<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxdiff_interrupts, jaxdiff::Interrupts,
    ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Ret<ffi::BufferR0<ffi::U32>>());

// Returns the new count.
extern "C" uint32_t jaxdiff_add_interrupts(uint32_t more) { return jaxdiff::interrupts += more; }

// Chooses the named instruction set, or for "" the fastest, and starts the threads if there are
// none yet. Returns the set's name, or null if this processor lacks it.
extern "C" const char* jaxdiff_start(const char* name, int threads) {
  static auto* const pool = new jaxdiff::Pool(std::max(threads, 1));
  jaxdiff::pool = pool;
  for (int index = 0; const auto* set = jaxdiff::InstructionSetAt(index); ++index) {
    if (set->is_supported() && (*name == '\0' || std::strcmp(name, set->name) == 0)) {
      jaxdiff::chosen_set = set;
      return set->name;
    }
  }
  return nullptr;
}

#pragma GCC visibility pop
