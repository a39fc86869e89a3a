// The handler of `panels.project`, and how a product is shared out among the threads.
#pragma once

#include <utility>

#include "buffers.h"

namespace jaxdiff {

constexpr int64_t kBlockBytes = 384 << 10;  // of tokens that stay in the L2 cache together
constexpr int64_t kWeightBytes = 48 << 10;  // of a panel that are read at a time
constexpr int64_t kTaskTiles = 16;
constexpr int64_t kTaskWork = 1 << 23;  // multiplications, above which a task is split again

// One matrix of a projection, and where its results go.
struct Layer {
  Type type;
  int64_t panels;
  int64_t outputs;
  const std::byte* weights;
  const uint16_t* scales;
  const float* bias;  // or null
  float* results;     // [tokens, outputs]
};

// The wanted tokens, in tiles.
struct Tokens {
  int64_t groups;
  std::vector<int64_t> rows;
  std::vector<float> scales;
  const Group* tiles;  // [tiles, groups, tile_tokens]
};

// Reads a layer's three arguments and its result. Returns whether they fit each other.
inline bool ReadLayer(const ffi::RemainingArgs& arguments, const ffi::RemainingRets& results,
                      size_t index, int32_t type, int64_t tokens, int64_t groups, Layer& layer) {
  auto weights = arguments.get<ffi::AnyBuffer>(3 * index);
  auto scales = arguments.get<ffi::BufferR3<ffi::U16>>(3 * index + 1);
  auto bias = arguments.get<ffi::BufferR1<ffi::F32>>(3 * index + 2);
  auto result = results.get<ffi::BufferR2<ffi::F32>>(index);
  if (!weights || !scales || !bias || !result) return false;
  if (type < 0 || type > static_cast<int32_t>(Type::kInt8)) return false;
  layer.type = static_cast<Type>(type);
  layer.outputs = (*result)->dimensions()[1];
  layer.panels = CeilDivide(layer.outputs, kPanel);
  layer.weights = static_cast<const std::byte*>(weights->untyped_data());
  layer.scales = scales->typed_data();
  layer.bias = HasShape(*bias, {0}) ? nullptr : bias->typed_data();
  layer.results = (*result)->typed_data();
  const int64_t together = layer.type == Type::kBfloat16 || layer.type == Type::kInt8 ? 2 : 1;
  return HasShape(*weights, {kStreams, layer.panels, groups * kGroup / together / kStreams, kPanel,
                             together}) &&
         std::cmp_equal(ffi::ByteWidth(weights->element_type()), BytesOf(layer.type)) &&
         HasShape(*scales, {layer.panels, layer.type == Type::kInt8 ? groups : 0, kPanel}) &&
         (layer.bias == nullptr || HasShape(*bias, {layer.outputs})) &&
         HasShape(**result, {tokens, layer.outputs});
}

// Multiplies one panel with the tiles from `first_tile` up to `end_tile`.
//
// All tiles take one block of the panel before the next, which meanwhile comes from memory.
inline void MultiplyPanel(const InstructionSet& set, const Layer& layer, int64_t panel,
                          bool is_followed, const Tokens& tokens, int64_t first_tile,
                          int64_t end_tile) {
  const int64_t first = first_tile * set.tile_tokens;
  const int64_t count = std::min(end_tile * set.tile_tokens, std::ssize(tokens.rows)) - first;
  alignas(64) float sums[kTaskTiles * kMostTileTokens][kPanel];
  std::fill_n(sums[0], count * kPanel, 0.F);
  const int64_t group_bytes = kGroup * kPanel * BytesOf(layer.type);
  const int64_t blocks = CeilDivide(tokens.groups * group_bytes, kWeightBytes);
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first_group = block * tokens.groups / blocks;
    const int64_t groups_before = panel * tokens.groups + first_group;
    Tile tile{};
    tile.type = layer.type;
    tile.groups = (block + 1) * tokens.groups / blocks - first_group;
    tile.panel = layer.weights + groups_before * group_bytes / kStreams;
    tile.stream_bytes = layer.panels * tokens.groups * group_bytes / kStreams;
    if (layer.type == Type::kInt8) tile.scales = layer.scales + groups_before * kPanel;
    tile.passes = end_tile - first_tile;
    tile.is_followed = is_followed || block + 1 < blocks;
    for (tile.pass = 0; tile.pass < tile.passes; ++tile.pass) {
      const int64_t token = tile.pass * set.tile_tokens;
      tile.tokens = std::min(set.tile_tokens, count - token);
      tile.inputs = tokens.tiles + (first + token) * tokens.groups + first_group * set.tile_tokens;
      tile.sums = sums + token;
      set.multiply(tile);
    }
  }
  const int64_t first_output = panel * kPanel;
  const int64_t outputs = std::min(kPanel, layer.outputs - first_output);
  float bias[kPanel] = {};
  if (layer.bias != nullptr) std::copy_n(layer.bias + first_output, outputs, bias);
  for (int64_t token = 0; token < count; ++token) {
    float* results = layer.results + tokens.rows[first + token] * layer.outputs + first_output;
    const float scale = tokens.scales[first + token];
    for (int64_t i = 0; i < outputs; ++i) results[i] = scale * sums[token][i] + bias[i];
  }
}

inline bool IsZero(const float* token, int64_t width) {
  return std::all_of(token, token + width, [](float x) { return x == 0; });
}

// Lays the wanted tokens that are not zeros out in tiles. The others' results are those of zeros.
inline Tokens PrepareTokens(const InstructionSet& set, const ffi::BufferR2<ffi::F32>& inputs,
                            const uint8_t* wanted, const std::vector<Layer>& layers) {
  const int64_t width = inputs.dimensions()[1];
  Tokens tokens{CeilDivide(width, kGroup), {}, {}, nullptr};
  for (int64_t row = 0; row < inputs.dimensions()[0]; ++row) {
    if (wanted[row] != 0 && !IsZero(inputs.typed_data() + row * width, width)) {
      tokens.rows.push_back(row);
      continue;
    }
    for (const Layer& layer : layers) {
      float* results = layer.results + row * layer.outputs;
      if (layer.bias == nullptr) std::fill_n(results, layer.outputs, 0.F);
      if (layer.bias != nullptr) std::copy_n(layer.bias, layer.outputs, results);
    }
  }
  const int64_t count = std::ssize(tokens.rows);
  const int64_t tiles = CeilDivide(count, set.tile_tokens);
  thread_local std::vector<Group> scratch;
  Group* groups = AtLeast(scratch, tiles * tokens.groups * set.tile_tokens);
  tokens.tiles = groups;
  tokens.scales.resize(count);
  pool->Run(tiles, count * width >= kSharedWork / 4, [&](int64_t tile) {
    const int64_t first = tile * set.tile_tokens;
    for (int64_t i = first; i < std::min(count, first + set.tile_tokens); ++i) {
      tokens.scales[i] = set.prepare_token(inputs.typed_data() + tokens.rows[i] * width, width,
                                           layers[0].type == Type::kInt8,
                                           groups + first * tokens.groups + i - first);
    }
  });
  return tokens;
}

// W·x + bias for each of several layers. Each has the arguments weights, scales and bias.
inline ffi::Error Project(ffi::BufferR2<ffi::F32> inputs, ffi::BufferR1<ffi::U8> wanted,
                          ffi::RemainingArgs arguments, ffi::RemainingRets results,
                          ffi::Span<const int32_t> types) {
  const InstructionSet& set = *chosen_set;
  const int64_t groups = CeilDivide(inputs.dimensions()[1], kGroup);
  std::vector<Layer> layers(types.size());
  bool fits = groups > 0 && HasShape(wanted, {inputs.dimensions()[0]}) && !layers.empty() &&
              arguments.size() == 3 * layers.size() && results.size() == layers.size();
  int64_t panels = 0;
  for (size_t i = 0; fits && i < layers.size(); ++i) {
    fits = ReadLayer(arguments, results, i, types[i], inputs.dimensions()[0], groups, layers[i]) &&
           (layers[i].type == Type::kInt8) == (layers[0].type == Type::kInt8);
    panels += layers[i].panels;
  }
  if (!fits) return ffi::Error::InvalidArgument("project: the shapes or types do not fit.");

  const Tokens tokens = PrepareTokens(set, inputs, wanted.typed_data(), layers);
  const int64_t tiles = CeilDivide(std::ssize(tokens.rows), set.tile_tokens);
  if (tiles == 0) return ffi::Error::Success();
  // A task is a block of tokens with a run of panels, which is one long read from memory.
  const int64_t tile_bytes = groups * set.tile_tokens * static_cast<int64_t>(sizeof(Group));
  const int64_t blocks =
      CeilDivide(tiles, std::clamp<int64_t>(kBlockBytes / tile_bytes, 4, kTaskTiles));
  const int64_t work = std::ssize(tokens.rows) * groups * kGroup * panels * kPanel;
  const int64_t rounds = CeilDivide(work, blocks * pool->threads() * kTaskWork);
  const int64_t runs = std::min(panels, pool->threads() * std::min<int64_t>(rounds, 8));
  pool->Run(blocks * runs, work >= kSharedWork, [&](int64_t task) {
    const int64_t block = task / runs;
    int64_t first = task % runs * panels / runs;
    int64_t end = (task % runs + 1) * panels / runs;
    for (const Layer& layer : layers) {
      const int64_t own_end = std::min(end, layer.panels);
      for (int64_t panel = std::max<int64_t>(first, 0); panel < own_end; ++panel) {
        MultiplyPanel(set, layer, panel, panel + 1 < own_end, tokens, block * tiles / blocks,
                      (block + 1) * tiles / blocks);
      }
      first -= layer.panels;
      end -= layer.panels;
    }
  });
  return ffi::Error::Success();
}

}  // namespace jaxdiff
