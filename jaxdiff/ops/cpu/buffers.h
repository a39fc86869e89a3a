// What all handlers share: the threads, the instruction set, and checks of XLA's buffers.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "kernels.h"
#include "pool.h"
#include "xla/ffi/api/ffi.h"

namespace jaxdiff {

namespace ffi = xla::ffi;

constexpr int64_t kSharedWork = 1 << 16;   // multiplications, below which one thread is faster
constexpr size_t kKeptScratch = 32 << 20;  // bytes

// Set by `jaxdiff_start`, before any handler is registered.
inline Pool* pool = nullptr;
inline std::atomic<const InstructionSet*> chosen_set = nullptr;

inline int64_t CeilDivide(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <typename Buffer>
bool HasShape(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  const auto dimensions = buffer.dimensions();
  return std::equal(dimensions.begin(), dimensions.end(), shape.begin(), shape.end());
}

template <typename T>
T* AtLeast(std::vector<T>& scratch, int64_t size) {
  // What one large call took is given back at the next small one.
  if (scratch.size() > kKeptScratch / sizeof(T) + 2 * size) scratch = std::vector<T>();
  scratch.resize(std::max<size_t>(scratch.size(), size));
  return scratch.data();
}

// The size that an axis must have, if it may be broadcast.
inline int64_t OrOne(int64_t given, int64_t whole) { return given == 1 ? 1 : whole; }

// The row of an array at these indices. An axis of size 1 is broadcast.
template <typename Buffer>
auto* RowAt(const Buffer& buffer, std::initializer_list<int64_t> indices) {
  int64_t offset = 0;
  const int64_t* size = buffer.dimensions().begin();
  for (const int64_t index : indices) {
    offset = offset * *size + (*size == 1 ? 0 : index);
    ++size;
  }
  return buffer.typed_data() + offset * *size;
}

// Calls `visit` with each number below `count`, for a row of `width` numbers.
template <typename Visit>
void ForEachRow(int64_t count, int64_t width, const Visit& visit) {
  const int64_t tasks = std::min(count, pool->threads());
  pool->Run(tasks, count * width >= kSharedWork / 2, [&](int64_t task) {
    for (int64_t row = task * count / tasks; row < (task + 1) * count / tasks; ++row) visit(row);
  });
}

}  // namespace jaxdiff
