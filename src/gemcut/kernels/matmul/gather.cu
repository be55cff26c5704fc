// Copies activations into the form that the matmul kernels read: aligned rows, padded with zeros,
// with the columns in the order of an act-order weight.
#include <algorithm>

#include "../common/launch.cuh"

namespace gemcut {
namespace {

constexpr int kThreads = 128;

// A thread makes two adjacent columns of every gridDim.y-th row.
__global__ void __launch_bounds__(kThreads)
    gather_kernel(const uint16_t* x, int64_t row_stride, int64_t column_stride, int k, const int2* order,
                  uint32_t* out, int64_t m, int pairs) {
  let_next_kernel_start();
  const int pair = blockIdx.x * kThreads + threadIdx.x;
  const int2 source = order != nullptr && pair < pairs ? order[pair] : int2{2 * pair, 2 * pair + 1};
  wait_for_previous_kernel();
  if (pair >= pairs) return;
  for (int64_t row = blockIdx.y; row < m; row += gridDim.y) {
    auto value = [&](int column) -> uint32_t {
      return column >= 0 && column < k ? x[row * row_stride + column * column_stride] : 0;
    };
    out[row * pairs + pair] = value(source.x) | value(source.y) << 16;
  }
}

}  // namespace
}  // namespace gemcut

int gemcut_gather(gemcut_queue queue, const void* x, int64_t row_stride, int64_t column_stride, int k,
                  const int32_t* order, void* out, int64_t m, int columns) {
  using namespace gemcut;
  if (m < 1 || columns < 8 || columns % 8 != 0) return GEMCUT_BAD_ARGUMENT;
  const dim3 grid(ceil_div(columns / 2, kThreads), std::min<int64_t>(m, 1024));
  return Launcher(queue).run<gather_kernel>(grid, kThreads, 0, 1, static_cast<const uint16_t*>(x), row_stride,
                                            column_stride, k, reinterpret_cast<const int2*>(order),
                                            static_cast<uint32_t*>(out), m, columns / 2);
}
