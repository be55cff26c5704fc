// Rounds 16-bit activations to E4M3, with a scale for every 128 inputs of a row or one for the whole row.
// A lane takes 16 inputs, so eight lanes share a scale, and a warp takes a run of 512.
#include <cuda_fp8.h>

#include "../common/launch.cuh"
#include "../formats/tile.cuh"

namespace gemcut {
namespace {

constexpr int kWarps = 8;
constexpr int kRun = kWarp * 16;
constexpr float kE4M3Max = 448;

struct Rows {
  const uint16_t* x;
  int64_t m, x_stride;
  int x_columns, columns;  // the second is padded to whole tiles
  int runs;                // warps to a row; with a scale for the whole row, one warp takes all of it
  bool row_scale;
  uint8_t* codes;
  float* scales;
};

template <typename T>
struct Sixteen {
  float2 pairs[8];

  GEMCUT_DEVICE Sixteen(const uint16_t* row, int column, int columns) {
#pragma unroll
    for (int half = 0; half < 2; ++half, column += 8) {
      const uint4 words = column < columns ? *reinterpret_cast<const uint4*>(row + column) : uint4{};
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[4 * half + i] = Pair<T>::widen(word(words, i));
    }
  }

  // Over a run of kLanes lanes. Never zero, and large enough for its inverse times 448 to be finite.
  template <int kLanes>
  GEMCUT_DEVICE float peak() const {
    float peak = 0x1p-110f;
#pragma unroll
    for (const float2& pair : pairs) peak = fmaxf(peak, fmaxf(fabsf(pair.x), fabsf(pair.y)));
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, distance));
    }
    return peak;
  }

  // In the order 0, 1, 8, 9, 2, 3, 10, 11, ... of a packed weight.
  GEMCUT_DEVICE uint4 codes(float factor) const {
    auto two = [&](int i) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({pairs[i].x * factor, pairs[i].y * factor}, __NV_SATFINITE, __NV_E4M3);
    };
    auto four = [&](int i) { return two(i) | two(4 + i) << 16; };
    return {four(0), four(1), four(2), four(3)};
  }
};

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarp) quantize_rows_kernel(const Rows rows) {
  let_next_kernel_start();
  const int lane = threadIdx.x % kWarp;
  const int64_t row = int64_t(blockIdx.x / rows.runs) * kWarps + threadIdx.x / kWarp,
                padded_m = (rows.m + 3) / 4 * 4;
  const int first = blockIdx.x % rows.runs * kRun, end = rows.row_scale ? rows.columns : first + 1;
  const int x_columns = row < rows.m ? rows.x_columns : 0;  // the scales of the padding are written too
  const uint16_t* x = rows.x + row * rows.x_stride;
  wait_for_previous_kernel();
  if (row >= padded_m) return;

  float row_peak = 0;
  for (int run = 0; rows.row_scale && run < end; run += kRun) {
    row_peak = fmaxf(row_peak, Sixteen<T>(x, run + lane * 16, x_columns).template peak<kWarp>());
  }
  for (int run = first; run < end; run += kRun) {
    const int column = run + lane * 16;
    const Sixteen<T> values(x, column, x_columns);
    const float peak = fmaxf(row_peak, values.template peak<kTile / 16>());
    if (column >= rows.columns) break;
    if (column % kTile == 0) rows.scales[column / kTile * padded_m + row] = peak / kE4M3Max;
    if (row < rows.m)
      *reinterpret_cast<uint4*>(rows.codes + row * rows.columns + column) = values.codes(kE4M3Max / peak);
  }
}

}  // namespace
}  // namespace gemcut

int gemcut_quantize_rows(gemcut_queue queue, const void* x, int type, int64_t m, int64_t x_stride,
                         int x_columns, int row_scale, uint8_t* codes, float* scales) {
  using namespace gemcut;
  const int columns = ceil_div(x_columns, kTile) * kTile, runs = row_scale ? 1 : ceil_div(columns, kRun);
  const int64_t blocks = (m + kWarps - 1) / kWarps * runs;
  if (m < 1 || x_columns < 8 || x_columns % 8 != 0 || (m > 1 && x_stride % 8 != 0) ||
      uintptr_t(x) % 16 != 0 || blocks > INT32_MAX) {
    return GEMCUT_BAD_ARGUMENT;
  }
  const Rows rows{
      static_cast<const uint16_t*>(x), m, x_stride, x_columns, columns, runs, row_scale != 0, codes, scales};
  return with_type(type, [&](auto tag) {
    return Launcher(queue).run<quantize_rows_kernel<typename decltype(tag)::Type>>(
        unsigned(blocks), kWarps * kWarp, 0, 1, rows);
  });
}
