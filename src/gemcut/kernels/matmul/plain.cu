// The decode kernel for the layers that a checkpoint leaves in 16 bits, such as gpt-oss's attention. It has
// the packed kernel's epilogue but for LoRA, and joins layers without copying them. A block makes 16 outputs,
// or 8 from a gate's 8 and up's 8. row_major.cuh has the product.
#include "plain.h"

#include "row_major.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

namespace gemcut::row_major {
namespace {

__host__ __device__ inline int outputs(const gemcut_plain& call) {
  return call.ends[GEMCUT_MOST_PLAIN_LAYERS - 1];
}

template <typename T, int kRowTiles>
__global__ void __launch_bounds__(kThreads, 4) plain_kernel(const __grid_constant__ gemcut_plain call) {
  extern __shared__ uint4 shared[];
  const gemcut_fusion& fusion = call.fusion;
  const int n = outputs(call);
  // The row of W that is the block's i-th.
  auto row_of = [&](int i) -> int {
    return fusion.gated ? blockIdx.x * 8 + i % 8 + i / 8 * (n / 2) : blockIdx.x * kStrip + i;
  };
  auto weight_row = [&](int i) {
    const int row = min(row_of(i), n - 1);  // rows past the end repeat the last, and are dropped
    int layer = 0;
    while (row >= call.ends[layer]) ++layer;
    return static_cast<const T*>(call.weights[layer]) +
           int64_t(row - (layer ? call.ends[layer - 1] : 0)) * call.k;
  };
  const Product<T, kRowTiles> product(weight_row, static_cast<const T*>(call.x), call.m, call.k, shared);

  // What the epilogue needs arrives while the block multiplies.
  const int row = min(own_row(), call.m - 1), output = min(row_of(own_output()), n - 1);
  const int width = n >> fusion.gated, at = row * width + output;
  const bool is_written = own_row() < call.m && row_of(own_output()) < width;
  const float bias = call.bias ? call.bias[output] : -0.f, gain = fusion.residual ? fusion.gain[output] : 0;
  const T old = fusion.residual ? static_cast<const T*>(fusion.residual)[at] : T();
  const float factor = row_factor(fusion.x_squares, fusion.x_factor, fusion.epsilon, fusion.x_width, row);

  float value = product.sum() * factor + bias;
  if (fusion.gated) {
    value = activate(value, fusion.activation) * __shfl_down_sync(kAllLanes, value, 8);
  } else if (fusion.residual) {
    const T stream = T(float(old) + value);
    const float squares = sum_over_lanes<kStrip>(float(stream) * float(stream));
    if (is_written) static_cast<T*>(fusion.residual)[at] = stream;
    if (is_written && own_output() == 0) fusion.y_squares[at / kStrip] = squares;
    value = float(stream) * gain;
  }
  if (is_written) static_cast<T*>(call.y)[at] = T(value);
}

bool is_valid(const gemcut_plain& call) {
  const gemcut_fusion& fusion = call.fusion;
  uintptr_t addresses = uintptr_t(call.x);
  for (const void* weight : call.weights) addresses |= uintptr_t(weight);
  const int n = outputs(call);
  return call.m >= 1 && call.m <= kMaxRows && call.k >= 8 && call.k % 8 == 0 && addresses % 16 == 0 &&
         n >= 1 && n <= INT32_MAX / kMaxRows && !fusion.lora.up &&
         (!fusion.gated || (n % kStrip == 0 && !fusion.residual)) &&
         (!fusion.x_squares || (fusion.x_width % (4 * kStrip) == 0 && fusion.x_factor)) &&
         (!fusion.residual || (n % kStrip == 0 && fusion.gain && fusion.y_squares));
}

}  // namespace
}  // namespace gemcut::row_major

int gemcut_decode_plain(gemcut_queue queue, const gemcut_plain* call) {
  using namespace gemcut;
  using namespace gemcut::row_major;
  if (!is_valid(*call)) return GEMCUT_BAD_ARGUMENT;
  const Launcher launcher(queue);
  if (launcher.status() != 0) return launcher.status();
  if (launcher.device().code < 80) return GEMCUT_UNSUPPORTED_DEVICE;
  return with_type_and_rows(call->type, call->m, [&](auto tag, auto row_tiles) {
    return launcher.run<plain_kernel<typename decltype(tag)::Type, decltype(row_tiles)::value>>(
        ceil_div(outputs(*call), kStrip), kThreads, shared_bytes(call->m), 1, *call);
  });
}

#else

int gemcut_decode_plain(gemcut_queue, const gemcut_plain*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
