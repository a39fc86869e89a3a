// All kernels of one instruction set.

#include "attend.inc"
#include "project.inc"
#include "round.inc"
#include "rows.inc"
// These use the ones above.
#include "attend_backward.inc"
#include "blocks.inc"

constexpr InstructionSet Kernels(const char* name, bool (*is_supported)()) {
  return {name,         is_supported, kQueryVectors * kLanes, kTileTokens,
          PrepareToken, Multiply,     MultiplyBlock,          RoundRow,
          RoundColumns, Attend,       AttendBackward,         Normalize,
          Rotate};
}
