// All that lies between two parts of a block whose results have norms of their own, as in Gemma and OLMo.
// A block takes one row and keeps it in registers, eight values to a thread, so it is read only once.
#include <algorithm>

#include "../common/launch.cuh"
#include "elementwise.h"

namespace gemcut {
namespace {

constexpr int kMostThreads = GEMCUT_MOST_JUNCTION_WIDTH / 8;
constexpr int kMostStagedRows = 16, kMostStagedBytes = 64 * 1024;

// This thread's part of a row. Past the row's end it is zero.
struct Values {
  float at[8] = {};

  template <typename T>
  static GEMCUT_DEVICE Values widened(const uint4& words) {
    const Eight<T> eight(words);
    Values values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] = eight[i];
    return values;
  }

  template <typename T>
  GEMCUT_DEVICE uint4 rounded() const {
    return Eight<T>::rounded([&](int i) { return at[i]; });
  }

  template <typename Function>
  GEMCUT_DEVICE Values map(Function function) const {
    Values result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result.at[i] = function(i);
    return result;
  }

  GEMCUT_DEVICE Values operator+(const Values& other) const {
    return map([&](int i) { return at[i] + other.at[i]; });
  }
  GEMCUT_DEVICE Values operator*(const Values& other) const {
    return map([&](int i) { return at[i] * other.at[i]; });
  }
  GEMCUT_DEVICE Values operator*(float factor) const {
    return map([&](int i) { return at[i] * factor; });
  }

  // Of the whole row. Each call has `warp_sums` to itself, and so needs only one barrier.
  GEMCUT_DEVICE float mean_square(float (&warp_sums)[kWarp], int width) const {
    float own = 0;
#pragma unroll
    for (float value : at) own += value * value;
    own = sum_over_lanes<kWarp>(own);
    const int lane = threadIdx.x % kWarp;
    if (lane == 0) warp_sums[threadIdx.x / kWarp] = own;
    __syncthreads();
    return __fdividef(sum_over_lanes<kWarp>(lane * kWarp < blockDim.x ? warp_sums[lane] : 0), width);
  }
};

// The norms in the order of their use: the addends', `through`, and the branches'.
constexpr int kThrough = GEMCUT_MOST_ADDENDS, kFirstBranch = kThrough + 1;
constexpr int kNorms = kFirstBranch + GEMCUT_MOST_BRANCHES;

__host__ __device__ inline const gemcut_norm& norm_of(const gemcut_junction& j, int i) {
  return i < kThrough ? j.addends[i].norm : i == kThrough ? j.through : j.branches[i - kFirstBranch].norm;
}

// This thread's gains. A few rows are bound by latency, so with kStaged the gains go to shared memory while
// the previous kernel still runs. They are taken in the norms' order.
template <bool kStaged>
class Gains {
 public:
  GEMCUT_DEVICE Gains(const gemcut_junction& j, float4* staged, bool exists)
      : j_(j), next_(staged + threadIdx.x), exists_(exists) {
    if constexpr (kStaged) {
      float4* to = next_;
#pragma unroll
      for (int i = 0; i < kNorms; ++i) {
        if (norm_of(j, i).gain == nullptr) continue;
        const Values gains = load(i);
        to[0] = {gains.at[0], gains.at[1], gains.at[2], gains.at[3]};
        to[blockDim.x] = {gains.at[4], gains.at[5], gains.at[6], gains.at[7]};
        to += 2 * blockDim.x;
      }
    }
  }

  GEMCUT_DEVICE Values take(int i) {
    if constexpr (!kStaged) return load(i);
    next_ += 2 * blockDim.x;
    return joined(*(next_ - 2 * blockDim.x), *(next_ - blockDim.x));
  }

 private:
  static GEMCUT_DEVICE Values joined(const float4& low, const float4& high) {
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  GEMCUT_DEVICE Values load(int i) const {
    const float4* from = reinterpret_cast<const float4*>(norm_of(j_, i).gain) + 2 * threadIdx.x;
    return exists_ ? joined(from[0], from[1]) * *norm_of(j_, i).factor : Values{};
  }

  const gemcut_junction& j_;
  float4* next_;
  const bool exists_;
};

// With at most 56 registers a thread, a row of 4,096 starts beside a block of the decode kernel.
template <typename T, bool kStaged>
__global__ void __launch_bounds__(kMostThreads) junction_kernel(const __grid_constant__ gemcut_junction j) {
  extern __shared__ float4 staged[];
  __shared__ float warp_sums[kFirstBranch + 1][kWarp];
  const int column = 8 * threadIdx.x;
  const bool exists = column < j.width;
  const int64_t place = int64_t(blockIdx.x) * j.stride + column;
  uint4* const residual = reinterpret_cast<uint4*>(static_cast<T*>(j.residual) + place);
  let_next_kernel_start();  // so that the next matmul reads its weights meanwhile
  const float factor = j.factor != nullptr ? *j.factor : 1;
  Gains<kStaged> gains(j, staged, exists);
  wait_for_previous_kernel();

  const uint4 old = exists ? *residual : uint4{};
  uint4 addends[GEMCUT_MOST_ADDENDS] = {};
#pragma unroll
  for (int i = 0; i < GEMCUT_MOST_ADDENDS; ++i) {
    const T* values = static_cast<const T*>(j.addends[i].values);
    if (exists && values)
      addends[i] = *reinterpret_cast<const uint4*>(values + int64_t(blockIdx.x) * j.width + column);
  }
  auto normalized = [&](const Values& x, int i) {
    if (norm_of(j, i).gain == nullptr) return x;
    const Values own = gains.take(i);
    return x * rsqrtf(x.mean_square(warp_sums[i], j.width) + norm_of(j, i).epsilon) * own;
  };
  Values sum;
#pragma unroll
  for (int i = 0; i < GEMCUT_MOST_ADDENDS; ++i) sum = sum + normalized(Values::widened<T>(addends[i]), i);
  sum = normalized(sum, kThrough);
  Values row = Values::widened<T>(old);
  if (j.addends[0].values != nullptr) {
    row = (row + sum) * factor;
    if (exists) *residual = row.rounded<T>();
  }

  if (j.branches[0].out == nullptr) return;
  const float mean = row.mean_square(warp_sums[kFirstBranch], j.width);
#pragma unroll
  for (int i = 0; i < GEMCUT_MOST_BRANCHES; ++i) {
    const gemcut_branch& branch = j.branches[i];
    if (branch.out == nullptr || !exists) continue;
    const Values out =
        row * (rsqrtf(mean + branch.norm.epsilon) * branch.scale) * gains.take(kFirstBranch + i);
    *reinterpret_cast<uint4*>(static_cast<T*>(branch.out) + place) = out.rounded<T>();
  }
}

}  // namespace
}  // namespace gemcut

int gemcut_join(gemcut_queue queue, const gemcut_junction* j) {
  using namespace gemcut;
  if (j->rows < 1 || j->width < 8 || j->width > GEMCUT_MOST_JUNCTION_WIDTH || j->width % 8 != 0 ||
      j->stride % 8 != 0 || uintptr_t(j->residual) % 16 != 0) {
    return GEMCUT_BAD_ARGUMENT;
  }
  const int threads = ceil_div(j->width, 8 * kWarp) * kWarp;
  int bytes = 0;
  for (int i = 0; i < kNorms; ++i) bytes += norm_of(*j, i).gain ? threads * sizeof(Values) : 0;
  return with_type(j->type, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const Launcher launcher(queue);
    return j->rows <= kMostStagedRows &&
                   bytes <= std::min(kMostStagedBytes, launcher.device().shared_bytes - 1024)
               ? launcher.run<junction_kernel<T, true>>(j->rows, threads, bytes, 1, *j)
               : launcher.run<junction_kernel<T, false>>(j->rows, threads, 0, 1, *j);
  });
}
