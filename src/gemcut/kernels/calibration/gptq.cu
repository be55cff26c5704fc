// GPTQ's inner loop over a block of inputs. Outputs are independent, so a thread takes one: it keeps its
// shifts in registers, and each input's error goes to the later ones by the block's triangle of feedback,
// which lies in shared memory. Outputs are the last axis, so every access to global memory is coalesced.
#include "../common/launch.cuh"
#include "calibration.h"

namespace gemcut::calibration {
namespace {

constexpr int kInputs = GEMCUT_MOST_SWEPT_INPUTS;
constexpr int kThreads = kInputs;  // one for each column of the triangle, and many blocks for few outputs

// E2M1's values, doubled: they are spaced by 1 up to 4, by 2 up to 8, and by 4 up to 12.
__device__ float nearest_e2m1(float scaled) {
  scaled = fminf(fmaxf(scaled, -12.f), 12.f);
  const float size = fabsf(scaled);
  return size < 4 ? rintf(scaled) : size < 8 ? 2 * rintf(scaled / 2) : 4 * rintf(scaled / 4);
}

__global__ void __launch_bounds__(kThreads) round_block_kernel(gemcut_sweep sweep, int first, int inputs) {
  __shared__ __align__(16) float feedback[kInputs][kInputs];
  __shared__ int groups[kInputs];
  const int64_t row = int64_t(blockIdx.y) * sweep.k + first;
  const int column = threadIdx.x;
  for (int j = 0; j < kInputs; ++j) {
    feedback[j][column] =
        j < column && column < inputs ? sweep.feedback[(row + j) * sweep.k + first + column] : 0;
  }
  groups[column] = column < inputs ? sweep.groups[row + column] : 0;
  __syncthreads();
  const int output = blockIdx.x * kThreads + threadIdx.x;
  if (output >= sweep.n) return;

  float* errors = sweep.errors + row * sweep.n + output;
  float* levels = sweep.levels + row * sweep.n + output;
  const int64_t first_group = int64_t(blockIdx.y) * sweep.group_count;
  float weights[kInputs], shifts[kInputs];
#pragma unroll
  for (int j = 0; j < kInputs; ++j) {
    weights[j] = j < inputs ? errors[int64_t(j) * sweep.n] : 0;
    shifts[j] = j < inputs ? levels[int64_t(j) * sweep.n] : 0;
  }
#pragma unroll
  for (int j = 0; j < kInputs; ++j) {
    const int64_t at = (first_group + groups[j]) * sweep.n + output;
    const float step = __ldg(sweep.steps + at), scaled = (weights[j] + shifts[j]) / step;
    const float lowest = sweep.lowest ? __ldg(sweep.lowest + at) : 0;
    const float level =
        sweep.lowest ? fminf(fmaxf(rintf(scaled), lowest), lowest + 15) : nearest_e2m1(scaled);
    const float error = weights[j] - level * step;
    if (j < inputs) {
      errors[int64_t(j) * sweep.n] = error;
      levels[int64_t(j) * sweep.n] = level;
    }
#pragma unroll
    for (int later = j + 1; later < kInputs; ++later) shifts[later] += error * feedback[j][later];
  }
}

}  // namespace
}  // namespace gemcut::calibration

int gemcut_round_block(gemcut_queue queue, const gemcut_sweep* sweep, int first, int end) {
  using namespace gemcut;
  using namespace gemcut::calibration;
  const bool has_buffers = sweep->errors && sweep->levels && sweep->feedback && sweep->groups && sweep->steps;
  if (!has_buffers || sweep->count < 1 || sweep->count > GEMCUT_MOST_SWEPT_MATRICES || sweep->n < 1 ||
      first < 0 || end <= first || end > sweep->k || end - first > kInputs) {
    return GEMCUT_BAD_ARGUMENT;
  }
  queue.overlap = 0;  // all that it reads comes from the kernel before it
  const dim3 grid(ceil_div(sweep->n, kThreads), sweep->count);
  return Launcher(queue).run<round_block_kernel>(grid, kThreads, 0, 1, *sweep, first, end - first);
}
