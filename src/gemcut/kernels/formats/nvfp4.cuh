// NVFP4. An E2M1 code times its E4M3 scale has at most 6 significant bits, so fragments hold the exact
// product, over 128. The layer's scale comes last, in float32.
#pragma once

#include "e2m1.cuh"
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

  GEMCUT_DEVICE uint4 fragment(int step) const { return scale_e2m1<T>(codes_[step], raised_scales(step)); }

 private:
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
