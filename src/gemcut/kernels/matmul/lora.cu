// LoRA beside a quantised matmul: inner = x down^T before it, and y += inner up^T after it. With up to 16
// rows the decode kernel does the second half in its epilogue. Ranks are small, so neither uses tensor cores.
#include "../common/launch.cuh"
#include "lora.cuh"

namespace gemcut::lora {
namespace {

constexpr int kDownRows = 4;
constexpr int kUpRows = 4;
constexpr int kUpThreads = 128;

// A block takes kRanks ranks of kDownRows rows, and its threads share K.
template <typename T, int kRanks, int kThreads>
__global__ void __launch_bounds__(kThreads)
    lora_down_kernel(const uint4* x, const uint4* down, const float* scales, float* inner, int m,
                     int eights) {
  constexpr int kSums = kDownRows * kRanks;
  static_assert(kSums <= kThreads, "a thread finishes each sum");
  __shared__ float warp_sums[kThreads / kWarp][kSums];
  const int first_row = blockIdx.x * kDownRows, first_rank = blockIdx.y * kRanks;
  const int rows = min(kDownRows, m - first_row);
  x += int64_t(first_row) * eights, down += first_rank * eights;
  if (blockIdx.x == 0) {
    for (int at = threadIdx.x * 4; at < kRanks * eights; at += kThreads * 4) prefetch_to_l2(down + at);
  }
  const float scale = scales[first_rank + threadIdx.x % kRanks];
  let_next_kernel_start();  // the matmul reads its weights meanwhile
  wait_for_previous_kernel();

  float sums[kDownRows][kRanks] = {};
#pragma unroll(kRanks <= 2 ? 2 : 1)
  for (int at = threadIdx.x; at < eights; at += kThreads) {
    uint4 inputs[kDownRows];
#pragma unroll
    for (int r = 0; r < kDownRows; ++r) inputs[r] = r < rows ? x[r * eights + at] : uint4{};
#pragma unroll
    for (int j = 0; j < kRanks; ++j) {
      const Eight<T> weights(down[j * eights + at]);
#pragma unroll
      for (int r = 0; r < kDownRows; ++r) {
        const Eight<T> values(inputs[r]);
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[r][j] += values[i] * weights[i];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    const float sum = sum_over_lanes<kWarp>(sums[i / kRanks][i % kRanks]);
    if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp][i] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= rows * kRanks) return;
  float total = 0;
#pragma unroll
  for (const auto& warp : warp_sums) total += warp[threadIdx.x];
  const int64_t row = first_row + threadIdx.x / kRanks;
  inner[row * gridDim.y * kRanks + first_rank + threadIdx.x % kRanks] = total * scale;
}

// A thread takes four outputs of kUpRows rows.
template <typename T>
__global__ void __launch_bounds__(kUpThreads) lora_up_kernel(const gemcut_lora lora, uint2* y, int m, int n) {
  const int first_row = blockIdx.x * kUpRows, quad = blockIdx.y * kUpThreads + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (4 * quad >= n) return;
  y += int64_t(first_row) * (n / 4) + quad;

  float sums[kUpRows][4];
#pragma unroll
  for (int r = 0; r < kUpRows; ++r) {
    const uint2 old = first_row + r < m ? y[r * (n / 4)] : uint2{};
    const float2 low = Pair<T>::widen(old.x), high = Pair<T>::widen(old.y);
    sums[r][0] = low.x, sums[r][1] = low.y, sums[r][2] = high.x, sums[r][3] = high.y;
  }
  multiply_up<T>(sums, lora, first_row, m - 1, 4 * quad);
#pragma unroll
  for (int r = 0; r < kUpRows; ++r) {
    const uint2 sum = {Pair<T>::round(sums[r][0], sums[r][1]), Pair<T>::round(sums[r][2], sums[r][3])};
    if (first_row + r < m) y[r * (n / 4)] = sum;
  }
}

}  // namespace
}  // namespace gemcut::lora

using namespace gemcut;
using namespace gemcut::lora;

int gemcut_lora_down(gemcut_queue queue, const void* x, const void* down, const float* scales, float* inner,
                     int type, int m, int k, int ranks) {
  if (m < 1 || k < 8 || k % 8 != 0 || ranks < 8 || ranks % 8 != 0 || uintptr_t(x) % 16 != 0 ||
      uintptr_t(down) % 16 != 0) {
    return GEMCUT_BAD_ARGUMENT;
  }
  const Launcher launcher(queue);
  const uint4 *inputs = static_cast<const uint4*>(x), *weights = static_cast<const uint4*>(down);
  return with_type(type, [&](auto tag) {
    auto run = [&](auto block_ranks, auto threads) {
      const dim3 grid(ceil_div(m, kDownRows), ranks / block_ranks);
      return launcher.run<lora_down_kernel<typename decltype(tag)::Type, block_ranks, threads>>(
          grid, threads, 0, 1, inputs, weights, scales, inner, m, k / 8);
    };
    // Few rows are bound by latency, and want many blocks. Many are bound by reading x again for each block.
    if (m <= 16) return run(Constant<1>(), Constant<512>());
    return m <= 256 ? run(Constant<2>(), Constant<512>()) : run(Constant<8>(), Constant<128>());
  });
}

int gemcut_lora_up(gemcut_queue queue, const gemcut_lora* lora, void* y, int type, int m, int n) {
  if (m < 1 || n < 4 || n % 4 != 0 || !is_valid(*lora) || uintptr_t(y) % 8 != 0) return GEMCUT_BAD_ARGUMENT;
  return with_type(type, [&](auto tag) {
    const dim3 grid(ceil_div(m, kUpRows), ceil_div(n / 4, kUpThreads));
    return Launcher(queue).run<lora_up_kernel<typename decltype(tag)::Type>>(grid, kUpThreads, 0, 1, *lora,
                                                                             static_cast<uint2*>(y), m, n);
  });
}
