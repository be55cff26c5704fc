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
  static constexpr int kTileBytes = code_bytes(GEMCUT_INT4, kStrip* kTile);
  static constexpr int kStepsPerScale = kGroup / 16;
  static constexpr float kOutputScale = 1 << (Pair<T>::kMantissaBits - 1);
  static constexpr int kGroups = kTile / kGroup;

  GEMCUT_DEVICE Int4(const gemcut_weight& weight, const Tile& tile, int lane) : codes_(tile, lane) {
    const unsigned rows = unsigned(lane) / 4;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint8_t* part = group_record(weight, tile, group);
      const uint32_t narrow = reinterpret_cast<const uint32_t*>(part)[rows];
      scales_[group] = Pair<bfloat16>::widen(narrow);
      if (weight.scale_type == GEMCUT_FLOAT16) scales_[group] = Pair<half>::widen(narrow);
      if (weight.scale_type == GEMCUT_FLOAT32) scales_[group] = reinterpret_cast<const float2*>(part)[rows];
      zeros_[group] = raise_negated(zero_points(weight, part, lane));
    }
  }

  GEMCUT_DEVICE uint4 fragment(int step) const {
    return less_zeros(codes_[step], zeros_[step / kStepsPerScale]);
  }
  GEMCUT_DEVICE float2 scales(int group) const { return scales_[group]; }

  static GEMCUT_DEVICE const uint8_t* group_record(const gemcut_weight& weight, const Tile& tile, int group) {
    return tile.record +
           (group + tile.second_half * (kGroups / 2)) * (unsigned(weight.record_bytes) / kGroups);
  }

  // Of this lane's two outputs, as a pair of 16-bit integers.
  static GEMCUT_DEVICE uint32_t zero_points(const gemcut_weight& weight, const uint8_t* part, int lane) {
    uint32_t zeros = 0x0808;
    if (weight.zeros_offset != 0)
      zeros = reinterpret_cast<const uint16_t*>(part + weight.zeros_offset)[unsigned(lane) / 4];
    return __byte_perm(zeros, 0, 0x4140);
  }

  static GEMCUT_DEVICE uint32_t raise_negated(uint32_t zeros) {
    return Pair<T>::multiply(zeros, kRaise | 0x80008000);
  }

  static GEMCUT_DEVICE uint4 less_zeros(uint32_t codes, uint32_t zeros) {
    auto top = [&](uint32_t bits) {
      return Pair<T>::multiply_add(bits & 0x000f000f, kRaise, Pair<T>::both_low(zeros));
    };
    auto bottom = [&](uint32_t bits) {
      return Pair<T>::multiply_add(bits & 0x00f000f0, kRaiseOver16, Pair<T>::both_high(zeros));
    };
    return {top(codes), bottom(codes), top(codes >> 8), bottom(codes >> 8)};
  }

 private:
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
