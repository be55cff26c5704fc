// Formats whose fragments are the weights themselves, scales included, each rounded once to 16 bits.
// They are for kernels whose sums are too many to scale after every group.
#pragma once

#include "../common/launch.cuh"
#include "integer.cuh"

namespace gemcut {

// Any format that has scales, by way of float32.
template <typename Format>
class Rounded {
  using Values = Pair<typename Format::Value>;

 public:
  using Value = typename Format::Value;
  static constexpr int kTileBytes = Format::kTileBytes;
  static constexpr int kStepsPerScale = 0;
  static constexpr float kOutputScale = 1;

  GEMCUT_DEVICE Rounded(const gemcut_weight& weight, const Tile& tile, int lane)
      : exact_(weight, tile, lane) {}

  GEMCUT_DEVICE uint4 fragment(int step) const {
    const uint4 codes = exact_.fragment(step);
    const float2 scales = exact_.scales(step / Format::kStepsPerScale);
    const float top = scales.x * Format::kOutputScale, bottom = scales.y * Format::kOutputScale;
    return {times(codes.x, top), times(codes.y, bottom), times(codes.z, top), times(codes.w, bottom)};
  }

 private:
  static GEMCUT_DEVICE uint32_t times(uint32_t pair, float scale) {
    const float2 values = Values::widen(pair);
    return Values::round(values.x * scale, values.y * scale);
  }

  Format exact_;
};

// int4 whose scales are of the activations' type: the same bits, in fewer than half the instructions.
template <typename T, int kGroup>
class RoundedInt4 {
  using Exact = Int4<T, kGroup>;

 public:
  using Value = T;
  static constexpr int kTileBytes = Exact::kTileBytes;
  static constexpr int kStepsPerScale = 0;
  static constexpr float kOutputScale = 1;

  GEMCUT_DEVICE RoundedInt4(const gemcut_weight& weight, const Tile& tile, int lane) : codes_(tile, lane) {
#pragma unroll
    for (int group = 0; group < Exact::kGroups; ++group) {
      const uint8_t* part = Exact::group_record(weight, tile, group);
      const uint32_t scales = reinterpret_cast<const uint32_t*>(part)[unsigned(lane) / 4];
      const uint32_t zeros = Exact::zero_points(weight, part, lane);
      if constexpr (Pair<T>::kHalf) {
        scales_[group] = scales;
        zeros_[group] =
            (zeros & 0xffff | zeros >> 16 << 20) | (kLowBase & 0xffff | kHighBase << 16) | 0x80008000;
      } else {
        scales_[group] = Pair<T>::multiply(scales, Pair<T>::power_of_two(Pair<T>::kMantissaBits - 1));
        zeros_[group] = Exact::raise_negated(zeros);
      }
    }
  }

  GEMCUT_DEVICE uint4 fragment(int step) const {
    const uint32_t scales = scales_[step / (kGroup / 16)], zeros = zeros_[step / (kGroup / 16)];
    const uint4 a =
        Pair<T>::kHalf ? whole_numbers(codes_[step], zeros) : Exact::less_zeros(codes_[step], zeros);
    const uint32_t top = Pair<T>::both_low(scales), bottom = Pair<T>::both_high(scales);
    return {Pair<T>::multiply(a.x, top), Pair<T>::multiply(a.y, bottom), Pair<T>::multiply(a.z, top),
            Pair<T>::multiply(a.w, bottom)};
  }

 private:
  // A float16 scale has no room for the power of two that Int4's fragments lack. So each nibble is laid
  // into the mantissa of the number in which it counts in ones: 1024 for the low one, 64 for the high.
  static constexpr uint32_t kLowBase = Pair<half>::power_of_two(10), kHighBase = Pair<half>::power_of_two(6);

  static GEMCUT_DEVICE uint4 whole_numbers(uint32_t codes, uint32_t zeros) {
    auto top = [&](uint32_t bits) {
      return Pair<T>::add(mask_and_set(bits, 0x000f000f, kLowBase), Pair<T>::both_low(zeros));
    };
    auto bottom = [&](uint32_t bits) {
      return Pair<T>::add(mask_and_set(bits, 0x00f000f0, kHighBase), Pair<T>::both_high(zeros));
    };
    return {top(codes), bottom(codes), top(codes >> 8), bottom(codes >> 8)};
  }

  // In one instruction, which the compiler does not find with two constants.
  static GEMCUT_DEVICE uint32_t mask_and_set(uint32_t bits, uint32_t kept, uint32_t set) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(kept), "r"(set));
    return bits;
  }

  Nibbles codes_;
  uint32_t scales_[Exact::kGroups], zeros_[Exact::kGroups];
};

// Calls body(Tag<F>()) for the quickest F whose fragments include this weight's scales.
template <typename Format, typename Body>
int with_rounded(const gemcut_weight& weight, Body body) {
  using T = typename Format::Value;
  constexpr int kGroup = 16 * Format::kStepsPerScale,
                kType = Pair<T>::kHalf ? GEMCUT_FLOAT16 : GEMCUT_BFLOAT16;
  if constexpr (kGroup == 0) {
    return body(Tag<Format>());
  } else if constexpr (std::is_same_v<Format, Int4<T, kGroup>>) {
    return weight.scale_type == kType ? body(Tag<RoundedInt4<T, kGroup>>()) : body(Tag<Rounded<Format>>());
  } else {
    return body(Tag<Rounded<Format>>());
  }
}

}  // namespace gemcut
