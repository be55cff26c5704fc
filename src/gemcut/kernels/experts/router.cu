// A router: float32 logits from 16-bit weights, and then each token's choice of experts.
#include "../common/launch.cuh"
#include "experts.h"

#ifndef GEMCUT_NO_WARP_BF16_MMA

namespace gemcut::experts {
namespace {

constexpr int kWarps = 16;                  // which share K
constexpr int kExperts = 16, kTokens = 32;  // of a block
constexpr int kDepth = 32;                  // inputs that a warp takes at a time
static_assert(kExperts * kTokens == kWarps * kWarp, "a thread finishes one logit");

// A lane loads eight neighbouring inputs, and gives four to each of two mma. That is not the order in which
// the instruction counts them, but it is the same for both operands.
template <typename T>
__global__ void __launch_bounds__(kWarps* kWarp) logits_kernel(const __grid_constant__ gemcut_router router) {
  __shared__ float partials[kWarps][kTokens][kExperts];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int first_token = blockIdx.x * kTokens, first_expert = blockIdx.y * kExperts;
  const int tokens = min(kTokens, router.tokens - first_token);
  // Rows past the end repeat the last, and are dropped.
  auto row = [&](const void* matrix, int first, int rows) {
    return static_cast<const T*>(matrix) + int64_t(min(first + lane / 4, rows - 1)) * router.hidden +
           lane % 4 * 8;
  };
  auto load = [&](const T* from, int column) {
    return column + lane % 4 * 8 < router.hidden ? *reinterpret_cast<const uint4*>(from + column) : uint4{};
  };
  const T* top = row(router.weight, first_expert, router.experts);
  const T* bottom = row(router.weight, first_expert + 8, router.experts);
  for (int column = warp * kDepth; column + lane % 4 * 8 < router.hidden; column += kWarps * kDepth)
    prefetch_to_l2(top + column), prefetch_to_l2(bottom + column);
  wait_for_previous_kernel();
  let_next_kernel_start();

  float sums[kTokens / 8][4] = {};
#pragma unroll 4
  for (int column = warp * kDepth; column < router.hidden; column += kWarps * kDepth) {
    const uint4 a = load(top, column), b = load(bottom, column);
#pragma unroll
    for (int r = 0; r < kTokens / 8; ++r) {
      const uint4 x =
          r * 8 < tokens ? load(row(router.x, first_token + r * 8, router.tokens), column) : uint4{};
      mma<T>(sums[r], {a.x, b.x, a.y, b.y}, {x.x, x.y});
      mma<T>(sums[r], {a.z, b.z, a.w, b.w}, {x.z, x.w});
    }
  }
#pragma unroll
  for (int r = 0; r < kTokens / 8; ++r) {
#pragma unroll
    for (int e = 0; e < 4; ++e)
      partials[warp][r * 8 + lane % 4 * 2 + e % 2][e / 2 * 8 + lane / 4] = sums[r][e];
  }
  __syncthreads();

  const int token = threadIdx.x / kExperts, expert = threadIdx.x % kExperts;
  if (token >= tokens || first_expert + expert >= router.experts) return;
  float logit = 0;
#pragma unroll
  for (int i = 0; i < kWarps; ++i) logit += partials[i][token][expert];
  router.logits[int64_t(first_token + token) * router.experts + first_expert + expert] = logit;
}

// An integer that sorts as the float does. Unlike floats these have an order with NaN too.
GEMCUT_DEVICE int sort_key(float value) {
  const int bits = __float_as_int(value);
  return bits < 0 ? INT32_MIN - bits : bits;
}

// How many of keys[first] to keys[end - 1] come before keys[own]: the greater ones, and equal ones before it.
GEMCUT_DEVICE int place_among(const int* keys, int first, int end, int own) {
  const int key = keys[own];
  int place = 0;
#pragma unroll 8
  for (int i = first; i < end; ++i) place += keys[i] > key || (keys[i] == key && i < own);
  return place;
}

// Every warp works out the same two sums for itself.
GEMCUT_DEVICE float softmax(const float* logits, int count, float own) {
  float greatest = -INFINITY, sum = 0;
  for (int i = threadIdx.x % kWarp; i < count; i += kWarp) greatest = fmaxf(greatest, logits[i]);
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2)
    greatest = fmaxf(greatest, __shfl_xor_sync(kAllLanes, greatest, distance));
  for (int i = threadIdx.x % kWarp; i < count; i += kWarp) sum += expf(logits[i] - greatest);
  return expf(own - greatest) / sum_over_lanes<kWarp>(sum);
}

// A block to a token, and a thread to an expert, which finds its place by counting the better ones. That
// takes no round for each choice, and latency is all that matters here.
__global__ void __launch_bounds__(GEMCUT_MOST_ROUTED_EXPERTS)
    choose_kernel(const __grid_constant__ gemcut_router router) {
  extern __shared__ int keys[];
  const int count = router.experts, expert = min(threadIdx.x, count - 1);  // spare threads follow the last
  const bool is_expert = threadIdx.x < count;
  int* group_keys = keys + count;
  float *logits = reinterpret_cast<float*>(keys + 2 * count), *best = logits + count, *chosen = best + count;
  auto optional = [&](const void* array, int type) { return array ? load_as_float(array, type, expert) : 0; };
  // The logits kernel has waited for whatever wrote these, before it let this one start.
  const float correction = optional(router.correction, router.correction_type),
              bias = optional(router.bias, router.bias_type);
  wait_for_previous_kernel();
  let_next_kernel_start();

  const float logit = router.logits[int64_t(blockIdx.x) * count + expert] + bias;
  if (is_expert) logits[expert] = logit;
  __syncthreads();
  const float score = router.sigmoid ? 1 / (1 + expf(-logit)) : softmax(logits, count, logit);
  if (is_expert) keys[expert] = sort_key(score + correction);
  __syncthreads();

  if (router.top_groups < router.groups) {
    const int size = count / router.groups, group = expert / size;
    const int place = place_among(keys, group * size, (group + 1) * size, expert);
    if (is_expert && place < 2) best[2 * group + place] = score + correction;
    __syncthreads();
    if (is_expert && place == 0) group_keys[group] = sort_key(best[2 * group] + best[2 * group + 1]);
    __syncthreads();
    if (is_expert && place_among(group_keys, 0, router.groups, group) >= router.top_groups)
      keys[expert] = INT32_MIN;
    __syncthreads();
  }

  const int place = place_among(keys, 0, count, expert);
  const bool is_chosen = is_expert && place < router.top_k;
  if (is_chosen) chosen[place] = score;
  __syncthreads();
  if (!is_chosen) return;
  float sum = 1e-20f;  // every sigmoid may be zero
  for (int i = 0; i < router.top_k; ++i) sum += chosen[i];
  const int64_t pair = int64_t(blockIdx.x) * router.top_k + place;
  router.ids[pair] = expert, router.routing[pair] = (router.renormalize ? score / sum : score) * router.scale;
}

bool is_valid(const gemcut_router& router) {
  const bool has_groups = router.top_groups < router.groups;
  return router.tokens >= 1 && router.hidden >= 8 && router.hidden % 8 == 0 && router.top_k >= 1 &&
         router.top_k <= router.experts && router.experts <= GEMCUT_MOST_ROUTED_EXPERTS &&
         (uintptr_t(router.x) | uintptr_t(router.weight)) % 16 == 0 && router.top_groups >= 1 &&
         (!has_groups || (router.experts % router.groups == 0 && router.experts >= 2 * router.groups));
}

}  // namespace
}  // namespace gemcut::experts

int gemcut_route(gemcut_queue queue, const gemcut_router* router) {
  using namespace gemcut;
  using namespace gemcut::experts;
  if (!is_valid(*router)) return GEMCUT_BAD_ARGUMENT;
  const Launcher launcher(queue);
  if (launcher.status() != 0) return launcher.status();
  if (launcher.device().code < 80) return GEMCUT_UNSUPPORTED_DEVICE;
  const int status = with_type(router->type, [&](auto tag) {
    const dim3 grid(ceil_div(router->tokens, kTokens), ceil_div(router->experts, kExperts));
    return launcher.run<logits_kernel<typename decltype(tag)::Type>>(grid, kWarps * kWarp, 0, 1, *router);
  });
  if (status != 0) return status;
  const int threads = ceil_div(router->experts, kWarp) * kWarp, bytes = 5 * router->experts * sizeof(int);
  return launcher.run<choose_kernel>(router->tokens, threads, bytes, 1, *router);
}

#else

int gemcut_route(gemcut_queue, const gemcut_router*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
