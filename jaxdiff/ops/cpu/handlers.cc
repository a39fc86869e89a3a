// What XLA calls. A handler checks every shape, and then shares its work out among the threads.

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <utility>
#include <vector>

#include "kernels.h"
#include "pool.h"
#include "xla/ffi/api/ffi.h"

namespace jaxdiff {
namespace {

namespace ffi = xla::ffi;

constexpr int64_t kSharedWork = 1 << 16;    // multiplications, below which one thread is faster
constexpr int64_t kBlockBytes = 384 << 10;  // of tokens that stay in the L2 cache together
constexpr int64_t kTaskWork = 1 << 23;      // multiplications, above which a task is split again
constexpr size_t kKeptScratch = 8 << 20;    // bytes

// Set by `jaxdiff_start`, before any handler is registered.
Pool* pool = nullptr;
std::atomic<const InstructionSet*> chosen_set = nullptr;

std::atomic<uint32_t> interrupts = 0;  // See `interrupts.py`.

int64_t CeilDivide(int64_t a, int64_t b) { return (a + b - 1) / b; }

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
bool ReadLayer(const ffi::RemainingArgs& arguments, const ffi::RemainingRets& results, size_t index,
               int32_t type, int64_t tokens, int64_t groups, Layer& layer) {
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
void MultiplyPanel(const InstructionSet& set, const Layer& layer, int64_t panel, bool is_followed,
                   const Tokens& tokens, int64_t first_tile, int64_t end_tile) {
  const int64_t bytes = tokens.groups * kGroup * kPanel * BytesOf(layer.type) / kStreams;
  const int64_t first_output = panel * kPanel;
  const int64_t outputs = std::min(kPanel, layer.outputs - first_output);
  float bias[kPanel] = {};
  if (layer.bias != nullptr) std::copy_n(layer.bias + first_output, outputs, bias);
  alignas(64) float sums[kMostTileTokens][kPanel];
  Tile tile{};
  tile.type = layer.type;
  tile.groups = tokens.groups;
  tile.panel = layer.weights + panel * bytes;
  if (layer.type == Type::kInt8) tile.scales = layer.scales + panel * tokens.groups * kPanel;
  tile.passes = end_tile - first_tile;
  tile.stream_bytes = layer.panels * bytes;
  tile.is_followed = is_followed;
  tile.sums = sums;
  for (int64_t number = first_tile; number < end_tile; ++number) {
    const int64_t first = number * set.tile_tokens;
    tile.tokens = std::min<int64_t>(set.tile_tokens, std::ssize(tokens.rows) - first);
    tile.inputs = tokens.tiles + first * tokens.groups;
    tile.pass = number - first_tile;
    set.multiply(tile);
    for (int64_t token = 0; token < tile.tokens; ++token) {
      float* results = layer.results + tokens.rows[first + token] * layer.outputs + first_output;
      const float scale = tokens.scales[first + token];
      for (int64_t i = 0; i < outputs; ++i) results[i] = scale * sums[token][i] + bias[i];
    }
  }
}

// Lays the wanted tokens out in tiles. The others' results are those of zeros.
Tokens PrepareTokens(const InstructionSet& set, const ffi::BufferR2<ffi::F32>& inputs,
                     const uint8_t* wanted, const std::vector<Layer>& layers) {
  const int64_t width = inputs.dimensions()[1];
  Tokens tokens{CeilDivide(width, kGroup), {}, {}, nullptr};
  for (int64_t row = 0; row < inputs.dimensions()[0]; ++row) {
    if (wanted[row] != 0) {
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
ffi::Error Project(ffi::BufferR2<ffi::F32> inputs, ffi::BufferR1<ffi::U8> wanted,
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
  const int64_t blocks = CeilDivide(tiles, std::clamp<int64_t>(kBlockBytes / tile_bytes, 4, 8));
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

// The size that an axis must have, if it may be broadcast.
int64_t OrOne(int64_t given, int64_t whole) { return given == 1 ? 1 : whole; }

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

// The shapes are those of `cpu.attention.attend`. A bias without entries counts as none.
ffi::Error Attend(ffi::BufferR4<ffi::F32> queries, ffi::BufferR4<ffi::F32> keys,
                  ffi::BufferR4<ffi::F32> values, ffi::BufferR3<ffi::U8> mask,
                  ffi::BufferR4<ffi::F32> bias, ffi::ResultBufferR4<ffi::F32> outputs) {
  const InstructionSet& set = *chosen_set;
  const int64_t batch = queries.dimensions()[0];
  const int64_t heads = queries.dimensions()[1];
  const int64_t length = queries.dimensions()[2];
  const int64_t depth = queries.dimensions()[3];
  const int64_t shared_heads = keys.dimensions()[1];
  const int64_t slots = keys.dimensions()[2];
  const bool has_bias = bias.element_count() > 0;
  const bool fits =
      shared_heads > 0 && heads % shared_heads == 0 && slots < INT32_MAX &&
      HasShape(keys, {batch, shared_heads, slots, depth}) &&
      HasShape(values, {batch, shared_heads, slots, depth}) &&
      HasShape(mask,
               {OrOne(mask.dimensions()[0], batch), OrOne(mask.dimensions()[1], length), slots}) &&
      (!has_bias || HasShape(bias, {OrOne(bias.dimensions()[0], batch), heads, length, slots})) &&
      HasShape(*outputs, {batch, length, heads, depth});
  if (!fits) return ffi::Error::InvalidArgument("attend: the shapes do not fit.");

  // The heads that share keys and values count as further queries.
  const int64_t group = heads / shared_heads;
  const int64_t tiles = CeilDivide(group * length, set.lanes);
  const int64_t tasks = batch * shared_heads * tiles;
  pool->Run(tasks, tasks * slots * depth * 8 >= kSharedWork, [&](int64_t task) {
    const int64_t row = task / tiles / shared_heads;
    const int64_t shared_head = task / tiles % shared_heads;
    const int64_t first = task % tiles * set.lanes;
    thread_local std::vector<Group> vectors;
    thread_local std::vector<uint32_t> numbers;
    Queries work{};
    work.count = std::min(set.lanes, group * length - first);
    work.keys = slots;
    work.depth = depth;
    work.key_rows = RowAt(keys, {row, shared_head, 0});
    work.value_rows = RowAt(values, {row, shared_head, 0});
    work.vectors = AtLeast(vectors, depth + slots + kKeysAtATime);
    work.seen_by = AtLeast(numbers, 2 * (slots + kKeysAtATime));
    work.visible = work.seen_by + slots + kKeysAtATime;
    for (int64_t lane = 0; lane < work.count; ++lane) {
      const int64_t position = (first + lane) / group;
      const int64_t head = shared_head * group + (first + lane) % group;
      work.query[lane] = RowAt(queries, {row, head, position});
      work.mask[lane] = RowAt(mask, {row, position});
      work.bias[lane] = has_bias ? RowAt(bias, {row, head, position}) : nullptr;
      work.output[lane] = RowAt(*outputs, {row, position, head});
    }
    set.attend(work);
  });
  return ffi::Error::Success();
}

// Calls `visit` with each number below `count`, for a row of `width` numbers.
template <typename Visit>
void ForEachRow(int64_t count, int64_t width, const Visit& visit) {
  const int64_t tasks = std::min(count, pool->threads());
  pool->Run(tasks, count * width >= kSharedWork / 2, [&](int64_t task) {
    for (int64_t row = task * count / tasks; row < (task + 1) * count / tasks; ++row) visit(row);
  });
}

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

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdiff_attend, jaxdiff::Attend,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR3<ffi::U8>>()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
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
