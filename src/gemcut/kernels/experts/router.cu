// A router: float32 logits from 16-bit weights, and each token's choice of experts. With few tokens the first
// kernel also ends the RMS norm before it, and by_token.cu does the second's work.
#include <algorithm>

#include "../matmul/row_major.cuh"
#include "choice.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

namespace gemcut::experts {
namespace {

using namespace row_major;

constexpr int kChoosingWarps = 4;

// A block has 16 tokens and 16 experts. A shared expert's gate is the row after the last expert's.
template <typename T, int kRowTiles>
__global__ void __launch_bounds__(kThreads, 4) logits_kernel(const __grid_constant__ gemcut_router router) {
  extern __shared__ uint4 shared[];
  const int first_token = blockIdx.x * kMaxRows, tokens = min(kMaxRows, router.tokens - first_token);
  const T* x = static_cast<const T*>(router.x);
  auto weight_row = [&](int i) {
    const int expert = blockIdx.y * kStrip + i;
    if (expert == router.experts && router.shared_gate) return static_cast<const T*>(router.shared_gate);
    return static_cast<const T*>(router.weight) + int64_t(min(expert, router.experts - 1)) * router.hidden;
  };
  // So few blocks cannot afford a second trip to memory for what their rings do not hold.
  const T* own_weights = weight_row(own_row());
  for (int at = stages(kRowTiles) * kDepth + own_output() * 64; at < router.hidden; at += kStrip * 64)
    prefetch_to_l2(own_weights + at);
  const Product<T, kRowTiles> product(weight_row, x + int64_t(first_token) * router.hidden, tokens,
                                      router.hidden, shared);

  // Spare rows of threads repeat the tokens, and help to write `normed`.
  const int token = first_token + own_row() % tokens, expert = blockIdx.y * kStrip + own_output();
  const int eights = router.normed ? router.hidden / 8 : 0, row_threads = gridDim.y * kStrip;
  const int helpers = ceil_div(kMaxRows - own_row() % tokens, tokens);
  const uint4* row = reinterpret_cast<const uint4*>(x) + int64_t(token) * eights;
  int at = own_row() / tokens * row_threads + expert;
  uint4 eight = at < eights ? row[at] : uint4{};
  PendingFloat bias;
  if (router.bias && expert < router.experts) bias = {router.bias, router.bias_type, expert};
  const float factor = row_factor(router.x_squares, router.x_factor, router.epsilon, router.hidden, token);
  while (at < eights) {
    const Eight<T> values(eight);
    static_cast<uint4*>(router.normed)[int64_t(token) * eights + at] =
        Eight<T>::rounded([&](int i) { return values[i] * factor; });
    if ((at += helpers * row_threads) < eights) eight = row[at];
  }

  const float logit = product.sum() * factor + bias.value(router.bias_type);
  if (own_row() >= tokens) return;
  if (expert < router.experts) router.logits[int64_t(token) * router.experts + expert] = logit;
  if (expert == router.experts && router.shared_gate) router.shared_routing[token] = 1 / (1 + expf(-logit));
}

// A warp to a token.
__global__ void __launch_bounds__(kChoosingWarps* kWarp)
    choose_kernel(const __grid_constant__ gemcut_choice call) {
  const int token = blockIdx.x * kChoosingWarps + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (token >= call.tokens) return;
  const Choice choice =
      choose<GEMCUT_MOST_ROUTED_EXPERTS>(call.selection, call.experts, token, call.top_k, true);
  const int64_t pair = int64_t(token) * call.top_k + lane;
  if (lane < call.top_k) call.ids[pair] = choice.expert, call.routing[pair] = choice.routing;
}

bool is_valid(const gemcut_router& router) {
  const uintptr_t addresses = uintptr_t(router.x) | uintptr_t(router.weight) | uintptr_t(router.shared_gate) |
                              uintptr_t(router.normed);
  return router.tokens >= 1 && router.hidden >= 8 && router.hidden % 8 == 0 && router.experts >= 1 &&
         router.experts <= GEMCUT_MOST_ROUTED_EXPERTS && addresses % 16 == 0 &&
         (!router.shared_gate || router.shared_routing) &&
         (!router.x_squares || (router.hidden % (4 * kStrip) == 0 && router.x_factor && router.normed));
}

}  // namespace
}  // namespace gemcut::experts

using namespace gemcut;
using namespace gemcut::experts;

int gemcut_router_logits(gemcut_queue queue, const gemcut_router* router) {
  if (!is_valid(*router)) return GEMCUT_BAD_ARGUMENT;
  const Launcher launcher(queue);
  if (launcher.status() != 0) return launcher.status();
  if (launcher.device().code < 80) return GEMCUT_UNSUPPORTED_DEVICE;
  const int rows = std::min(router->tokens, kMaxRows);
  const dim3 grid(ceil_div(router->tokens, kMaxRows),
                  ceil_div(router->experts + !!router->shared_gate, kStrip));
  return with_type_and_rows(router->type, rows, [&](auto tag, auto row_tiles) {
    return launcher.run<logits_kernel<typename decltype(tag)::Type, decltype(row_tiles)::value>>(
        grid, kThreads, shared_bytes(rows), 1, *router);
  });
}

int gemcut_router_choose(gemcut_queue queue, const gemcut_choice* call) {
  if (call->tokens < 1 || !is_valid(call->selection, call->experts, call->top_k)) return GEMCUT_BAD_ARGUMENT;
  const Launcher launcher(queue);
  if (launcher.status() != 0) return launcher.status();
  if (launcher.device().code < 80) return GEMCUT_UNSUPPORTED_DEVICE;
  return launcher.run<choose_kernel>(ceil_div(call->tokens, kChoosingWarps), kChoosingWarps * kWarp, 0, 1,
                                     *call);
}

#else

int gemcut_router_logits(gemcut_queue, const gemcut_router*) { return GEMCUT_UNSUPPORTED_DEVICE; }
int gemcut_router_choose(gemcut_queue, const gemcut_choice*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
