// NF4. Fragments hold each code's value from a table, rounded to 16 bits; float32 scales multiply the sums.
// There are two ways to look a code up: in registers, and in shared memory for the decode kernel.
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

// The table in registers, as a plane of low bytes and one of high bytes. `prmt` looks up four codes among
// eight entries at once, so a plane takes two of those and a select: 20 integer instructions for 8 weights.
template <typename T>
class RegisterTable {
 public:
  GEMCUT_DEVICE RegisterTable(const gemcut_weight& weight, const Tile&, int lane)
      : zero_(weight.zeros_offset * lane) {}

  GEMCUT_DEVICE uint4 operator()(uint32_t codes) const {
    const uint32_t entries = codes & 0x77777777;
    // A byte of ones for each code in the table's upper half, by extending its top bit as a sign.
    const uint2 first = four(entries, permute_bytes(codes, codes << 4, 0x9d8c));
    const uint2 second = four(entries >> 16, permute_bytes(codes, codes << 4, 0xbfae));
    return {first.x, first.y, second.x, second.y};
  }

 private:
  GEMCUT_DEVICE uint2 four(uint32_t entries, uint32_t is_upper) const {
    const uint32_t low = plane<0>(entries, is_upper), high = plane<8>(entries, is_upper);
    return {permute_bytes(low, high, 0x5140), permute_bytes(low, high, 0x7362)};
  }

  template <int kShift>
  GEMCUT_DEVICE uint32_t plane(uint32_t entries, uint32_t is_upper) const {
    constexpr uint32_t kBytes[] = {bytes(0, kShift), bytes(4, kShift), bytes(8, kShift), bytes(12, kShift)};
    return (permute_bytes(kBytes[0] + zero_, kBytes[1], entries) & ~is_upper) |
           (permute_bytes(kBytes[2] + zero_, kBytes[3], entries) & is_upper);
  }

  static __host__ __device__ constexpr uint32_t bytes(int first, int shift) {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) word |= (nearest_bits<T>(nf4_value(first + i)) >> shift & 0xff) << 8 * i;
    return word;
  }

  // Unknown to ptxas, which would otherwise move a constant into a register anew for every `prmt`.
  uint32_t zero_;
};

// The values of every pair of codes, in shared memory. Each lane has a copy in its own bank, so no loads
// conflict, and 8 weights take four dot products and four loads.
template <typename T>
class SharedTable {
  static constexpr int kEntryBytes = kWarp * sizeof(uint32_t);
  static_assert(traits(GEMCUT_NF4).table_bytes == 256 * kEntryBytes, "a byte of codes picks an entry");

 public:
  // By 256 threads, of which every eight write an entry at a time.
  static GEMCUT_DEVICE void fill(const gemcut_weight& weight, uint8_t* table, unsigned thread) {
    const RegisterTable<T> look_up(weight, {}, 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned first = half * 128 + thread / 8;
      const uint4 pairs = look_up(first * 0x01010101 + 0x60402000);  // and the entries 32, 64 and 96 on
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t pair = word(pairs, i);
        reinterpret_cast<uint4*>(table + (first + 32 * i) * kEntryBytes)[thread % 8] = {pair, pair, pair,
                                                                                        pair};
      }
    }
  }

  GEMCUT_DEVICE SharedTable(const gemcut_weight&, const Tile& tile, int) : own_copy_(tile.table) {}

  GEMCUT_DEVICE uint4 operator()(uint32_t codes) const {
    auto pair = [&](int byte) {
      const uint32_t address = __dp4a(codes, unsigned(kEntryBytes) << 8 * byte, own_copy_);
      return *static_cast<const uint32_t*>(__cvta_shared_to_generic(address));
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

 private:
  uint32_t own_copy_;
};

template <typename T, typename Table = RegisterTable<T>>
class Nf4 {
 public:
  using Value = T;
  static constexpr int kTileBytes = code_bytes(GEMCUT_NF4, kStrip* kTile);
  static constexpr int kStepsPerScale = kTileSteps / 2;
  static constexpr float kOutputScale = 1;

  GEMCUT_DEVICE Nf4(const gemcut_weight& weight, const Tile& tile, int lane)
      : codes_(tile, lane), look_up_(weight, tile, lane) {
    const float2* record = reinterpret_cast<const float2*>(tile.record) + unsigned(lane) / 4;
    scales_[0] = record[tile.second_half * (kStrip / 2)], scales_[1] = record[kStrip / 2];
  }

  GEMCUT_DEVICE uint4 fragment(int step) const { return look_up_(codes_[step]); }
  GEMCUT_DEVICE float2 scales(int group) const { return scales_[group]; }

 private:
  Nibbles codes_;
  Table look_up_;
  float2 scales_[2];
};

// The form of a format for a kernel that gives it `table_bytes` of shared memory, and that table if any.
template <typename Format>
struct WithTable {
  using Type = Format;
  using Table = void;
};

template <typename T>
struct WithTable<Nf4<T>> {
  using Table = SharedTable<T>;
  using Type = Nf4<T, Table>;
};

}  // namespace gemcut
