// The handlers of `int16.py`, which has the shapes.
#pragma once

#include <cstring>

#include "products.h"

namespace jaxdiff {

constexpr int64_t kRoundedTogether = 2 * kDepth;  // inputs that share a scale

// Returns whether a rounded matrix has the shapes for these sizes.
template <typename Words, typename Scales>
bool FitsRounded(const Words& words, const Scales& scales, int64_t inputs, int64_t outputs) {
  const int64_t panels = CeilDivide(outputs, kPanel);
  return HasShape(words, {2 * panels, CeilDivide(inputs, 2 * kGroup) * kGroup, kHalf}) &&
         HasShape(scales, {panels, CeilDivide(inputs, kRoundedTogether), kPanel});
}

// Rounds a matrix of shape [inputs, outputs], or if it is `transposed` [outputs, inputs].
inline ffi::Error RoundMatrix(ffi::BufferR2<ffi::F32> matrix, ffi::ResultBufferR3<ffi::U32> words,
                              ffi::ResultBufferR3<ffi::F32> scales, bool transposed) {
  const InstructionSet& set = *chosen_set;
  const int64_t inputs = matrix.dimensions()[transposed ? 1 : 0];
  const int64_t outputs = matrix.dimensions()[transposed ? 0 : 1];
  if (!FitsRounded(*words, *scales, inputs, outputs)) {
    return ffi::Error::InvalidArgument("round_matrix: the shapes do not fit.");
  }
  const int64_t halves = words->dimensions()[0];
  const int64_t depth = words->dimensions()[1];
  const int64_t blocks = scales->dimensions()[1];
  const float* weights = matrix.typed_data();

  const auto round_half = [&](int64_t half, int64_t block) {
    const int64_t first_input = block * kRoundedTogether;
    const int64_t first_output = half * kHalf;
    const int64_t length = std::min(kRoundedTogether, inputs - first_input);
    const int64_t count = std::clamp<int64_t>(outputs - first_output, 0, kHalf);
    const int64_t block_words = std::min(kDepth, depth - block * kDepth);
    uint32_t* to = words->typed_data() + (half * depth + block * kDepth) * kHalf;
    float* scale = scales->typed_data() + (half / 2 * blocks + block) * kPanel + half % 2 * kHalf;
    if (count < kHalf || length < 2 * block_words) {
      std::fill_n(to, block_words * kHalf, 0);
      std::fill_n(scale, kHalf, 0.F);
    }
    if (!transposed && count == kHalf) {
      set.round_columns(weights + first_input * outputs + first_output, outputs, length, to, scale);
      return;
    }
    for (int64_t i = 0; i < count; ++i) {
      float column[kRoundedTogether];
      const float* row = column;
      if (transposed) row = weights + (first_output + i) * inputs + first_input;
      for (int64_t input = 0; !transposed && input < length; ++input) {
        column[input] = weights[(first_input + input) * outputs + first_output + i];
      }
      uint32_t rounded[kDepth];
      scale[i] = set.round_row(row, length, rounded);
      for (int64_t word = 0; word < block_words; ++word) to[word * kHalf + i] = rounded[word];
    }
  };
  // Neighbouring halves share cache lines and pages, so a task takes several.
  constexpr int64_t kTaskHalves = 8;
  const int64_t runs = CeilDivide(halves, kTaskHalves);
  pool->Run(blocks * runs, inputs * outputs >= kSharedWork, [&](int64_t task) {
    const int64_t first = task % runs * kTaskHalves;
    for (int64_t half = first; half < std::min(halves, first + kTaskHalves); ++half) {
      round_half(half, task / runs);
    }
  });
  return ffi::Error::Success();
}

// Rounds the rows that are not all zeros, and lays them out in tiles. The others' results are
// zeros.
inline Tokens RoundTokens(const InstructionSet& set, const ffi::BufferR2<ffi::F32>& inputs,
                          const ffi::BufferR2<ffi::F32>& results) {
  const int64_t width = inputs.dimensions()[1];
  const int64_t blocks = CeilDivide(width, kRoundedTogether);
  Tokens tokens{CeilDivide(width, 2 * kGroup), {}, {}, nullptr};
  for (int64_t row = 0; row < inputs.dimensions()[0]; ++row) {
    if (!IsZero(inputs.typed_data() + row * width, width)) {
      tokens.rows.push_back(row);
    } else {
      std::fill_n(RowAt(results, {row}), results.dimensions()[1], 0.F);
    }
  }
  const int64_t count = std::ssize(tokens.rows);
  const int64_t tiles = CeilDivide(count, set.tile_tokens);
  thread_local std::vector<Group> scratch;
  Group* groups = AtLeast(scratch, tiles * tokens.groups * set.tile_tokens);
  tokens.tiles = groups;
  tokens.scales.resize(blocks * count);
  ForEachRow(count, width, [&](int64_t i) {
    const int64_t place = i % set.tile_tokens;
    Group* to = groups + (i - place) * tokens.groups + place;
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t first = block * kRoundedTogether;
      const int64_t length = std::min(kRoundedTogether, width - first);
      uint32_t rounded[kDepth];
      tokens.scales[block * count + i] =
          set.round_row(inputs.typed_data() + tokens.rows[i] * width + first, length, rounded);
      for (int64_t word = 0; 2 * word < length; word += kGroup, to += set.tile_tokens) {
        std::memcpy(to, rounded + word, sizeof(Group));
      }
    }
  });
  return tokens;
}

// Lays out as tokens the columns that `RoundMatrix` has rounded, which saves a transpose.
inline Tokens ColumnsAsTokens(const InstructionSet& set, const ffi::BufferR3<ffi::U32>& words,
                              const ffi::BufferR3<ffi::F32>& scales, int64_t count) {
  const int64_t blocks = scales.dimensions()[1];
  Tokens tokens{words.dimensions()[1] / kGroup, std::vector<int64_t>(count),
                std::vector<float>(blocks * count), nullptr};
  thread_local std::vector<Group> scratch;
  Group* groups =
      AtLeast(scratch, CeilDivide(count, set.tile_tokens) * tokens.groups * set.tile_tokens);
  tokens.tiles = groups;
  ForEachRow(count, words.dimensions()[1], [&](int64_t i) {
    tokens.rows[i] = i;
    for (int64_t block = 0; block < blocks; ++block) {
      tokens.scales[block * count + i] = RowAt(scales, {i / kPanel, block})[i % kPanel];
    }
    const uint32_t* from = RowAt(words, {i / kHalf, 0}) + i % kHalf;
    const int64_t place = i % set.tile_tokens;
    Group* to = groups + (i - place) * tokens.groups + place;
    for (int64_t group = 0; group < tokens.groups; ++group, to += set.tile_tokens) {
      for (float& word : to->values) {
        std::memcpy(&word, from, sizeof word);
        from += kHalf;
      }
    }
  });
  return tokens;
}

// Writes tokens·matrix, for a matrix from `RoundMatrix`.
//
// A task takes some tokens and a run of panels. One block of those tokens' inputs, and all of their
// sums, stay in the L2 cache.
inline void MultiplyInBlocks(const InstructionSet& set, const Tokens& tokens,
                             const ffi::BufferR3<ffi::U32>& words,
                             const ffi::BufferR3<ffi::F32>& scales,
                             const ffi::BufferR2<ffi::F32>& results) {
  constexpr int64_t kTaskTokens = 192;
  constexpr int64_t kTaskPanels = 6;
  const int64_t outputs = results.dimensions()[1];
  const int64_t count = std::ssize(tokens.rows);
  const int64_t tiles = CeilDivide(count, set.tile_tokens);
  const int64_t parts = CeilDivide(count, kTaskTokens);
  const int64_t all_panels = scales.dimensions()[0];
  const int64_t rounds = CeilDivide(all_panels, kTaskPanels * pool->threads());
  const int64_t runs = std::min(all_panels, rounds * pool->threads());
  pool->Run(parts * runs, true, [&](int64_t task) {
    const int64_t first = task % parts * tiles / parts * set.tile_tokens;
    const int64_t first_panel = task / parts * all_panels / runs;
    const int64_t panels = (task / parts + 1) * all_panels / runs - first_panel;
    Block block{};
    block.tokens = std::min(count, (task % parts + 1) * tiles / parts * set.tile_tokens) - first;
    block.token_groups = tokens.groups;
    block.half_words = words.dimensions()[1] * kHalf;
    thread_local std::vector<Group> scratch;
    Group* sums = AtLeast(scratch, panels * block.tokens);  // [panels, tokens]
    std::fill_n(sums, panels * block.tokens, Group{});
    for (int64_t number = 0; number < scales.dimensions()[1]; ++number) {
      const int64_t group = number * kDepth / kGroup;
      block.groups = std::min(kDepth / kGroup, tokens.groups - group);
      block.inputs = tokens.tiles + first * tokens.groups + group * set.tile_tokens;
      block.token_scales = tokens.scales.data() + number * count + first;
      for (int64_t panel = 0; panel < panels; ++panel) {
        block.weights = RowAt(words, {2 * (first_panel + panel), number * kDepth});
        block.weight_scales = RowAt(scales, {first_panel + panel, number});
        block.sums = sums + panel * block.tokens;
        set.multiply_block(block);
      }
    }
    for (int64_t token = 0; token < block.tokens; ++token) {
      float* row = RowAt(results, {tokens.rows[first + token]});
      for (int64_t panel = 0; panel < panels; ++panel) {
        const int64_t output = (first_panel + panel) * kPanel;
        const float* sum = sums[panel * block.tokens + token].values;
        if (output + kPanel <= outputs) std::memcpy(row + output, sum, sizeof(Group));
        if (output + kPanel > outputs) std::copy_n(sum, outputs - output, row + output);
      }
    }
  });
}

inline ffi::Error MultiplyRounded(ffi::BufferR2<ffi::F32> inputs, ffi::BufferR3<ffi::U32> words,
                                  ffi::BufferR3<ffi::F32> scales,
                                  ffi::ResultBufferR2<ffi::F32> results) {
  const InstructionSet& set = *chosen_set;
  if (!FitsRounded(words, scales, inputs.dimensions()[1], results->dimensions()[1]) ||
      results->dimensions()[0] != inputs.dimensions()[0]) {
    return ffi::Error::InvalidArgument("multiply_rounded: the shapes do not fit.");
  }
  MultiplyInBlocks(set, RoundTokens(set, inputs, *results), words, scales, *results);
  return ffi::Error::Success();
}

// leftᵀ·right, where both are from `RoundMatrix`.
inline ffi::Error MultiplyTransposed(ffi::BufferR3<ffi::U32> left_words,
                                     ffi::BufferR3<ffi::F32> left_scales,
                                     ffi::BufferR3<ffi::U32> words, ffi::BufferR3<ffi::F32> scales,
                                     ffi::ResultBufferR2<ffi::F32> results) {
  const InstructionSet& set = *chosen_set;
  const int64_t inputs = 2 * words.dimensions()[1];
  const int64_t count = results->dimensions()[0];
  if (!FitsRounded(left_words, left_scales, inputs, count) ||
      !FitsRounded(words, scales, inputs, results->dimensions()[1])) {
    return ffi::Error::InvalidArgument("multiply_transposed: the shapes do not fit.");
  }
  MultiplyInBlocks(set, ColumnsAsTokens(set, left_words, left_scales, count), words, scales,
                   *results);
  return ffi::Error::Success();
}

}  // namespace jaxdiff
