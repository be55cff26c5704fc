// NF4. Fragments hold each code's value from a table, rounded to 16 bits; float32 scales multiply the sums.
//
// The table stays in registers, as a plane of low bytes and one of high bytes. `prmt` looks up four codes in
// eight entries at once, so a plane takes two of those and a select.
#pragma once

#include "tile.cuh"

namespace gemcut {

// The entries of formats/nf4.py.
__host__ __device__ constexpr double nf4_value(int code) {
  constexpr double kValues[] = {
      -1,         -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0,
      0.07958030, 0.16093020,  0.24611230,  0.33791524,  0.44070983,  0.56261700,  0.72295684,  1};
  return kValues[code];
}

// The nearest T to a value that is zero, or normal and at most 1 in magnitude.
template <typename T>
__host__ __device__ constexpr uint32_t nearest_bits(double value) {
  if (value <= 0) return value == 0 ? 0 : 0x8000 | nearest_bits<T>(-value);
  int exponent = Pair<T>::kBias;
  for (; value < 1; value *= 2) --exponent;
  return (exponent << Pair<T>::kMantissaBits) + uint32_t((value - 1) * (1 << Pair<T>::kMantissaBits) + 0.5);
}

template <typename T>
class Nf4 {
  static constexpr int kGroup = 64, kGroups = kTile / kGroup;

 public:
  using Value = T;
  static constexpr int kTileBytes = code_bytes(GEMCUT_NF4, kStrip* kTile);
  static constexpr int kStepsPerScale = kGroup / 16;
  static constexpr float kOutputScale = 1;

  GEMCUT_DEVICE Nf4(const gemcut_weight& weight, const Tile& tile, int lane)
      : codes_(tile, lane), zero_(weight.zeros_offset * lane) {
    const float2* record = reinterpret_cast<const float2*>(tile.record) + unsigned(lane) / 4;
    scales_[0] = record[tile.second_half * (kStrip / 2)], scales_[1] = record[kStrip / 2];
  }

  GEMCUT_DEVICE uint4 fragment(int step) const {
    const uint32_t codes = codes_[step], entries = codes & 0x77777777;
    // A byte of ones for each code in the table's upper half, by extending its top bit as a sign.
    const uint2 first = look_up(entries, permute_bytes(codes, codes << 4, 0x9d8c));
    const uint2 second = look_up(entries >> 16, permute_bytes(codes, codes << 4, 0xbfae));
    return {first.x, first.y, second.x, second.y};
  }

  GEMCUT_DEVICE float2 scales(int group) const { return scales_[group]; }

 private:
  // The values of four codes: the first and the third as one pair, then the other two.
  GEMCUT_DEVICE uint2 look_up(uint32_t entries, uint32_t is_upper) const {
    const uint32_t low = plane<0>(entries, is_upper), high = plane<8>(entries, is_upper);
    const uint32_t odd = permute_bytes(low, high, 0x7351);
#if NF4_VARIANT == 1
    return {permute_bytes(low, high, 0x6240), odd};
#else
    // The integer pipe is the limit, so the other pair comes by multiply-adds: all four, less the odd ones.
    return {multiply_add(odd, -256, multiply_add(high, 256, low)), odd};
#endif
  }

  template <int kShift>
  GEMCUT_DEVICE uint32_t plane(uint32_t entries, uint32_t is_upper) const {
    constexpr uint32_t kTable[] = {four_entries(0, kShift), four_entries(4, kShift), four_entries(8, kShift),
                                   four_entries(12, kShift)};
    return permute_bytes(kTable[0] + zero_, kTable[1], entries) & ~is_upper |
           permute_bytes(kTable[2] + zero_, kTable[3], entries) & is_upper;
  }

  static __host__ __device__ constexpr uint32_t four_entries(int first, int shift) {
    uint32_t bytes = 0;
    for (int i = 0; i < 4; ++i) bytes |= (nearest_bits<T>(nf4_value(first + i)) >> shift & 0xff) << 8 * i;
    return bytes;
  }

  static GEMCUT_DEVICE uint32_t multiply_add(uint32_t a, int b, uint32_t c) {
    asm("mad.lo.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
  }

  Nibbles codes_;
  // Unknown to ptxas, which would otherwise move a constant into a register anew for every `prmt`.
  uint32_t zero_;
  float2 scales_[kGroups];
};

}  // namespace gemcut
