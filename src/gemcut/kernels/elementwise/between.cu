// The steps between a transformer block's matmuls, for batches too large for the decode kernel, which does
// them in its epilogue. A thread takes eight values at a time.
#include "../common/launch.cuh"
#include "../matmul/quantize.cuh"
#include "elementwise.h"

namespace gemcut {
namespace {

constexpr int kNormThreads = 512;
constexpr int kGateThreads = 256;

// Where a result goes. All of a warp's lanes store together, and those past the row's end are dropped.
struct Output {
  uint4* plain;  // or if that is null, in E4M3 for w8a8, which spares it a launch and a pass over x
  Fp8Rows fp8;

  template <typename T>
  GEMCUT_DEVICE void store(int at, int eights, const uint4& words) const {
    if (plain == nullptr) return fp8.store(blockIdx.x, 8 * at, Eight<T>(words));
    if (at < eights) plain[int64_t(blockIdx.x) * eights + at] = words;
  }
};

// One row's RMS norm, computed by a whole block.
class RowNorm {
 public:
  GEMCUT_DEVICE explicit RowNorm(const gemcut_norm& norm)
      : norm_(norm), factor_(norm.gain ? *norm.factor : 0) {}

  template <typename T>
  GEMCUT_DEVICE void count(const Eight<T>& eight) {
#pragma unroll
    for (float value : eight.values) squares_ += value * value;
  }

  // Once every thread has counted its share of the row.
  GEMCUT_DEVICE void finish(float (&warp_squares)[kNormThreads / kWarp], int eights) {
    const float own = sum_over_lanes<kWarp>(squares_);
    if (threadIdx.x % kWarp == 0) warp_squares[threadIdx.x / kWarp] = own;
    __syncthreads();
    const float all =
        sum_over_lanes<kNormThreads / kWarp>(warp_squares[threadIdx.x % (kNormThreads / kWarp)]);
    factor_ *= rsqrtf(all / (8 * eights) + norm_.epsilon);
  }

  template <typename T>
  GEMCUT_DEVICE uint4 apply(const Eight<T>& eight, int at) const {
    const float4* gain = reinterpret_cast<const float4*>(norm_.gain) + 2 * at;
    const float4 low = gain[0], high = gain[1];
    const float gains[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    return Eight<T>::rounded([&](int i) { return eight[i] * gains[i] * factor_; });
  }

 private:
  const gemcut_norm norm_;
  float factor_, squares_ = 0;
};

// A block to a row.
template <typename T>
__global__ void __launch_bounds__(kNormThreads, 4)
    add_and_normalize_kernel(const uint4* x, const gemcut_norm through, uint4* residual,
                             const gemcut_norm norm, const Output out, int eights) {
  __shared__ float warp_squares[2][kNormThreads / kWarp];
  const int64_t row = int64_t(blockIdx.x) * eights;
  RowNorm first(through), second(norm);
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (through.gain != nullptr) {
    for (int at = threadIdx.x; at < eights; at += kNormThreads) first.count(Eight<T>(x[row + at]));
    first.finish(warp_squares[0], eights);
  }
  for (int at = threadIdx.x; at < eights; at += kNormThreads) {
    uint4 sums = residual[row + at];
    if (x != nullptr) {
      const uint4 plain = x[row + at];
      const Eight<T> added(through.gain != nullptr ? first.apply(Eight<T>(plain), at) : plain), old(sums);
      residual[row + at] = sums = Eight<T>::rounded([&](int i) { return old[i] + added[i]; });
    }
    second.count(Eight<T>(sums));
  }
  second.finish(warp_squares[1], eights);
  for (int at = threadIdx.x; at / kWarp * kWarp < eights; at += kNormThreads)
    out.store<T>(at, eights, at < eights ? second.apply(Eight<T>(residual[row + at]), at) : uint4{});
}

template <typename T>
__global__ void __launch_bounds__(kGateThreads)
    gate_kernel(const uint4* x, const Output out, int activation, int eights) {
  const int64_t row = int64_t(blockIdx.x) * eights;
  const int at = blockIdx.y * kGateThreads + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const uint4* from = x + 2 * row + min(at, eights - 1);
  const Eight<T> gate(from[0]), up(from[eights]);
  out.store<T>(at, eights, Eight<T>::rounded([&](int i) { return activate(gate[i], activation) * up[i]; }));
}

template <typename... Pointers>
bool are_valid(int m, int width, const Pointers*... pointers) {
  return m >= 1 && width >= 8 && width % 8 == 0 && ((uintptr_t(pointers) % 16 == 0) && ...);
}

Output output(void* out, float* scales, int m, int width) {
  return {scales ? nullptr : static_cast<uint4*>(out), {static_cast<uint8_t*>(out), scales, m, width}};
}

template <typename T>
__global__ void __launch_bounds__(kGateThreads) squared_relu_kernel(uint4* x, int64_t eights) {
  const int64_t at = int64_t(blockIdx.x) * kGateThreads + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (at >= eights) return;
  const Eight<T> up(x[at]);
  x[at] = Eight<T>::rounded([&](int i) { return up[i] < 0 ? 0 : up[i] * up[i]; });
}

}  // namespace
}  // namespace gemcut

int gemcut_add_and_normalize(gemcut_queue queue, const void* x, gemcut_norm through, void* residual,
                             gemcut_norm norm, void* out, float* scales, int type, int m, int width) {
  using namespace gemcut;
  if (!are_valid(m, width, x, through.gain, residual, norm.gain, out) || !norm.gain || (through.gain && !x) ||
      (scales && width % kTile != 0))
    return GEMCUT_BAD_ARGUMENT;
  return with_type(type, [&](auto tag) {
    return Launcher(queue).run<add_and_normalize_kernel<typename decltype(tag)::Type>>(
        m, kNormThreads, 0, 1, static_cast<const uint4*>(x), through, static_cast<uint4*>(residual), norm,
        output(out, scales, m, width), width / 8);
  });
}

int gemcut_gate(gemcut_queue queue, const void* x, void* out, float* scales, int activation, int type, int m,
                int width) {
  using namespace gemcut;
  if (!are_valid(m, width, x, out) || (scales && width % kTile != 0)) return GEMCUT_BAD_ARGUMENT;
  return with_type(type, [&](auto tag) {
    const dim3 grid(m, ceil_div(width / 8, kGateThreads));
    return Launcher(queue).run<gate_kernel<typename decltype(tag)::Type>>(
        grid, kGateThreads, 0, 1, static_cast<const uint4*>(x), output(out, scales, m, width), activation,
        width / 8);
  });
}

int gemcut_squared_relu(gemcut_queue queue, void* x, int type, int64_t count) {
  using namespace gemcut;
  if (count < 8 || count % 8 != 0) return GEMCUT_BAD_ARGUMENT;
  return with_type(type, [&](auto tag) {
    const unsigned blocks = (count / 8 + kGateThreads - 1) / kGateThreads;
    return Launcher(queue).run<squared_relu_kernel<typename decltype(tag)::Type>>(
        blocks, kGateThreads, 0, 1, static_cast<uint4*>(x), count / 8);
  });
}
