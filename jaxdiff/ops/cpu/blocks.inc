// Y += X·W in int16, for one block of W and many tokens (Goto and van de Geijn, 2008).
//
// A slice of the block stays in the L1 cache while every token passes it. Within a block the sums
// are of integers, and so exact.

// One tile of tokens, from `first_token` on, with one slice of the block.
template <int kTokens = kTileTokens>
void MultiplyTile(const Block& block, int64_t first_token, int64_t first_output) {
  if constexpr (kTokens > 1) {
    if (block.tokens - first_token < kTokens) {
      return MultiplyTile<kTokens - 1>(block, first_token, first_output);
    }
  }
  const uint32_t* low =
      block.weights + first_output / kHalf * block.half_words + first_output % kHalf;
  const uint32_t* high = low + (kLanes == kHalf ? block.half_words : kLanes);
  const Group* inputs = block.inputs + first_token * block.token_groups;
  Ints sums[kTokens][kVectors] = {};
  for (int64_t group = 0; group < block.groups; ++group, inputs += kTileTokens) {
    const int64_t skipped = group + 1 < block.groups ? 0 : block.token_groups - block.groups;
    const float* upcoming = inputs[(1 + skipped) * kTileTokens].values;
    for (int64_t word = 0; word < kGroup; ++word, low += kHalf, high += kHalf) {
      __builtin_prefetch(upcoming + word * kTileTokens);
      const auto low_weights = Load<Ints>(low);
      const auto high_weights = Load<Ints>(high);
#pragma GCC unroll 12
      for (int token = 0; token < kTokens; ++token) {
        const Ints pairs = Ints{} + Load<int32_t>(&inputs[token].values[word]);
        sums[token][0] = AddPairProducts(sums[token][0], low_weights, pairs);
        sums[token][1] = AddPairProducts(sums[token][1], high_weights, pairs);
      }
    }
  }
#pragma GCC unroll 12
  for (int token = 0; token < kTokens; ++token) {
#pragma GCC unroll 2
    for (int vector = 0; vector < kVectors; ++vector) {
      const int64_t output = first_output + vector * kLanes;
      const Floats scales =
          Load<Floats>(block.weight_scales + output) * block.token_scales[first_token + token];
      const Floats sum = __builtin_convertvector(sums[token][vector], Floats);
      float* total = block.sums[first_token + token].values + output;
      Store(total, Load<Floats>(total) + scales * sum);
    }
  }
}

void MultiplyBlock(const Block& block) {
  for (int64_t output = 0; output < kPanel; output += kSlice) {
    const uint32_t* upcoming = block.weights + (2 + output / kHalf) * block.half_words;
    for (int64_t token = 0; token < block.tokens; token += kTileTokens) {
      // Each tile asks memory for some of the next panel's weights.
      for (int64_t word = 2 * token; word < 2 * (token + kTileTokens) && word < kDepth; ++word) {
        __builtin_prefetch(upcoming + word * kHalf, 0, 2);
        if (kSlice == kPanel) __builtin_prefetch(upcoming + block.half_words + word * kHalf, 0, 2);
      }
      MultiplyTile(block, token, output);
    }
  }
}
