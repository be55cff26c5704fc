// The first launch of latent attention. A block takes one token: a warp norms the queries' latent, one norms
// the cache's, and two rotate its key. Needs sm_80.
#include "../common/launch.cuh"
#include "latent.h"

#ifndef GEMCUT_NO_WARP_BF16_MMA

#include "entry.cuh"

namespace gemcut::latent {
namespace {

constexpr int kThreads = 2 * kWarp + kRotary;

// By one warp: the RMS norm of `size` values, followed by zeros up to `padded`.
template <typename T>
GEMCUT_DEVICE void normalize(const T* from, const float* gain, float epsilon, int size, int padded, T* to) {
  const int first = threadIdx.x % kWarp * 8;
  float squares = 0;
#pragma unroll 4
  for (int at = first; at < size; at += 8 * kWarp) {
#pragma unroll
    for (float value : Eight<T>(*reinterpret_cast<const uint4*>(from + at)).values) squares += value * value;
  }
  const float inverse = rsqrtf(__fdividef(sum_over_lanes<kWarp>(squares), size) + epsilon);
  for (int at = first; at < padded; at += 8 * kWarp) {
    uint4 words = {};
    if (at < size) {
      const Eight<T> x(*reinterpret_cast<const uint4*>(from + at));
      words = Eight<T>::rounded([&](int i) { return x[i] * inverse * gain[at + i]; });
    }
    *reinterpret_cast<uint4*>(to + at) = words;
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    latent_append_kernel(const __grid_constant__ gemcut_latent_attention a) {
  const gemcut_span span = a.spans[blockIdx.y];
  if (int(blockIdx.x) >= span.tokens) return wait_for_previous_kernel();
  const int row = span.first + blockIdx.x, token = span.cached + blockIdx.x, position = a.positions[row];
  T* entry = static_cast<T*>(*a.pages) +
             (int64_t(a.tables[span.table + token / kPage]) * kPage + token % kPage) * kEntry;
  const T* queries =
      static_cast<const T*>(a.compressed) + int64_t(row) * (a.query_rank + a.latent_size + a.rotary_size);
  const T* latent = queries + a.query_rank;
  const int dimension = threadIdx.x % kRotary;
  const Turn turn(a, dimension, position);
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (threadIdx.x >= 2 * kWarp) {
    entry[kLatent + dimension] = T(turn(a, dimension, latent + a.latent_size));
  } else if (threadIdx.x >= kWarp) {
    normalize(latent, a.latent_gain, a.latent_epsilon, a.latent_size, kLatent, entry);
  } else if (a.normed_queries != nullptr) {
    T* to = static_cast<T*>(a.normed_queries) + int64_t(row) * a.query_rank;
    normalize(queries, a.query_gain, a.query_epsilon, a.query_rank, a.query_rank, to);
  }
}

}  // namespace
}  // namespace gemcut::latent

int gemcut_latent_append(gemcut_queue queue, const gemcut_latent_attention* a) {
  using namespace gemcut;
  using namespace gemcut::latent;
  return launch(queue, *a, [&](const Launcher& launcher, auto tag) {
    const dim3 grid(a->span_tokens, a->span_count);
    return launcher.run<latent_append_kernel<typename decltype(tag)::Type>>(grid, kThreads, 0, 1, *a);
  });
}

#else

int gemcut_latent_append(gemcut_queue, const gemcut_latent_attention*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
