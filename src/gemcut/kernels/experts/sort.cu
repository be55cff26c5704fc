// A counting sort of the pairs by expert, and their division into groups for grouped.cu. It is one block.
// The order within an expert is the order of the atomics, on which no result depends.
#include "call.cuh"

namespace gemcut::experts {
namespace {

constexpr int kThreads = 1024;
static_assert(kThreads == kWarp * kWarp, "one warp's worth of warps");

// The sum of `value` over this lane and those before it.
GEMCUT_DEVICE int sum_so_far(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % kWarp >= distance) value += earlier;
  }
  return value;
}

struct Sums {
  int before, all;
};

// Of `value` over the block's threads.
GEMCUT_DEVICE Sums scan(int value, int (&warp_sums)[kWarp]) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, own = sum_so_far(value);
  if (lane == kWarp - 1) warp_sums[warp] = own;
  __syncthreads();
  const int warps = sum_so_far(warp_sums[lane]);
  return {pin(warps, warp) - warp_sums[warp] + own - value, pin(warps, kWarp - 1)};
}

// Calls visit(pair, expert) for the pairs that have one, with several loads on their way at once.
template <typename Visit>
GEMCUT_DEVICE void for_pairs(const gemcut_experts& call, Visit visit) {
  constexpr int kAtOnce = 8;
  const int pairs = call.tokens * call.top_k;
  for (int first = threadIdx.x; first < pairs; first += kAtOnce * kThreads) {
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      experts[i] = first + i * kThreads < pairs ? expert_of(call, first + i * kThreads) : kNone;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (experts[i] != kNone) visit(first + i * kThreads, experts[i]);
    }
  }
}

__global__ void __launch_bounds__(kThreads) sort_kernel(const __grid_constant__ gemcut_experts call) {
  extern __shared__ int counts[];  // of each expert's pairs, and later the place of its next
  __shared__ int warp_sums[2][kWarp];
  // A thread has a run of experts.
  const int share = ceil_div(call.experts, kThreads);
  const int first = threadIdx.x * share, end = min(first + share, call.experts);
  for (int expert = first; expert < end; ++expert) counts[expert] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  for_pairs(call, [&](int, int expert) { atomicAdd(&counts[expert], 1); });
  __syncthreads();

  int own_pairs = 0, own_groups = 0;
  for (int expert = first; expert < end; ++expert)
    own_pairs += counts[expert], own_groups += ceil_div(counts[expert], call.group_rows);
  const Sums pairs = scan(own_pairs, warp_sums[0]), groups = scan(own_groups, warp_sums[1]);
  for (int expert = first, place = pairs.before, group = groups.before; expert < end; ++expert) {
    const int count = counts[expert];
    for (int done = 0; done < count; done += call.group_rows)
      call.groups[group++] = {expert, place + done, min(call.group_rows, count - done)};
    counts[expert] = place, place += count;
  }
  for (int group = groups.all + threadIdx.x; group < call.group_count; group += kThreads)
    call.groups[group] = {};
  __syncthreads();

  for_pairs(call, [&](int pair, int expert) { call.sorted[atomicAdd(&counts[expert], 1)] = pair; });
}

}  // namespace
}  // namespace gemcut::experts

int gemcut_experts_sort(gemcut_queue queue, const gemcut_experts* call) {
  using namespace gemcut;
  using namespace gemcut::experts;
  if (!is_valid_for_groups(*call)) return GEMCUT_BAD_ARGUMENT;
  return Launcher(queue).run<sort_kernel>(1, kThreads, call->experts * sizeof(int), 1, *call);
}
