// Rounds 16-bit activations to E4M3, with a scale for every 128 inputs of a row or one for the whole row.
#include "../common/launch.cuh"
#include "quantize.cuh"

namespace gemcut {
namespace {

constexpr int kLoads = 4;  // that a thread has in flight
constexpr int kWarpInputs = kWarp * 8;
constexpr int kBlockRows = 8, kRun = 2 * kWarpInputs;
constexpr int kMostRowThreads = 512;

struct Rows {
  const uint16_t* x;
  int64_t x_stride;
  int x_columns;
  Fp8Rows out;

  // Padding reads as zero.
  GEMCUT_DEVICE uint4 load(int64_t row, int column) const {
    return row < out.m && column < x_columns ? *reinterpret_cast<const uint4*>(x + row * x_stride + column)
                                             : uint4{};
  }
};

// A scale for every 128 inputs. A block takes the same run of eight rows, whose scales lie together.
template <typename T>
GEMCUT_DEVICE void quantize_tiles(const Rows& rows) {
  let_next_kernel_start();
  const unsigned runs = ceil_div(rows.out.columns, kRun);
  const int64_t row = int64_t(blockIdx.x / runs) * kBlockRows + threadIdx.x / kWarp;
  const int column = blockIdx.x % runs * kRun + threadIdx.x % kWarp * 8;
  wait_for_previous_kernel();
  if (row >= rows.out.padded_m()) return;
  const uint4 first = rows.load(row, column), second = rows.load(row, column + kWarpInputs);
  rows.out.store(row, column, Eight<T>(first));
  rows.out.store(row, column + kWarpInputs, Eight<T>(second));
}

// One scale for a row, which a block takes. Its first 16,384 inputs stay in registers, and others are read
// twice.
template <typename T>
GEMCUT_DEVICE void quantize_whole_row(const Rows& rows) {
  __shared__ float warp_peaks[kMostRowThreads / kWarp];
  const int lane = threadIdx.x % kWarp, first = threadIdx.x * 8, stride = blockDim.x * 8;
  const int64_t row = blockIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  uint4 kept[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) kept[i] = rows.load(row, first + i * stride);
  float peak = 0;
#pragma unroll
  for (const uint4& words : kept) peak = fmaxf(peak, peak_of<1>(Eight<T>(words)));
#pragma unroll 1
  for (int at = kLoads * stride; at < rows.out.columns; at += stride)
    peak = fmaxf(peak, peak_of<1>(Eight<T>(rows.load(row, first + at))));
  peak = max_over_lanes<kWarp>(peak);
  if (lane == 0) warp_peaks[threadIdx.x / kWarp] = peak;
  __syncthreads();
  peak = max_over_lanes<kWarp>(lane * kWarp < blockDim.x ? warp_peaks[lane] : 0);
#pragma unroll
  for (int i = 0; i < kLoads; ++i) rows.out.store(row, first + i * stride, Eight<T>(kept[i]), peak);
#pragma unroll 1
  for (int at = kLoads * stride; at < rows.out.columns; at += stride)
    rows.out.store(row, first + at, Eight<T>(rows.load(row, first + at)), peak);
}

template <typename T, bool kRowScale>
__global__ void __launch_bounds__(kRowScale ? kMostRowThreads : kBlockRows * kWarp)
    quantize_rows_kernel(const Rows rows) {
  kRowScale ? quantize_whole_row<T>(rows) : quantize_tiles<T>(rows);
}

}  // namespace
}  // namespace gemcut

int gemcut_quantize_rows(gemcut_queue queue, const void* x, int type, int64_t m, int64_t x_stride,
                         int x_columns, int row_scale, uint8_t* codes, float* scales) {
  using namespace gemcut;
  const int columns = ceil_div(x_columns, kTile) * kTile;
  const Rows rows{static_cast<const uint16_t*>(x), x_stride, x_columns, {codes, scales, m, columns}};
  const int64_t blocks =
      row_scale ? rows.out.padded_m() : (m + kBlockRows - 1) / kBlockRows * ceil_div(columns, kRun);
  if (m < 1 || x_columns < 8 || x_columns % 8 != 0 || (m > 1 && x_stride % 8 != 0) ||
      uintptr_t(x) % 16 != 0 || blocks > INT32_MAX) {
    return GEMCUT_BAD_ARGUMENT;
  }
  const int row_threads = at_most(kMostRowThreads, ceil_div(columns, kLoads * kWarpInputs) * kWarp);
  return with_type(type, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const Launcher launcher(queue);
    return row_scale ? launcher.run<quantize_rows_kernel<T, true>>(unsigned(blocks), row_threads, 0, 1, rows)
                     : launcher.run<quantize_rows_kernel<T, false>>(unsigned(blocks), kBlockRows * kWarp, 0,
                                                                    1, rows);
  });
}
