// int4. Fragments hold code - zero, a small integer; scales multiply the float32 sums, so they keep
// whatever precision the checkpoint gave them. The scales' type and the presence of zero points are
// a few predicated instructions a group, which is cheaper than six times the instantiations.
#pragma once

#include "tile.cuh"

namespace gemcut {

template <typename T, int kGroup>
class Int4 {
 public:
  using Value = T;
  static constexpr int kTileBytes = kStrip * kTile / 2;
  static constexpr int kStepsPerScale = kGroup / 16;
  static constexpr float kOutputScale = 1;

  GEMCUT_DEVICE Int4(const gemcut_weight& weight, const Tile& tile, int lane) : codes_(tile, lane) {
    const bool wide = weight.scale_type == GEMCUT_FLOAT32;
    const unsigned rows = unsigned(lane) / 4, part_bytes = unsigned(weight.record_bytes) / kGroups;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint8_t* part = tile.record + group * part_bytes;
      const uint32_t narrow = reinterpret_cast<const uint32_t*>(part)[rows];
      scales_[group] = Pair<bfloat16>::widen(narrow);
      if (weight.scale_type == GEMCUT_FLOAT16) scales_[group] = Pair<half>::widen(narrow);
      if (wide) scales_[group] = reinterpret_cast<const float2*>(part)[rows];

      uint32_t zeros = 0x0808;
      if (weight.zeros_offset != 0) zeros = reinterpret_cast<const uint16_t*>(part + weight.zeros_offset)[rows];
      zeros_[group] = {__byte_perm(zeros, kBase, 0x5050), __byte_perm(zeros, kBase, 0x5151)};
    }
  }

  GEMCUT_DEVICE uint4 fragment(int step) const {
    const uint2 zeros = zeros_[step / kStepsPerScale];
    auto pair = [&](int i) {
      const uint32_t codes = mask_and_set(codes_[step] >> 4 * i, 0x000f000f, kBase);
      return Pair<T>::subtract(codes, i % 2 ? zeros.y : zeros.x);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  GEMCUT_DEVICE float2 scales(int group) const { return scales_[group]; }

 private:
  static constexpr int kGroups = kTile / kGroup;
  // At this exponent the last mantissa bit is worth 1, so kBase | q is the number base + q.
  static constexpr uint32_t kBase = Pair<T>::power_of_two(Pair<T>::kMantissaBits);

  Nibbles codes_;
  float2 scales_[kGroups];
  uint2 zeros_[kGroups];
};

}  // namespace gemcut
