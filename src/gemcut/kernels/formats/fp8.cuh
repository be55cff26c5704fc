// FP8 (E4M3). Fragments hold the codes' values; a tile's one scale multiplies the float32 sums.
#pragma once

#include "tile.cuh"

namespace gemcut {

// An E4M3 moved up by this many bits reads as a T, subnormals included, but for the exponent's bias.
template <typename T>
constexpr int kE4M3Shift = Pair<T>::kMantissaBits - 3;
template <typename T>
constexpr int kE4M3Rebias = Pair<T>::kBias - 7;

// Two of a word's four E4M3 codes as a pair of T. The selector names each byte and then its sign, as 0x9180
// does.
template <typename T>
GEMCUT_DEVICE uint32_t widen_e4m3(uint32_t word, uint32_t selector) {
  constexpr uint32_t kKept = Pair<T>::twice(0x8000 | 0x7f << kE4M3Shift<T>);
  const uint32_t bits = permute_bytes(word, 0, selector) << kE4M3Shift<T> & kKept;
  return Pair<T>::multiply(bits, Pair<T>::power_of_two(kE4M3Rebias<T>));
}

template <typename T>
class Fp8 {
 public:
  using Value = T;
  static constexpr int kTileBytes = code_bytes(GEMCUT_FP8, kStrip* kTile);
  static constexpr int kStepsPerScale = kTileSteps;
  static constexpr float kOutputScale = 1;

  GEMCUT_DEVICE Fp8(const gemcut_weight&, const Tile& tile, int lane)
      : scale_(*reinterpret_cast<const float*>(tile.record)) {
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      const uint32_t* words = reinterpret_cast<const uint32_t*>(tile.halves[step / 4]) + step % 4 * 2 * kWarp;
      codes_[step] = {words[lane], words[kWarp + lane]};
    }
  }

  GEMCUT_DEVICE uint4 fragment(int step) const {
    const uint32_t top = codes_[step].x, bottom = codes_[step].y;
    constexpr uint32_t kLow = 0x9180, kHigh = 0xb3a2;  // two bytes, each extended by its sign
    return {widen_e4m3<T>(top, kLow), widen_e4m3<T>(bottom, kLow), widen_e4m3<T>(top, kHigh),
            widen_e4m3<T>(bottom, kHigh)};
  }

  GEMCUT_DEVICE float2 scales(int) const { return {scale_, scale_}; }

 private:
  uint2 codes_[kTileSteps];
  float scale_;
};

}  // namespace gemcut
