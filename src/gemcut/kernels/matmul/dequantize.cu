// Expands strips of a packed weight to a row-major 16-bit matrix, for a dense GEMM to use.
// A warp takes one tile, and turns it in shared memory so that it writes whole lines.
#include "../formats/all.cuh"

namespace gemcut {
namespace {

constexpr int kWarps = 4;

template <typename Format>
__global__ void __launch_bounds__(kWarps* kWarp)
    dequantize_kernel(const gemcut_weight weight, int first_strip, uint4* out) {
  using Values = Pair<typename Format::Value>;
  __shared__ __align__(16) uint32_t turned[kWarps][kStrip][kTile / 2 + 4];  // + 4 spreads rows over banks

  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int strip = first_strip + blockIdx.x, tile = blockIdx.y * kWarps + warp;
  const int columns = min(kTile, weight.k - tile * kTile);
  wait_for_previous_kernel();
  if (columns <= 0) return;

  const int64_t strip_bytes = int64_t(weight.k) * (Format::kTileBytes / kTile);
  const uint8_t* codes = weight.codes + strip * strip_bytes + tile * Format::kTileBytes;
  const uint8_t* record =
      weight.scales + int64_t(strip) * weight.strip_scale_bytes + tile * weight.record_bytes;
  const Format format(weight, {{codes, columns == kTile ? codes + Format::kTileBytes / 2 : codes}, record},
                      lane);
  const float2 last = {output_scale<Format>(weight, strip * kStrip + lane / 4),
                       output_scale<Format>(weight, strip * kStrip + lane / 4 + 8)};
#pragma unroll
  for (int step = 0; step < kTileSteps; ++step) {
    float2 scale = last;
    if constexpr (Format::kStepsPerScale != 0) {
      const float2 own = format.scales(step / Format::kStepsPerScale);
      scale = {own.x * last.x, own.y * last.y};
    }
    const uint4 fragment = format.fragment(step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 values = Values::widen(word(fragment, i));
      const float factor = i % 2 ? scale.y : scale.x;
      turned[warp][lane / 4 + i % 2 * 8][step * 8 + i / 2 * 4 + lane % 4] =
          Values::round(values.x * factor, values.y * factor);
    }
  }
  __syncwarp();

  const int chunk = lane % 16;  // of 8 values
  if (chunk * 8 >= columns) return;
#pragma unroll
  for (int i = 0; i < kStrip / 2; ++i) {
    const int row = 2 * i + lane / 16;
    out[(int64_t(blockIdx.x) * kStrip + row) * (weight.k / 8) + tile * (kTile / 8) + chunk] =
        reinterpret_cast<const uint4*>(turned[warp][row])[chunk];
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
