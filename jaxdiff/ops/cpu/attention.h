// The handlers of `attention.py`, which has the shapes.
#pragma once

#include "buffers.h"

namespace jaxdiff {

// The arguments of attention. The heads that share keys and values count as further queries.
class Attention {
 public:
  using Heads = ffi::BufferR4<ffi::F32>;
  using Table = ffi::BufferR2<ffi::S32>;  // where each row's keys lie in a pool

  // A bias or a table without entries counts as none.
  Attention(const Heads& queries, const Heads& keys, const Heads& values,
            const ffi::BufferR3<ffi::U8>& mask, const Heads* bias, const Table* table,
            bool heads_first)
      : queries_(queries),
        keys_(keys),
        values_(values),
        mask_(mask),
        bias_(bias != nullptr && bias->element_count() > 0 ? bias : nullptr),
        table_(table != nullptr && table->element_count() > 0 ? table : nullptr),
        heads_first_(heads_first) {}

  const InstructionSet& set = *chosen_set;

  [[nodiscard]] int64_t batch() const { return queries_.dimensions()[0]; }
  [[nodiscard]] int64_t heads() const { return queries_.dimensions()[heads_first_ ? 1 : 2]; }
  [[nodiscard]] int64_t length() const { return queries_.dimensions()[heads_first_ ? 2 : 1]; }
  [[nodiscard]] int64_t depth() const { return queries_.dimensions()[3]; }
  [[nodiscard]] int64_t shared_heads() const { return keys_.dimensions()[heads_first_ ? 1 : 2]; }
  [[nodiscard]] int64_t stored() const { return keys_.dimensions()[heads_first_ ? 2 : 1]; }
  [[nodiscard]] int64_t slots() const {
    return table_ == nullptr ? stored() : table_->dimensions()[1];
  }
  [[nodiscard]] int64_t group() const { return heads() / shared_heads(); }
  [[nodiscard]] int64_t tiles() const { return CeilDivide(group() * length(), set.tile_queries); }

  // Whether the arguments fit each other, and these outputs.
  [[nodiscard]] bool Fits(const Heads& outputs) const {
    const auto mask_shape = mask_.dimensions();
    return shared_heads() > 0 && heads() % shared_heads() == 0 && slots() < INT32_MAX &&
           (table_ == nullptr ? keys_.dimensions()[0] == batch() : TableFits()) &&
           keys_.dimensions()[3] == depth() && values_.dimensions() == keys_.dimensions() &&
           HasShape(mask_,
                    {OrOne(mask_shape[0], batch()), OrOne(mask_shape[1], length()), slots()}) &&
           (bias_ == nullptr || HasShape(*bias_, {OrOne(bias_->dimensions()[0], batch()), heads(),
                                                  length(), slots()})) &&
           HasShape(outputs, {batch(), length(), heads(), depth()});
  }

  // Returns one tile of the queries that share a head's keys. Its scratch is the thread's.
  [[nodiscard]] Queries Tile(int64_t row, int64_t shared_head, int64_t tile,
                             const Heads& outputs) const {
    thread_local std::vector<Group> vectors;
    thread_local std::vector<uint32_t> numbers;
    const int64_t first = tile * set.tile_queries;
    Queries work{};
    work.count = std::min(set.tile_queries, group() * length() - first);
    work.keys = slots();
    work.depth = depth();
    work.key_rows = At(keys_, row, shared_head, 0);
    work.value_rows = At(values_, row, shared_head, 0);
    work.slots = table_ == nullptr ? nullptr : RowAt(*table_, {row});
    work.stride = heads_first_ ? depth() : shared_heads() * depth();
    work.vectors = AtLeast(vectors, 2 * (depth() + slots() + kKeysAtATime));
    work.seen_by = AtLeast(numbers, 2 * (slots() + kKeysAtATime));
    work.visible = work.seen_by + slots() + kKeysAtATime;
    for (int64_t lane = 0; lane < work.count; ++lane) {
      const int64_t position = (first + lane) / group();
      const int64_t head = shared_head * group() + (first + lane) % group();
      work.query[lane] = At(queries_, row, head, position);
      work.mask[lane] = RowAt(mask_, {row, position});
      work.bias[lane] = bias_ == nullptr ? nullptr : RowAt(*bias_, {row, head, position});
      work.output[lane] = RowAt(outputs, {row, position, head});
    }
    return work;
  }

 private:
  [[nodiscard]] bool TableFits() const {
    const int32_t* first = table_->typed_data();
    uint32_t most = 0;  // A negative slot counts as a very large one.
    std::for_each_n(first, table_->element_count(),
                    [&](uint32_t slot) { most = std::max(most, slot); });
    return keys_.dimensions()[0] == 1 && table_->dimensions()[0] == batch() && bias_ == nullptr &&
           most < stored() && stored() < INT32_MAX;
  }

  [[nodiscard]] float* At(const Heads& x, int64_t row, int64_t head, int64_t position) const {
    return heads_first_ ? RowAt(x, {row, head, position}) : RowAt(x, {row, position, head});
  }

  const Heads& queries_;
  const Heads& keys_;
  const Heads& values_;
  const ffi::BufferR3<ffi::U8>& mask_;
  const Heads* bias_;
  const Table* table_;
  bool heads_first_;
};

inline ffi::Error Attend(Attention::Heads queries, Attention::Heads keys, Attention::Heads values,
                         ffi::BufferR3<ffi::U8> mask, Attention::Heads bias, Attention::Table table,
                         ffi::ResultBufferR4<ffi::F32> outputs, bool heads_first) {
  const Attention attention(queries, keys, values, mask, &bias, &table, heads_first);
  if (!attention.Fits(*outputs))
    return ffi::Error::InvalidArgument("attend: the shapes do not fit.");
  const int64_t tiles = attention.tiles();
  const int64_t heads = attention.shared_heads();
  const int64_t tasks = attention.batch() * heads * tiles;
  const bool is_large = tasks * attention.slots() * attention.depth() * 8 >= kSharedWork;
  pool->Run(tasks, is_large, [&](int64_t task) {
    // Under a causal mask the last queries take longest, so they start first.
    const int64_t tile = tiles - 1 - task % tiles;
    attention.set.attend(
        attention.Tile(task / tiles / heads, task / tiles % heads, tile, *outputs));
  });
  return ffi::Error::Success();
}

// Every array has its positions before its heads. A task alone adds to its keys' gradients.
inline ffi::Error AttendBackward(Attention::Heads queries, Attention::Heads keys,
                                 Attention::Heads values, ffi::BufferR3<ffi::U8> mask,
                                 Attention::Heads of_outputs,
                                 ffi::ResultBufferR4<ffi::F32> of_queries,
                                 ffi::ResultBufferR4<ffi::F32> of_keys,
                                 ffi::ResultBufferR4<ffi::F32> of_values) {
  const Attention attention(queries, keys, values, mask, nullptr, nullptr, false);
  if (!attention.Fits(of_outputs) || !attention.Fits(*of_queries) ||
      !(of_keys->dimensions() == keys.dimensions()) ||
      !(of_values->dimensions() == keys.dimensions())) {
    return ffi::Error::InvalidArgument("attend_backward: the shapes do not fit.");
  }
  std::fill_n(of_keys->typed_data(), keys.element_count(), 0.F);
  std::fill_n(of_values->typed_data(), keys.element_count(), 0.F);
  const int64_t heads = attention.shared_heads();
  pool->Run(attention.batch() * heads, true, [&](int64_t task) {
    Gradients gradients{};
    gradients.of_keys = RowAt(*of_keys, {task / heads, 0, task % heads});
    gradients.of_values = RowAt(*of_values, {task / heads, 0, task % heads});
    for (int64_t tile = 0; tile < attention.tiles(); ++tile) {
      const Queries work = attention.Tile(task / heads, task % heads, tile, *of_queries);
      for (int64_t lane = 0; lane < work.count; ++lane) {
        gradients.of_output[lane] =
            of_outputs.typed_data() + (work.query[lane] - queries.typed_data());
      }
      attention.set.attend_backward(work, gradients);
    }
  });
  return ffi::Error::Success();
}

}  // namespace jaxdiff
