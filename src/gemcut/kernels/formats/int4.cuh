// int4. Fragments hold code - zero, exactly; scales multiply the float32 sums, so they keep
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
  static constexpr float kOutputScale = 1 << (Pair<T>::kMantissaBits - 1);

  GEMCUT_DEVICE Int4(const gemcut_weight& weight, const Tile& tile, int lane) : codes_(tile, lane) {
    const bool wide = weight.scale_type == GEMCUT_FLOAT32;
    const unsigned rows = unsigned(lane) / 4, part_bytes = unsigned(weight.record_bytes) / kGroups;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint8_t* part = tile.record + (group + tile.second_half * (kGroups / 2)) * part_bytes;
      const uint32_t narrow = reinterpret_cast<const uint32_t*>(part)[rows];
      scales_[group] = Pair<bfloat16>::widen(narrow);
      if (weight.scale_type == GEMCUT_FLOAT16) scales_[group] = Pair<half>::widen(narrow);
      if (wide) scales_[group] = reinterpret_cast<const float2*>(part)[rows];

      uint32_t zeros = 0x0808;
      if (weight.zeros_offset != 0)
        zeros = reinterpret_cast<const uint16_t*>(part + weight.zeros_offset)[rows];
      zeros_[group] = Pair<T>::multiply(__byte_perm(zeros, 0, 0x4140), kRaise | 0x80008000);
    }
  }

  GEMCUT_DEVICE uint4 fragment(int step) const {
    const uint32_t zeros = zeros_[step / kStepsPerScale];
    auto top = [&](uint32_t codes) {
      return Pair<T>::multiply_add(codes & 0x000f000f, kRaise, Pair<T>::both_low(zeros));
    };
    auto bottom = [&](uint32_t codes) {
      return Pair<T>::multiply_add(codes & 0x00f000f0, kRaiseOver16, Pair<T>::both_high(zeros));
    };
    const uint32_t codes = codes_[step];
    return {top(codes), bottom(codes), top(codes >> 8), bottom(codes >> 8)};
  }

  GEMCUT_DEVICE float2 scales(int group) const { return scales_[group]; }

 private:
  static constexpr int kGroups = kTile / kGroup;
  // Read as a float, a byte is that many of the smallest subnormal: the spacing stays the same into the
  // first normal exponent, where a bfloat16's bit 7 falls. So either nibble needs only a mask, and one
  // multiply-add raises it and takes the zero point off. That is 9 instructions for 8 weights.
  static constexpr uint32_t kRaise = Pair<T>::power_of_two(Pair<T>::kBias);
  static constexpr uint32_t kRaiseOver16 = Pair<T>::power_of_two(Pair<T>::kBias - 4);

  Nibbles codes_;
  float2 scales_[kGroups];
  uint32_t zeros_[kGroups];  // negated, and raised like the codes
};

}  // namespace gemcut
