// A recurrent layer's gated RMS norm, in place. Gated DeltaNet gates after the norm, and Mamba before it.
// A thread takes eight outputs, and a team of threads one norm: part of a warp for a head, or up to a block.
#include "layer.cuh"

namespace gemcut::recurrent {
namespace {

constexpr int kLeastThreads = 256, kMostThreads = GEMCUT_MOST_NORM_WIDTH / 8;

// The sum over each run of `team` threads, a power of two, in every one of them.
GEMCUT_DEVICE float sum_over_team(float value, int team) {
  __shared__ float warp_sums[kMostThreads / kWarp];
  for (int distance = 1; distance < min(team, kWarp); distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  if (team <= kWarp) return value;
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  const int lane = threadIdx.x % kWarp, warps = team / kWarp;
  return sum_over_lanes<kWarp>(lane < warps ? warp_sums[threadIdx.x / team * warps + lane] : 0);
}

template <typename T>
__global__ void __launch_bounds__(kMostThreads)
    recurrent_norm_kernel(const __grid_constant__ gemcut_recurrence r, int team) {
  const int width = r.heads * r.value_size, shared_width = group_of(r) * r.value_size, row = blockIdx.x;
  const int own = threadIdx.x % team * 8, norm = (blockIdx.y * blockDim.x + threadIdx.x) / team;
  const bool exists = own < r.norm_width && norm * r.norm_width < width;
  const int column = exists ? norm * r.norm_width + own : 0;
  const float4* gains =
      reinterpret_cast<const float4*>(r.gains + (is_delta(r) ? column % r.value_size : column));
  float4 factors[2] = {gains[0], gains[1]}, values[2] = {};
  T* const out = static_cast<T*>(r.out) + int64_t(row) * width + column;
  const T* gates = element<T>(r.gates, row, column / shared_width, column % shared_width);
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (exists) {
    const Eight<T> raw(*reinterpret_cast<const uint4*>(out));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float4 gate = silu(load_four(gates + 4 * i));
      values[i] = {raw[4 * i], raw[4 * i + 1], raw[4 * i + 2], raw[4 * i + 3]};
      is_delta(r) ? factors[i] = factors[i] * gate : values[i] = values[i] * gate;
    }
  }
  const float squares = sum_over_team(dot(values[0], values[0]) + dot(values[1], values[1]), team);
  const float inverse = rsqrtf(__fdividef(squares, r.norm_width) + r.epsilon);
  const uint2 low = round_four<T>(values[0] * inverse * factors[0]),
              high = round_four<T>(values[1] * inverse * factors[1]);
  if (exists) *reinterpret_cast<uint4*>(out) = {low.x, low.y, high.x, high.y};
}

}  // namespace
}  // namespace gemcut::recurrent

int gemcut_recurrent_norm(gemcut_queue queue, const gemcut_recurrence* r) {
  using namespace gemcut;
  using namespace gemcut::recurrent;
  const int width = r->heads * r->value_size;
  if (r->norm_width < 8 || r->norm_width % 8 != 0 || r->norm_width > GEMCUT_MOST_NORM_WIDTH ||
      width % r->norm_width != 0) {
    return GEMCUT_BAD_ARGUMENT;
  }
  int team = 1;
  while (team * 8 < r->norm_width) team *= 2;
  const int threads = team > kLeastThreads ? team : kLeastThreads;
  return launch(queue, *r, [&](const Launcher& launcher, auto tag) {
    const dim3 grid(r->rows, ceil_div(width / r->norm_width, threads / team));
    return launcher.run<recurrent_norm_kernel<typename decltype(tag)::Type>>(grid, threads, 0, 1, *r, team);
  });
}
