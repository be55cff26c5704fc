// MXFP4. A block's scale is a power of two, so fragments hold the exact products. The packer makes each
// exponent relative to its output's largest, which comes last, in float32: a record's byte is 254 - d for a
// block that lies 2^d below it. That is the biased exponent of 2^(bias - d) in bfloat16, and its low five
// bits are the same in float16, which serves only the weights that `fits_float16` admits.
#pragma once

#include "e2m1.cuh"

namespace gemcut {

template <typename T>
class Mxfp4 {
 public:
  using Value = T;
  static constexpr int kTileBytes = code_bytes(GEMCUT_MXFP4, kStrip* kTile);
  static constexpr int kStepsPerScale = 0;
  static constexpr float kOutputScale = 0.5;

  GEMCUT_DEVICE Mxfp4(const gemcut_weight&, const Tile& tile, int lane)
      : codes_(tile, lane), exponents_(reinterpret_cast<const uint2*>(tile.record)[lane / 4]) {
    if (tile.second_half) exponents_.x = exponents_.y;
  }

  GEMCUT_DEVICE uint4 fragment(int step) const {
    constexpr int kShift = Pair<T>::kMantissaBits;
    constexpr uint32_t kExponent = Pair<T>::twice((2 * Pair<T>::kBias + 1) << kShift);
    const uint32_t four = step < 4 ? exponents_.x : exponents_.y;  // two blocks of each output
    return scale_e2m1<T>(codes_[step], four >> step / 2 % 2 * 8 << kShift & kExponent);
  }

 private:
  Nibbles codes_;
  uint2 exponents_;
};

}  // namespace gemcut
