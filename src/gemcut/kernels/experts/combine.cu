// The weighted sum of each token's parts, in the order of its choices. A thread takes eight outputs.
#include "call.cuh"

namespace gemcut::experts {
namespace {

constexpr int kThreads = 128;
constexpr int kAtOnce = 4;  // loads on their way

template <typename T>
__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ gemcut_experts call) {
  const int eights = call.down.weight.n / 8, at = blockIdx.y * kThreads + threadIdx.x;
  const uint4* parts = static_cast<const uint4*>(call.parts) + at;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (at >= eights) return;

  float sums[8] = {};
  const int end = (blockIdx.x + 1) * call.top_k;
  for (int first = blockIdx.x * call.top_k; first < end; first += kAtOnce) {
    uint4 values[kAtOnce];
    PendingFloat shares[kAtOnce];
    bool counts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int pair = min(first + i, end - 1);
      values[i] = parts[int64_t(pair) * 2 * strips(call.down)];  // never written, if the pair has no expert
      shares[i] = {call.routing, call.routing_type, pair};
      counts[i] = first + i < end && expert_of(call, pair) != kNone;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (!counts[i]) continue;
      const Eight<T> part(values[i]);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] += shares[i].value(call.routing_type) * part[j];
    }
  }
  static_cast<uint4*>(call.y)[int64_t(blockIdx.x) * eights + at] =
      Eight<T>::rounded([&](int j) { return sums[j]; });
}

}  // namespace
}  // namespace gemcut::experts

int gemcut_experts_combine(gemcut_queue queue, const gemcut_experts* call) {
  using namespace gemcut;
  using namespace gemcut::experts;
  if (!is_valid_for_groups(*call)) return GEMCUT_BAD_ARGUMENT;
  return with_type(call->type, [&](auto tag) {
    const dim3 grid(call->tokens, ceil_div(call->down.weight.n / 8, kThreads));
    return Launcher(queue).run<combine_kernel<typename decltype(tag)::Type>>(grid, kThreads, 0, 1, *call);
  });
}
