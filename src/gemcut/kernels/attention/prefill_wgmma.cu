// Prefill attention by wgmma on Hopper, for a 16-bit cache and heads of up to 256. prefill.cuh has the rest.
//
// A block has two warpgroups of 64 rows, and reads queries, keys and values straight from shared memory. With
// heads of up to 128 two blocks share an SM, so that one's softmax runs beside the other's products.
#include "../common/launch.cuh"

#ifndef GEMCUT_NO_WGMMA

#include "../common/ptx_sm90.cuh"
#include "prefill.cuh"

namespace gemcut::attention {
namespace {

using namespace hopper;

template <typename Rows>
struct GroupMath {
  using Cache = Rows;
  using T = typename Cache::Value;
  static constexpr int kDim = Cache::kDim, kWarps = 8, kWarpTiles = 1, kWarpsAlongDim = 1, kPages = 4;

  static GEMCUT_DEVICE void publish_copies() { publish_shared(); }

  static GEMCUT_DEVICE void multiply_keys(float (&scores)[1][2 * kPages][4],
                                          const uint8_t (*queries)[Cache::kBytes], int first_tile,
                                          const uint8_t (*keys)[Cache::kBytes]) {
    auto& flat = reinterpret_cast<float (&)[8 * kPages]>(scores);
    // `pin` tells the compiler that a warp agrees, so that the descriptor can stay in uniform registers.
    const Operand q = operand(queries[pin(first_tile / 4 * 4)]), k = operand(keys);
    begin_wgmmas();
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      const unsigned at = step / 4 * 1024 + step % 4 * 32;
      wgmma_shared<T>(flat, q.after(at), k.after(at), step > 0);
    }
    finish(flat);
  }

  static GEMCUT_DEVICE void multiply_values(float (&sums)[1][kDim / 8][4], uint4 (&weights)[1][kPages],
                                            const uint8_t* values) {
    auto& flat = reinterpret_cast<float (&)[kDim / 2]>(sums);
    hold(flat);
#pragma unroll
    for (uint4& page : weights[0]) hold(page);
    begin_wgmmas();
#pragma unroll
    for (int page = 0; page < kPages; ++page)
      wgmma_untransposed<T>(flat, weights[0][page], operand(values).after(page * Cache::kBytes));
    finish(flat);
  }

 private:
  static GEMCUT_DEVICE Operand operand(const void* rows) {
    return Operand::swizzled(rows, 8 * Cache::kRowBytes);
  }

  template <int kCount>
  static GEMCUT_DEVICE void finish(float (&results)[kCount]) {
    commit_wgmmas();
    wait_for_wgmmas<0>();
    hold(results);
  }
};

template <typename Math>
__global__ void __launch_bounds__(Math::kWarps* kWarp, Math::kDim <= 128 ? 2 : 1)
    prefill_wgmma_kernel(const __grid_constant__ gemcut_attention a) {
  extern __shared__ __align__(1024) uint8_t shared[];  // the swizzle follows the address
  Prefill<Math>(a, shared).run();
}

}  // namespace
}  // namespace gemcut::attention

int gemcut_prefill_wgmma(gemcut_queue queue, const gemcut_attention* a) {
  using namespace gemcut;
  using namespace gemcut::attention;
  return launch(queue, *a, [&](const Launcher& launcher, auto tag) -> int {
    using Cache = typename decltype(tag)::Type;
    if constexpr (Cache::kIsFp8 || Cache::kDim > 256) {
      return GEMCUT_BAD_ARGUMENT;
    } else {
      if (launcher.device().code != 90) return GEMCUT_UNSUPPORTED_DEVICE;
      return run_prefill<GroupMath<Cache>, prefill_wgmma_kernel<GroupMath<Cache>>>(launcher, *a);
    }
  });
}

#else

int gemcut_prefill_wgmma(gemcut_queue, const gemcut_attention*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
