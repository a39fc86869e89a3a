// The pieces of work that `handlers.cc` hands out, and that each instruction set carries out.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jaxdiff {

constexpr int64_t kPanel = 32;  // outputs that are stored side by side
constexpr int64_t kGroup = 32;  // inputs that share a scale in int8
// A core reads several distant stretches of memory a third faster than one. So a matrix is stored
// as this many streams, from which a panel's steps come in turn.
constexpr int64_t kStreams = 8;
constexpr int64_t kMostTileTokens = 12;
constexpr int64_t kKeysAtATime = 8;
constexpr int64_t kHalf = kPanel / 2;
constexpr int64_t kDepth = 256;  // words of each output in a Block

// The weights' type, in the order of `panels.TYPES`.
enum class Type : int8_t { kFloat32, kBfloat16, kFloat16, kInt8 };

constexpr int64_t BytesOf(Type type) {
  if (type == Type::kFloat32) return 4;
  return type == Type::kInt8 ? 1 : 2;
}

// One group of one token's inputs, or one vector of any instruction set.
struct alignas(64) Group {
  float values[kGroup];
};

// The product of some groups of one panel with a few tokens.
struct Tile {
  Type type;
  int64_t groups;
  int64_t tokens;
  const std::byte* panel;  // its part of the first stream
  int64_t stream_bytes;
  const uint16_t* scales;  // [groups, kPanel] in bfloat16, for int8
  const Group* inputs;     // [groups, tile_tokens]
  int64_t pass;            // over this panel, of which there is one for each tile of tokens
  int64_t passes;
  bool is_followed;       // whether this thread takes the next groups too
  float (*sums)[kPanel];  // [tokens], which it adds to
};

// The product of one block of a panel in int16 with many tokens. A word holds two inputs.
struct Block {
  int64_t groups;  // of words
  int64_t tokens;
  const uint32_t* weights;  // two halves of shape [groups·kGroup, kHalf]
  int64_t half_words;       // from the first half to the second
  const Group* inputs;      // [tiles, token_groups, tile_tokens], from the block's first group
  int64_t token_groups;
  const float* weight_scales;  // [kPanel]
  const float* token_scales;   // [tokens]
  Group* sums;                 // [tokens], which it adds to
};

// Some queries of one row that read the same keys and values. Each takes a lane of a vector.
struct Queries {
  static constexpr int64_t kMost = 32;
  int64_t count;
  int64_t keys;
  int64_t depth;
  const float* query[kMost];   // [depth]
  const uint8_t* mask[kMost];  // [keys]
  const float* bias[kMost];    // [keys], or null
  float* output[kMost];        // [depth]
  const float* key_rows;       // [keys, depth]
  const float* value_rows;     // [keys, depth]
  const int32_t* slots;        // [keys]: each one's row of those, or null for its own number
  int64_t stride;              // from one key's row to the next
  Group* vectors;              // scratch for 2·(depth + keys + kKeysAtATime)
  uint32_t* seen_by;           // scratch for keys + kKeysAtATime
  uint32_t* visible;           // the same
};

// For the backward pass of Queries, whose `output` then takes the queries' gradients.
struct Gradients {
  const float* of_output[Queries::kMost];  // [depth]
  float* of_keys;                          // laid out as the keys are, and added to
  float* of_values;
};

struct Norm {
  int64_t width;
  const float* scale;
  const float* bias;  // or null
  float epsilon;
  bool centres;
};

struct InstructionSet {
  const char* name;
  bool (*is_supported)();
  int64_t tile_queries;
  int64_t tile_tokens;
  float (*prepare_token)(const float* token, int64_t width, bool quantize, Group* groups);
  void (*multiply)(const Tile& tile);
  void (*multiply_block)(const Block& block);
  float (*round_row)(const float* row, int64_t length, uint32_t* words);
  void (*round_columns)(const float* corner, int64_t stride, int64_t length, uint32_t* words,
                        float* scales);
  void (*attend)(const Queries& queries);
  void (*attend_backward)(const Queries& queries, const Gradients& gradients);
  void (*normalize)(const Norm& norm, const float* x, float* y);
  void (*rotate)(const float* x, const float* cos, const float* sin, int64_t half, float* y);
};

// The fastest first. Null past the last.
const InstructionSet* InstructionSetAt(int index);

}  // namespace jaxdiff
