// Dequantisation of one tile, read straight from global memory, for kernels that want plain 16-bit weights.
#pragma once

#include "tile.cuh"

namespace gemcut {

// Calls take(step, fragment) with this lane's weights, every scale rounded in. The tile has `columns` inputs;
// past those of a half tile, the fragments repeat its codes.
template <typename Format, typename Take>
GEMCUT_DEVICE void expand_tile(const gemcut_weight& weight, int strip, int tile, int columns, Take take) {
  using Values = Pair<typename Format::Value>;
  const int lane = threadIdx.x % kWarp;
  const int64_t strip_bytes = int64_t(weight.k) * (Format::kTileBytes / kTile);
  const uint8_t* codes = weight.codes + strip * strip_bytes + tile * Format::kTileBytes;
  const uint8_t* record =
      weight.scales + int64_t(strip) * weight.strip_scale_bytes + tile * weight.record_bytes;
  const Format format(weight, {{codes, columns >= kTile ? codes + Format::kTileBytes / 2 : codes}, record},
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
    auto times = [](uint32_t pair, float factor) {
      const float2 values = Values::widen(pair);
      return Values::round(values.x * factor, values.y * factor);
    };
    const uint4 a = format.fragment(step);
    take(step, uint4{times(a.x, scale.x), times(a.y, scale.y), times(a.z, scale.x), times(a.w, scale.y)});
  }
}

}  // namespace gemcut
