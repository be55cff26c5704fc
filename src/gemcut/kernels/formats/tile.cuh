// What a number format is to a kernel: a way to turn one packed tile into tensor-core operands.
//
// A tile is 16 outputs x 128 inputs, taken in 8 steps of 16 inputs. A format is a class with
//   Value             half or bfloat16
//   kTileBytes        of codes
//   a constructor     that loads this lane's share of a Tile into registers
//   fragment(step)    this lane's A operand, exact but for NF4's table. Registers x and z belong to output
//                     lane / 4, y and w to the output 8 after it
//   kStepsPerScale    how many steps share a scale; 0 if the fragments include theirs
//   scales(group)     the float32 factors of those two outputs
//   kOutputScale      a power of two that the fragments lack
// Every code gives finite fragments, so the missing half of a last tile may hold anything.
#pragma once

#include "../common/numbers.cuh"
#include "traits.cuh"

namespace gemcut {

constexpr int kStrip = 16;
constexpr int kTile = 128;
constexpr int kTileSteps = kTile / 16;

// Whether the format is known, and x is as gemcut_matmul asks.
inline bool is_valid_input(const gemcut_matmul& call, const void* x) {
  return is_known_format(call.weight.format) && uintptr_t(x) % 16 == 0 &&
         (call.m == 1 || call.x_stride % 8 == 0) && call.x_columns % 8 == 0 &&
         call.x_columns <= call.weight.k && call.x_columns > call.weight.k - kTile / 2;
}

inline bool has_fusion(const gemcut_matmul& call) {
  return call.fusion.residual || call.fusion.x_squares || call.fusion.gated || call.fusion.lora.up;
}

struct Tile {
  const uint8_t* halves[2];  // codes of the first and the last 64 inputs
  const uint8_t* record;
  // For a kernel that takes half a tile at a time: steps 0 to 3 get the scales of the last 64 inputs.
  bool second_half = false;
  uint32_t table = 0;  // the shared address of this lane's word in the first entry of the format's table
};

// A lane's 4-bit codes: a word of eight for each step.
class Nibbles {
 public:
  GEMCUT_DEVICE Nibbles(const Tile& tile, int lane)
      : halves_{reinterpret_cast<const uint4*>(tile.halves[0])[lane],
                reinterpret_cast<const uint4*>(tile.halves[1])[lane]} {}

  GEMCUT_DEVICE uint32_t operator[](int step) const { return word(halves_[step / 4], step % 4); }

 private:
  uint4 halves_[2];
};

// A lane's 8-bit codes: two words of four for each step.
class Bytes {
 public:
  GEMCUT_DEVICE Bytes(const Tile& tile, int lane) {
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step)
      steps_[step] = reinterpret_cast<const uint2*>(tile.halves[step / 4])[step % 4 * kWarp + lane];
  }

  GEMCUT_DEVICE uint2 operator[](int step) const { return steps_[step]; }

 private:
  uint2 steps_[kTileSteps];
};

// What the sums of output `row` are multiplied by last.
template <typename Format>
GEMCUT_DEVICE float output_scale(const gemcut_weight& weight, int row) {
  if (weight.row_scales == nullptr || row >= weight.n) return Format::kOutputScale;
  const float scale = weight.row_scales[row];
  return weight.divides ? Format::kOutputScale / scale : Format::kOutputScale * scale;
}

}  // namespace gemcut
