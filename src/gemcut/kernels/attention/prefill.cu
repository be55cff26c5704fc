// Prefill attention by mma.sync, for every head size and cache. prefill.cuh has the rest. Needs sm_80.
#include "../common/launch.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

#include "prefill.cuh"

namespace gemcut::attention {
namespace {

// Whatever the head size, a thread has at most 128 sums, and a block 96 KB of shared memory.
template <typename Rows>
struct WarpMath {
  using Cache = Rows;
  using T = typename Cache::Value;
  using Queries = attention::Rows<T, Cache::kDim, false>;
  static constexpr int kDim = Cache::kDim, kWarps = 4;
  static constexpr int kWarpTiles = kDim <= 128 ? 2 : 1;
  static constexpr int kWarpsAlongDim = kDim == 512 ? 2 : 1;
  static constexpr int kPages = at_most(4, 512 / kDim);
  static constexpr int kOwnSteps = kDim / 16 / kWarpsAlongDim;

  static GEMCUT_DEVICE void publish_copies() {}

  static GEMCUT_DEVICE void multiply_keys(float (&scores)[kWarpTiles][2 * kPages][4],
                                          const uint8_t (*queries)[Queries::kBytes], int first_tile,
                                          const uint8_t (*keys)[Cache::kBytes]) {
#pragma unroll
    for (int i = 0; i < kWarpTiles * kPages * 8; ++i)
      scores[i / (kPages * 8)][i / 4 % (2 * kPages)][i % 4] = 0;
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint4 q[kWarpTiles];
#pragma unroll
      for (int t = 0; t < kWarpTiles; ++t)
        q[t] = Queries::template square<false>(queries[first_tile + t], step, lane());
#pragma unroll
      for (int page = 0; page < kPages; ++page) {
        const uint4 k = Cache::template square<false>(keys[page], step, lane());
#pragma unroll
        for (int t = 0; t < kWarpTiles; ++t) {
          const uint4 a = {q[t].x, q[t].z, q[t].y, q[t].w};
          mma<T>(scores[t][2 * page], a, {k.x, k.y});
          mma<T>(scores[t][2 * page + 1], a, {k.z, k.w});
        }
      }
    }
  }

  static GEMCUT_DEVICE void multiply_values(float (&sums)[kWarpTiles][2 * kOwnSteps][4],
                                            const uint4 (&weights)[kWarpTiles][kPages],
                                            const uint8_t* values) {
#pragma unroll
    for (int page = 0; page < kPages; ++page) {
#pragma unroll
      for (int step = 0; step < kOwnSteps; ++step) {
        const uint4 v = Cache::template square<true>(values + page * Cache::kBytes, step, lane());
#pragma unroll
        for (int t = 0; t < kWarpTiles; ++t) {
          mma<T>(sums[t][2 * step], weights[t][page], {v.x, v.z});
          mma<T>(sums[t][2 * step + 1], weights[t][page], {v.y, v.w});
        }
      }
    }
  }

  static GEMCUT_DEVICE unsigned lane() { return threadIdx.x % kWarp; }
};

template <typename Math>
__global__ void __launch_bounds__(Math::kWarps* kWarp, 2)
    prefill_kernel(const __grid_constant__ gemcut_attention a) {
  extern __shared__ __align__(128) uint8_t shared[];
  Prefill<Math>(a, shared).run();
}

}  // namespace
}  // namespace gemcut::attention

int gemcut_prefill(gemcut_queue queue, const gemcut_attention* a) {
  using namespace gemcut;
  using namespace gemcut::attention;
  return launch(queue, *a, [&](const Launcher& launcher, auto tag) {
    using Math = WarpMath<typename decltype(tag)::Type>;
    return run_prefill<Math, prefill_kernel<Math>>(launcher, *a);
  });
}

#else

int gemcut_prefill(gemcut_queue, const gemcut_attention*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
