// Expands strips of a packed weight to a row-major 16-bit matrix, for a dense GEMM to use.
// A warp takes one tile, and reorders it in shared memory so that its stores are coalesced.
#include "../formats/all.cuh"
#include "../formats/expanded.cuh"

namespace gemcut {
namespace {

constexpr int kWarps = 4;

template <typename Format>
__global__ void __launch_bounds__(kWarps* kWarp)
    dequantize_kernel(const gemcut_weight weight, int first_strip, uint4* out) {
  __shared__ __align__(16) uint32_t staged[kWarps][kStrip][kTile / 2 + 4];  // + 4 spreads rows over banks

  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int strip = first_strip + blockIdx.x, tile = blockIdx.y * kWarps + warp;
  const int columns = min(kTile, weight.k - tile * kTile);
  wait_for_previous_kernel();
  if (columns <= 0) return;

  expand_tile<Format>(weight, strip, tile, columns, [&](int step, const uint4& fragment) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      staged[warp][lane / 4 + i % 2 * 8][step * 8 + i / 2 * 4 + lane % 4] = word(fragment, i);
  });
  __syncwarp();

  const int chunk = lane % 16;  // of 8 values
  if (chunk * 8 >= columns) return;
#pragma unroll
  for (int i = 0; i < kStrip / 2; ++i) {
    const int row = 2 * i + lane / 16;
    out[(int64_t(blockIdx.x) * kStrip + row) * (weight.k / 8) + tile * (kTile / 8) + chunk] =
        reinterpret_cast<const uint4*>(staged[warp][row])[chunk];
  }
}

}  // namespace
}  // namespace gemcut

int gemcut_dequantize(gemcut_queue queue, const gemcut_weight* weight, int first_strip, int strips, int type,
                      void* out) {
  using namespace gemcut;
  if (first_strip < 0 || strips < 1 || first_strip + strips > ceil_div(weight->n, kStrip)) {
    return GEMCUT_BAD_ARGUMENT;
  }
  return with_format(*weight, type, [&](auto tag) {
    const dim3 grid(strips, ceil_div(weight->k, kWarps * kTile));
    return Launcher(queue).run<dequantize_kernel<typename decltype(tag)::Type>>(
        grid, kWarps * kWarp, 0, 1, *weight, first_strip, static_cast<uint4*>(out));
  });
}
