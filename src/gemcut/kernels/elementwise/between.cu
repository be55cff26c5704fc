// The steps between a transformer block's matmuls, for batches too large for the decode kernel, which does
// them in its epilogue. A thread takes eight values at a time.
#include "../common/launch.cuh"

namespace gemcut {
namespace {

constexpr int kNormThreads = 512;
constexpr int kGateThreads = 256;

// A block to a row.
template <typename T>
__global__ void __launch_bounds__(kNormThreads)
    add_and_normalize_kernel(const uint4* x, uint4* residual, const float4* gain, const float* gain_factor,
                             float epsilon, uint4* out, int eights) {
  __shared__ float warp_squares[kNormThreads / kWarp];
  const int64_t row = int64_t(blockIdx.x) * eights;
  float factor = *gain_factor;
  wait_for_previous_kernel();
  let_next_kernel_start();

  float squares = 0;
  for (int at = threadIdx.x; at < eights; at += kNormThreads) {
    uint4 sums = residual[row + at];
    if (x != nullptr) {
      const Eight<T> added(x[row + at]), old(sums);
      residual[row + at] = sums = Eight<T>::rounded([&](int i) { return old[i] + added[i]; });
    }
    const Eight<T> kept(sums);
#pragma unroll
    for (float value : kept.values) squares += value * value;
  }
  squares = sum_over_lanes<kWarp>(squares);
  if (threadIdx.x % kWarp == 0) warp_squares[threadIdx.x / kWarp] = squares;
  __syncthreads();
  squares = sum_over_lanes<kNormThreads / kWarp>(warp_squares[threadIdx.x % (kNormThreads / kWarp)]);
  factor *= rsqrtf(squares / (8 * eights) + epsilon);

  for (int at = threadIdx.x; at < eights; at += kNormThreads) {
    const Eight<T> kept(residual[row + at]);
    const float4 low = gain[2 * at], high = gain[2 * at + 1];
    const float gains[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    out[row + at] = Eight<T>::rounded([&](int i) { return kept[i] * gains[i] * factor; });
  }
}

template <typename T>
__global__ void __launch_bounds__(kGateThreads) gate_kernel(const uint4* x, uint4* out, int eights) {
  const int64_t row = int64_t(blockIdx.x) * eights;
  const int at = blockIdx.y * kGateThreads + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (at >= eights) return;
  const Eight<T> gate(x[2 * row + at]), up(x[2 * row + eights + at]);
  out[row + at] = Eight<T>::rounded([&](int i) { return silu(gate[i]) * up[i]; });
}

template <typename... Pointers>
bool are_valid(int m, int width, const Pointers*... pointers) {
  return m >= 1 && width >= 8 && width % 8 == 0 && ((uintptr_t(pointers) % 16 == 0) && ...);
}

}  // namespace
}  // namespace gemcut

int gemcut_add_and_normalize(gemcut_queue queue, const void* x, void* residual, const float* gain,
                             const float* factor, float epsilon, void* out, int type, int m, int width) {
  using namespace gemcut;
  if (!are_valid(m, width, x, residual, gain, out)) return GEMCUT_BAD_ARGUMENT;
  return with_type(type, [&](auto tag) {
    return Launcher(queue).run<add_and_normalize_kernel<typename decltype(tag)::Type>>(
        m, kNormThreads, 0, 1, static_cast<const uint4*>(x), static_cast<uint4*>(residual),
        reinterpret_cast<const float4*>(gain), factor, epsilon, static_cast<uint4*>(out), width / 8);
  });
}

int gemcut_gate(gemcut_queue queue, const void* x, void* out, int type, int m, int width) {
  using namespace gemcut;
  if (!are_valid(m, width, x, out)) return GEMCUT_BAD_ARGUMENT;
  return with_type(type, [&](auto tag) {
    const dim3 grid(m, ceil_div(width / 8, kGateThreads));
    return Launcher(queue).run<gate_kernel<typename decltype(tag)::Type>>(
        grid, kGateThreads, 0, 1, static_cast<const uint4*>(x), static_cast<uint4*>(out), width / 8);
  });
}
