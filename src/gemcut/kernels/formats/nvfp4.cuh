// NVFP4. An E2M1 code times its E4M3 scale has at most 6 significant bits, so fragments hold the exact
// product, over 128. The layer's scale comes last, in float32.
#pragma once

#include "fp8.cuh"

namespace gemcut {

template <typename T>
class Nvfp4 {
 public:
  using Value = T;
  static constexpr int kTileBytes = code_bytes(GEMCUT_NVFP4, kStrip* kTile);
  static constexpr int kStepsPerScale = 0;
  static constexpr float kOutputScale = 128;

  GEMCUT_DEVICE Nvfp4(const gemcut_weight&, const Tile& tile, int lane)
      : codes_(tile, lane), scales_(reinterpret_cast<const uint4*>(tile.record)[lane / 4]) {
    if (tile.second_half) scales_.x = scales_.z, scales_.y = scales_.w;
  }

  GEMCUT_DEVICE uint4 fragment(int step) const {
    const uint32_t codes = codes_[step], scales = raised_scales(step);
    const uint32_t top = Pair<T>::both_low(scales), bottom = Pair<T>::both_high(scales);
    // The packer put three codes a shift away from their place in a bfloat16. The fourth has the bits
    // left over, 10, 11, 13 and 14, and one multiplication moves them to 8, 15, 6 and 7.
    const uint32_t fourth = (codes >> 10 & 0x001b001b) * (1 << 3 | 1 << 8 | 1 << 14);
    return {Pair<T>::multiply(place(codes), top), Pair<T>::multiply(place(codes << 3), bottom),
            Pair<T>::multiply(place(codes << 6), top), Pair<T>::multiply(place(fourth), bottom)};
  }

 private:
  // A code's sign, and its exponent as the lowest two exponent bits: its value times 2^(1 - bias).
  static GEMCUT_DEVICE uint32_t place(uint32_t bits) {
    bits &= 0x81c081c0;
    return Pair<T>::kHalf ? bits * 9 & 0x8e008e00 : bits;  // a half's exponent starts 3 bits higher
  }

  // The two outputs' scales times 2^(bias - 8), which is as high as 448 can be raised.
  GEMCUT_DEVICE uint32_t raised_scales(int step) const {
    constexpr int kShift = kE4M3Shift<T>, kRaise = Pair<T>::kBias - 8;
    const uint32_t four = word(scales_, step / 2);
    const uint32_t bits = (step % 2 ? four >> (8 - kShift) : four << kShift) & Pair<T>::twice(0x7f << kShift);
    if constexpr (Pair<T>::kHalf) {
      return Pair<T>::multiply(bits, Pair<T>::power_of_two(kE4M3Rebias<T> + kRaise));
    } else {
      const uint32_t scales = Pair<T>::multiply(bits, Pair<T>::power_of_two(kE4M3Rebias<T>));
      return Pair<T>::multiply(scales, Pair<T>::power_of_two(kRaise));
    }
  }

  Nibbles codes_;
  uint4 scales_;
};

}  // namespace gemcut
