// The first launch of a recurrent layer's prefill: the causal convolution, its SiLU, and the queries' and
// keys' lengths. A block takes one chunk of one query, key or value head, and a warp eight of its tokens.
// Needs sm_80.
#include "layer.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

#include "chunk.cuh"

namespace gemcut::recurrent {
namespace {

constexpr int kTokens = 8, kWarps = kChunk / kTokens;

// A lane's four channels of the tokens from the run's `first` on. Those from `count` on become zero.
template <typename T>
GEMCUT_DEVICE void convolve(const Channels<T>& channels, const Filter& filter, int first, int count,
                            float4 (&results)[kTokens]) {
  float4 inputs[kTaps - 1 + kTokens];  // all asked for before the first is used
#pragma unroll
  for (int i = 0; i < kTaps - 1 + kTokens; ++i)
    inputs[i] = channels.own_input(max(first + min(i + 1 - kTaps, count - 1), 0));
  if (first < kTaps - 1) {
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) inputs[i] = channels.input(first + i + 1 - kTaps);
  }
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const float4 result = filter(inputs + i);
    results[i] = i < count ? result : float4{};
  }
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarp, 3)
    recurrent_convolve_kernel(const __grid_constant__ gemcut_recurrence r) {
  const gemcut_chunk chunk = r.chunks[blockIdx.x];
  const gemcut_run run = r.runs[chunk.run];
  const Role role = Role(min(int(blockIdx.y) / r.key_heads, int(kValue)));
  const int head = blockIdx.y - role * r.key_heads, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const Channels<T> channels(r, run, role, role == kValue ? head : head * group_of(r));
  const Filter filter(r, channels);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (chunk.tokens == 0) return;

  float4 results[kTokens] = {};
  if (const int count = chunk.tokens - warp * kTokens; count > 0)
    convolve(channels, filter, chunk.first - run.first + warp * kTokens, count, results);

  if (role != kValue) {
    if (is_delta(r)) {
#pragma unroll
      for (float4& result : results) result = result * length_factor(r, role, result);
    }
    Vectors<T>& vectors = Vectors<T>::of(r, blockIdx.x, head)[role];
#pragma unroll
    for (int i = 0; i < kTokens; ++i)
      reinterpret_cast<uint2*>(vectors.rows[warp * kTokens + i])[lane] = round_four<T>(results[i]);
  } else if (const int part = 4 * lane / Values::kColumns; part * Values::kColumns < r.value_size) {
    uint2 words[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) words[i] = round_four<T>(results[i]);
    uint4* to = reinterpret_cast<uint4*>(
        Values::of(r, blockIdx.x, head)[part].pairs[warp][4 * lane % Values::kColumns / 2]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint2* four = words + 4 * i;
      to[i] = {four[0].x, four[1].x, four[2].x, four[3].x},
      to[2 + i] = {four[0].y, four[1].y, four[2].y, four[3].y};
    }
  }
}

}  // namespace
}  // namespace gemcut::recurrent

int gemcut_recurrent_convolve(gemcut_queue queue, const gemcut_recurrence* r) {
  using namespace gemcut;
  using namespace gemcut::recurrent;
  if (r->chunk_count < 1) return GEMCUT_BAD_ARGUMENT;
  return launch(queue, *r, [&](const Launcher& launcher, auto tag) {
    const dim3 grid(r->chunk_count, 2 * r->key_heads + r->heads);
    return launcher.run<recurrent_convolve_kernel<typename decltype(tag)::Type>>(grid, kWarps * kWarp, 0, 1,
                                                                                 *r);
  });
}

#else

int gemcut_recurrent_convolve(gemcut_queue, const gemcut_recurrence*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
