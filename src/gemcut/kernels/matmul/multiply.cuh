// The inner loop of the kernels that use mma.sync: a strip's fragments times tiles of eight rows of x.
#pragma once

#include "../formats/tile.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

namespace gemcut {

// sums += the first kSteps steps of the tile, scales included. after(step) may replace that step's inputs.
template <typename Format, int kRowTiles, int kSteps, typename After>
GEMCUT_DEVICE void multiply_steps(float (&sums)[kRowTiles][4], const Format& tile,
                                  const uint2 (&inputs)[kRowTiles][kSteps], After after) {
  auto add_steps = [&](float (&to)[kRowTiles][4], int first, int count) {
#pragma unroll
    for (int step = first; step < first + count; ++step) {
      const uint4 fragment = tile.fragment(step);
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) mma<typename Format::Value>(to[r], fragment, inputs[r][step]);
      after(step);
    }
  };
  if constexpr (Format::kStepsPerScale == 0) {
    add_steps(sums, 0, kSteps);
  } else {
    constexpr int kRun = at_most(kSteps, Format::kStepsPerScale);
#pragma unroll
    for (int group = 0; group < kSteps / kRun; ++group) {
      const float2 scales = tile.scales(group);
      float unscaled[kRowTiles][4] = {};
      add_steps(unscaled, group * kRun, kRun);
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[r][i] = fmaf(unscaled[r][i], i < 2 ? scales.x : scales.y, sums[r][i]);
      }
    }
  }
}

template <typename Format, int kRowTiles, int kSteps>
GEMCUT_DEVICE void multiply_steps(float (&sums)[kRowTiles][4], const Format& tile,
                                  const uint2 (&inputs)[kRowTiles][kSteps]) {
  multiply_steps(sums, tile, inputs, [](int) {});
}

}  // namespace gemcut

#endif
