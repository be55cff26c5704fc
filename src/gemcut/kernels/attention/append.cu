// The first launch of prefill: norms and rotates the new tokens' queries in place, and writes their keys and
// values to the cache. A block takes one token, and its warps share the heads. Needs sm_80.
#include "../common/launch.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

#include "head.cuh"

namespace gemcut::attention {
namespace {

constexpr int kWarps = 4;

template <typename Cache>
__global__ void __launch_bounds__(kWarps* kWarp) append_kernel(const __grid_constant__ gemcut_attention a) {
  constexpr int kDim = Cache::kDim,
                kAtOnce = kDim <= 128 ? 4 : 1;  // heads whose loads are in flight
  __shared__ __align__(8) float scratch[kWarps][kDim];
  const int warp = threadIdx.x / kWarp, slot = a.slots[blockIdx.x],
            all_heads = a.heads + (a.borrows ? 0 : 2 * a.key_heads);
  void* const pages = *a.pages;
  const Token<Cache> token(a, blockIdx.x, scratch[warp]);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (slot < 0) return;

#pragma unroll 1
  for (int first = warp * kAtOnce; first < all_heads; first += kWarps * kAtOnce) {
    Head<kDim> heads[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) heads[i] = token.load(min(first + i, all_heads - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (const int head = first + i; head < a.heads) {
        token.prepare_query(heads[i]);
        heads[i].store(token.address(head), a.head_size);
      } else if (head < all_heads) {
        const bool is_value = head >= a.heads + a.key_heads;
        is_value ? token.prepare_value(heads[i]) : token.prepare_key(heads[i]);
        const int key_head = head - a.heads - is_value * a.key_heads;
        token.write(heads[i], Cache::page_of(pages, slot / kPage, key_head, a.key_heads),
                    is_value * kPage + slot % kPage);
      }
    }
  }
}

}  // namespace
}  // namespace gemcut::attention

int gemcut_append(gemcut_queue queue, const gemcut_attention* a) {
  using namespace gemcut;
  using namespace gemcut::attention;
  return launch(queue, *a, [&](const Launcher& launcher, auto tag) {
    return launcher.run<append_kernel<typename decltype(tag)::Type>>(a->rows, kWarps * kWarp, 0, 1, *a);
  });
}

#else

int gemcut_append(gemcut_queue, const gemcut_attention*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
