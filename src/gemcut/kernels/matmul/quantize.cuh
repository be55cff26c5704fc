// Rounding activations to E4M3, in the layout of gemcut_quantize_rows. A lane has eight inputs, so half a
// warp has a tile. All of a warp's lanes make each call together.
#pragma once

#include <cuda_fp8.h>

#include "../formats/tile.cuh"

namespace gemcut {

// Over a run of kLanes lanes. Never zero, and large enough for its inverse times 448 to be finite.
template <int kLanes, typename T>
GEMCUT_DEVICE float peak_of(const Eight<T>& eight) {
  float peak = 0x1p-110f;
#pragma unroll
  for (float value : eight.values) peak = fmaxf(peak, fabsf(value));
  return max_over_lanes<kLanes>(peak);
}

struct Fp8Rows {
  uint8_t* codes;
  float* scales;
  int64_t m;
  int columns;  // whole tiles

  __host__ __device__ int64_t padded_m() const { return (m + 3) / 4 * 4; }

  // Columns past the last are dropped, and the rows that pad m have only scales.
  template <typename T>
  GEMCUT_DEVICE void store(int64_t row, int column, const Eight<T>& eight, float peak) const {
    constexpr float kE4M3Max = 448;
    const float factor = kE4M3Max / peak;
    auto two = [&](int i) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({eight[i] * factor, eight[i + 1] * factor}, __NV_SATFINITE, __NV_E4M3);
    };
    // Each 16 lie in the order 0, 1, 8, 9, 2, 3, 10, 11, ... of a packed weight, so neighbours swap halves.
    const uint32_t low = two(0) | two(2) << 16, high = two(4) | two(6) << 16;
    const bool is_second = threadIdx.x % 2 != 0;
    const uint32_t other = __shfl_xor_sync(kAllLanes, is_second ? low : high, 1);
    const uint32_t first = is_second ? other : low, second = is_second ? high : other;
    if (column >= columns) return;
    if (column % kTile == 0) scales[column / kTile * padded_m() + row] = peak / kE4M3Max;
    if (row < m) {
      *reinterpret_cast<uint2*>(codes + row * columns + column) = {__byte_perm(first, second, 0x5410),
                                                                   __byte_perm(first, second, 0x7632)};
    }
  }

  // With a scale for each tile.
  template <typename T>
  GEMCUT_DEVICE void store(int64_t row, int column, const Eight<T>& eight) const {
    store(row, column, eight, peak_of<kTile / 8>(eight));
  }
};

}  // namespace gemcut
