// A counting sort of the pairs by expert, and their division into groups for the grouped kernels. Every block
// counts all the pairs, which spares them meeting, and then places its own run of them. The order within an
// expert is the order of the atomics, on which no result depends.
#include <algorithm>

#include "call.cuh"

namespace gemcut::experts {
namespace {

constexpr int kMostThreads = kWarp * kWarp;
constexpr int kOwnPairs = 2;  // of a thread

// The sum of `value` over this lane and those before it.
GEMCUT_DEVICE int2 sum_so_far(int2 value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int2 earlier = {__shfl_up_sync(kAllLanes, value.x, distance),
                          __shfl_up_sync(kAllLanes, value.y, distance)};
    if (threadIdx.x % kWarp >= distance) value.x += earlier.x, value.y += earlier.y;
  }
  return value;
}

struct Sums {
  int2 before, all;
};

// Of `value` over the block's threads.
GEMCUT_DEVICE Sums scan(int2 value) {
  __shared__ int2 warp_sums[kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int2 own = sum_so_far(value);
  if (lane == kWarp - 1) warp_sums[warp] = own;
  __syncthreads();
  const int2 warps = sum_so_far(lane < blockDim.x / kWarp ? warp_sums[lane] : int2{});
  return {{pin(warps.x, warp) - warp_sums[warp].x + own.x - value.x,
           pin(warps.y, warp) - warp_sums[warp].y + own.y - value.y},
          {pin(warps.x, kWarp - 1), pin(warps.y, kWarp - 1)}};
}

// Some of a thread's pairs, whose loads are on their way together.
template <int kCount>
class Pairs {
 public:
  GEMCUT_DEVICE Pairs(const gemcut_experts& call, int first, int end)
      : first_(first + threadIdx.x), end_(end) {
    call.id_bytes == 8 ? load<long long>(call) : load<int>(call);
  }

  // Calls visit(pair, expert).
  template <typename Visit>
  GEMCUT_DEVICE void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (pair(i) < end_) visit(pair(i), experts_[i]);
    }
  }

  GEMCUT_DEVICE void count(int* counts) const {
    for_each([&](int, int expert) {
      if (expert != kNone) atomicAdd(&counts[expert], 1);
    });
  }

 private:
  GEMCUT_DEVICE int pair(int i) const { return first_ + i * blockDim.x; }

  template <typename Id>
  GEMCUT_DEVICE void load(const gemcut_experts& call) {
    Id ids[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) ids[i] = static_cast<const Id*>(call.ids)[min(pair(i), end_ - 1)];
#pragma unroll
    for (int i = 0; i < kCount; ++i) experts_[i] = expert_or_none(call, ids[i]);
  }

  int first_, end_, experts_[kCount];
};

GEMCUT_DEVICE void count_pairs(const gemcut_experts& call, int first, int end, int* counts) {
  constexpr int kAtOnce = 8;
  for (; first < end; first += kAtOnce * blockDim.x) Pairs<kAtOnce>(call, first, end).count(counts);
}

// An expert's groups are about equal, since a small one unpacks as many weights as a large one.
GEMCUT_DEVICE void write_groups(const gemcut_experts& call, int expert, int place, int count, int group) {
  const int rows =
      count <= call.group_rows ? count : ceil_div(count, 16 * ceil_div(count, call.group_rows)) * 16;
  for (int done = 0; done < count; done += rows)
    call.groups[group++] = {expert, place + done, min(rows, count - done), count};
}

__global__ void __launch_bounds__(kMostThreads) sort_kernel(const __grid_constant__ gemcut_experts call) {
  // Each expert's pairs before this block's, which later become the place of its next; and the others.
  extern __shared__ int earlier[];
  int* const later = earlier + call.experts;
  let_next_kernel_start();
  // A thread has a run of experts.
  const int share = ceil_div(call.experts, blockDim.x);
  const int first = threadIdx.x * share, end = min(first + share, call.experts);
  for (int expert = first; expert < end; ++expert) earlier[expert] = later[expert] = 0;
  __syncthreads();
  wait_for_previous_kernel();

  const int pairs = call.tokens * call.top_k, first_pair = blockIdx.x * blockDim.x * kOwnPairs;
  const bool writes_groups = blockIdx.x == 0;
  for (int i = kUpTickets + threadIdx.x; writes_groups && i < GEMCUT_COUNTERS + call.group_count;
       i += blockDim.x)
    call.counters[i] = 0;
  const Pairs<kOwnPairs> own(call, first_pair, pairs);
  own.count(later);
  count_pairs(call, 0, first_pair, earlier);
  count_pairs(call, first_pair + blockDim.x * kOwnPairs, pairs, later);
  __syncthreads();

  int2 totals = {};  // of pairs and of groups
  for (int expert = first; expert < end; ++expert) {
    const int count = earlier[expert] + later[expert];
    totals.x += count, totals.y += ceil_div(count, call.group_rows);
  }
  const Sums sums = scan(totals);
  for (int expert = first, place = sums.before.x, group = sums.before.y; expert < end; ++expert) {
    const int count = earlier[expert] + later[expert];
    if (writes_groups) write_groups(call, expert, place, count, group);
    earlier[expert] += place, place += count, group += ceil_div(count, call.group_rows);
  }
  if (writes_groups && threadIdx.x == 0) call.counters[kGroupsInUse] = sums.all.y;
  for (int group = sums.all.y + threadIdx.x; writes_groups && group < call.group_count; group += blockDim.x)
    call.groups[group] = {};
  __syncthreads();

  own.for_each([&](int pair, int expert) {
    const int place = call.places[pair] = expert == kNone ? kNone : atomicAdd(&earlier[expert], 1);
    if (place != kNone) call.sorted[place] = unsigned(pair) / call.top_k;
  });
}

}  // namespace
}  // namespace gemcut::experts

int gemcut_experts_sort(gemcut_queue queue, const gemcut_experts* call) {
  using namespace gemcut;
  using namespace gemcut::experts;
  if (!is_valid_for_groups(*call)) return GEMCUT_BAD_ARGUMENT;
  const int wanted = ceil_div(call->tokens * call->top_k, kOwnPairs);  // fewer warps meet sooner
  const int threads = std::min(ceil_div(std::max(wanted, call->experts), kWarp) * kWarp, kMostThreads);
  return Launcher(queue).run<sort_kernel>(ceil_div(wanted, threads), threads, 2 * call->experts * sizeof(int),
                                          1, *call);
}
