// All that lies between two parts of a block whose results have norms of their own, as in Gemma and OLMo.
// A block takes one row and keeps it in registers, eight values to a thread, so it is read only once.
#include "../common/launch.cuh"
#include "elementwise.h"

namespace gemcut {
namespace {

constexpr int kMostThreads = GEMCUT_MOST_JUNCTION_WIDTH / 8;

// This thread's part of a row. Past the row's end it is zero.
struct Values {
  float at[8] = {};

  template <typename T>
  static GEMCUT_DEVICE Values load(const T* from, bool exists) {
    const Eight<T> eight(exists ? *reinterpret_cast<const uint4*>(from) : uint4{});
    Values values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] = eight[i];
    return values;
  }

  static GEMCUT_DEVICE Values gains(const gemcut_norm& norm, bool exists) {
    if (!exists || norm.gain == nullptr) return {};
    const float4* from = reinterpret_cast<const float4*>(norm.gain) + 2 * threadIdx.x;
    const float4 low = from[0], high = from[1];
    return Values{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}} * *norm.factor;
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

template <typename T>
__global__ void __launch_bounds__(kMostThreads) junction_kernel(const __grid_constant__ gemcut_junction j) {
  __shared__ float warp_sums[GEMCUT_MOST_ADDENDS + 2][kWarp];
  const int column = 8 * threadIdx.x;
  const bool exists = column < j.width;
  const int64_t place = int64_t(blockIdx.x) * j.stride + column;
  T* const residual = static_cast<T*>(j.residual) + place;
  // The gains that every block has are read while the previous kernel still runs.
  const Values through = Values::gains(j.through, exists), first = Values::gains(j.branches[0].norm, exists);
  const float factor = j.factor != nullptr ? *j.factor : 1;
  let_next_kernel_start();  // so that the next matmul reads its weights meanwhile
  wait_for_previous_kernel();

  Values row = Values::load(residual, exists);
  if (j.addends[0].values != nullptr) {
    Values sum;
#pragma unroll
    for (int i = 0; i < GEMCUT_MOST_ADDENDS; ++i) {
      const gemcut_addend& addend = j.addends[i];
      if (addend.values == nullptr) continue;
      Values x =
          Values::load(static_cast<const T*>(addend.values) + int64_t(blockIdx.x) * j.width + column, exists);
      if (addend.norm.gain != nullptr) {
        const Values gains = Values::gains(addend.norm, exists);
        x = x * rsqrtf(x.mean_square(warp_sums[2 + i], j.width) + addend.norm.epsilon) * gains;
      }
      sum = sum + x;
    }
    if (j.through.gain != nullptr)
      sum = sum * rsqrtf(sum.mean_square(warp_sums[0], j.width) + j.through.epsilon) * through;
    row = (row + sum) * factor;
    if (exists) *reinterpret_cast<uint4*>(residual) = row.rounded<T>();
  }

  if (j.branches[0].out == nullptr) return;
  const float mean = row.mean_square(warp_sums[1], j.width);
#pragma unroll
  for (int i = 0; i < GEMCUT_MOST_BRANCHES; ++i) {
    const gemcut_branch& branch = j.branches[i];
    if (branch.out == nullptr || !exists) continue;
    const Values out = row * (rsqrtf(mean + branch.norm.epsilon) * branch.scale) *
                       (i == 0 ? first : Values::gains(branch.norm, true));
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
  return with_type(j->type, [&](auto tag) {
    const int threads = ceil_div(j->width, 8 * kWarp) * kWarp;
    return Launcher(queue).run<junction_kernel<typename decltype(tag)::Type>>(j->rows, threads, 0, 1, *j);
  });
}
