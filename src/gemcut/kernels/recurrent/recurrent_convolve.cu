// The first launch of a recurrent layer's prefill: the causal convolution, its SiLU, and the queries' and
// keys' lengths. A block takes one chunk of one query, key or value head, and a warp eight of its tokens.
#include "layer.cuh"

namespace gemcut::recurrent {
namespace {

constexpr int kWarps = 8, kTokens = kChunk / kWarps;

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarp)
    recurrent_convolve_kernel(const __grid_constant__ gemcut_recurrence r) {
  const gemcut_chunk chunk = r.chunks[blockIdx.x];
  const gemcut_run run = r.runs[chunk.run];
  const Role role = Role(min(int(blockIdx.y) / r.key_heads, int(kValue)));
  const int index = blockIdx.y - role * r.key_heads;
  const Channels<T> channels(r, run, role, role == kValue ? index : index * group_of(r));
  const Filter filter(r, channels);
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int skipped = threadIdx.x / kWarp * kTokens, count = chunk.tokens - skipped;
  if (count <= 0) return;
  const int first = chunk.first + skipped;
  float4 inputs[kTaps - 1 + kTokens];  // all asked for before the first is used
#pragma unroll
  for (int i = 1 - kTaps; i < 0; ++i) inputs[kTaps - 1 + i] = channels.input(first - run.first + i);
#pragma unroll
  for (int i = 0; i < kTokens; ++i)
    inputs[kTaps - 1 + i] = channels.own_input(first - run.first + min(i, count - 1));

  T* to = static_cast<T*>(r.convolved) + int64_t(first) * channels_of(r) + channels.channel();
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const float4 convolved = filter(inputs + i);
    const uint2 words = round_four<T>(convolved * length_factor(r, role, convolved));
    if (i < count && channels.exists()) *reinterpret_cast<uint2*>(to + i * channels_of(r)) = words;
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
