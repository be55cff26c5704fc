// int4 and int8. Fragments hold code - zero, exactly; scales multiply the float32 sums, so they keep
// whatever precision the checkpoint gave them. The scales' type and the presence of zero points are
// a few predicated instructions a group, which is cheaper than six times the instantiations.
#pragma once

#include "tile.cuh"

namespace gemcut {

template <typename T, int kBits, int kGroup>
class Integer {
 public:
  using Value = T;
  static constexpr int kTileBytes = kStrip * kTile * kBits / 8;
  static constexpr int kStepsPerScale = kGroup / 16;
  static constexpr float kOutputScale = 1 << (Pair<T>::kMantissaBits - 1);
  static constexpr int kGroups = kTile / kGroup;

  GEMCUT_DEVICE Integer(const gemcut_weight& weight, const Tile& tile, int lane) : codes_(tile, lane) {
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
    uint32_t zeros = 0x0101 << (kBits - 1);
    if (weight.zeros_offset != 0)
      zeros = reinterpret_cast<const uint16_t*>(part + weight.zeros_offset)[unsigned(lane) / 4];
    return __byte_perm(zeros, 0, 0x4140);
  }

  static GEMCUT_DEVICE uint32_t raise_negated(uint32_t zeros) {
    return Pair<T>::multiply(zeros, kRaise | 0x80008000);
  }

  // Eight 4-bit codes, in 9 instructions.
  static GEMCUT_DEVICE uint4 less_zeros(uint32_t codes, uint32_t zeros) {
    auto top = [&](uint32_t bits) {
      return Pair<T>::multiply_add(bits & 0x000f000f, kRaise, Pair<T>::both_low(zeros));
    };
    auto bottom = [&](uint32_t bits) {
      return Pair<T>::multiply_add(bits & 0x00f000f0, kRaiseOver16, Pair<T>::both_high(zeros));
    };
    return {top(codes), bottom(codes), top(codes >> 8), bottom(codes >> 8)};
  }

  // Eight 8-bit codes, in 8. Their difference from a zero point is at most 255, which a bfloat16 holds.
  static GEMCUT_DEVICE uint4 less_zeros(uint2 codes, uint32_t zeros) {
    auto top = [&](uint32_t bytes) {
      return Pair<T>::multiply_add(bytes & 0x00ff00ff, kRaise, Pair<T>::both_low(zeros));
    };
    auto bottom = [&](uint32_t bytes) {
      return Pair<T>::multiply_add(__byte_perm(bytes, 0, 0x4341), kRaise, Pair<T>::both_high(zeros));
    };
    return {top(codes.x), bottom(codes.x), top(codes.y), bottom(codes.y)};
  }

 private:
  // Read as a float, a byte is that many of the smallest subnormal: the spacing stays the same into the
  // first normal exponent, where a bfloat16's bit 7 falls. So a byte or either nibble needs only a mask, and
  // one multiply-add raises it and takes the zero point off.
  static constexpr uint32_t kRaise = Pair<T>::power_of_two(Pair<T>::kBias);
  static constexpr uint32_t kRaiseOver16 = Pair<T>::power_of_two(Pair<T>::kBias - 4);

  std::conditional_t<kBits == 4, Nibbles, Bytes> codes_;
  float2 scales_[kGroups];
  uint32_t zeros_[kGroups];  // negated, and raised like the codes
};

template <typename T, int kGroup>
using Int4 = Integer<T, 4, kGroup>;
template <typename T, int kGroup>
using Int8 = Integer<T, 8, kGroup>;

}  // namespace gemcut
