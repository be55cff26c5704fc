// The weighted sum of each token's parts, in the order of its choices, and then the block's ending. A thread
// takes eight outputs.
#include "call.cuh"

namespace gemcut::experts {
namespace {

constexpr int kThreads = 128;
constexpr int kAtOnce = 8;  // loads on their way

// Where some of a token's parts are, and their weights.
struct Choices {
  int places[kAtOnce];
  PendingFloat routing[kAtOnce];

  GEMCUT_DEVICE Choices(const gemcut_experts& call, int token, int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int pair = token * call.top_k + first + i;
      places[i] = first + i < call.top_k ? __ldcg(call.places + pair) : kNone;
      if (first + i < call.top_k) routing[i] = {call.routing, call.routing_type, pair};
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ gemcut_experts call) {
  const int token = blockIdx.x, eights = hidden(call) / 8, own = blockIdx.y * kThreads + threadIdx.x;
  const bool has_outputs = own < eights;
  const int column = min(own, eights - 1);  // spare threads follow the last, and write nothing
  const int64_t at = int64_t(token) * eights + column;
  const gemcut_ending& ending = call.ending;
  Choices choices(call, token, 0);  // the kernel before this one waited for the sort before it let this start
  wait_for_previous_kernel();
  let_next_kernel_start();

  auto eight = [&](const void* array) { return array ? static_cast<const uint4*>(array)[at] : uint4{}; };
  const uint4 shared = eight(ending.shared), residual = eight(ending.residual);
  const float shared_routing = ending.shared_routing ? ending.shared_routing[token] : 1;
  float sums[8] = {};
  auto add = [&](const uint4& values, float weight) {
    const Eight<T> part(values);
#pragma unroll
    for (int j = 0; j < 8; ++j) sums[j] += weight * part[j];
  };
  const uint4* parts = static_cast<const uint4*>(call.parts) + column;
  for (int first = 0; first < call.top_k; first += kAtOnce) {
    if (first != 0) choices = Choices(call, token, first);
    uint4 values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (choices.places[i] != kNone)
        values[i] = __ldcs(parts + int64_t(choices.places[i]) * 2 * strips(call.routed.down));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (choices.places[i] != kNone) add(values[i], choices.routing[i].value(call.routing_type));
    }
  }
  if (ending.shared) add(shared, shared_routing);

  if (ending.residual) {
    add(residual, 1);
    const uint4 rounded = Eight<T>::rounded([&](int j) { return sums[j]; });
    const Eight<T> stream(rounded);
    float squares = 0;
#pragma unroll
    for (int j = 0; j < 8; ++j)
      squares += stream[j] * stream[j], sums[j] = stream[j] * ending.gain[8 * column + j];
    squares = sum_over_lanes<2>(squares);
    if (has_outputs) static_cast<uint4*>(ending.residual)[at] = rounded;
    if (has_outputs && own % 2 == 0) ending.y_squares[at / 2] = squares;
  }
  if (has_outputs) static_cast<uint4*>(call.y)[at] = Eight<T>::rounded([&](int j) { return sums[j]; });
}

}  // namespace
}  // namespace gemcut::experts

int gemcut_experts_combine(gemcut_queue queue, const gemcut_experts* call) {
  using namespace gemcut;
  using namespace gemcut::experts;
  if (!is_valid_for_groups(*call)) return GEMCUT_BAD_ARGUMENT;
  return with_type(call->type, [&](auto tag) {
    const dim3 grid(call->tokens, ceil_div(hidden(*call) / 8, kThreads));
    return Launcher(queue).run<combine_kernel<typename decltype(tag)::Type>>(grid, kThreads, 0, 1, *call);
  });
}
