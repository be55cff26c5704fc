// The choice of a tiling: a pure function of shape, rows and device.
#pragma once

#include "geometry.cuh"

namespace gemcut::hopper {

inline float estimate_us(const gemcut_tiling& t, const Geometry& g, const Device& device) {
  const int blocks = t.clusters * t.split * t.pair, rounds = ceil_div(g.patches(), t.clusters);
  const float tensor =
      std::max(t.tokens, 40) * t.outputs / (g.part.w8a8 ? 32.f : 16.f) * (t.groups == 1 ? 1.6f : 1);
  const float loads = (g.x_load_bytes / t.pair + g.weight_load_bytes) * std::max(blocks, 80) / 3700.f;
  return (rounds * (ceil_div(g.slices, t.split) * std::max(tensor * g.part.depth() / kTile, loads) + 700) +
          (t.split > 1) * 1500) /
         1750;
}

inline gemcut_tiling choose_tiling(const gemcut_matmul& call, bool w8a8, const Device& device) {
  gemcut_tiling best{};
  float least = INFINITY;
  auto consider = [&](const Part& part) {
    if (call.invariant && !must_scale_late(call) && part.tokens <= kMostTokensScaledLate) return;
    for (int groups = 1; groups <= part.most_groups(); ++groups) {
      for (int split = 1; split <= (call.invariant ? 1 : 4); ++split) {
        gemcut_tiling t{
            part.tokens * (w8a8 ? groups : 1), part.outputs * (w8a8 ? 1 : groups), groups, 1, split, 1};
        t.band = 4, t.lead = 8;
        const Geometry single(call, t, w8a8);
        if (single.streams && single.patches() > device.multiprocessors && t.tokens > 128) t.pair = 2;
        const Geometry g(call, t, w8a8);
        const int room =
            (split > 2 ? device.multiprocessors - 12 : device.multiprocessors) / (split * t.pair);
        if (split > 1 && g.patches() > room) break;
        t.clusters = g.streams ? std::min(room, g.patches()) : g.patches();
        t.stages = most_stages(t, call, w8a8, device.shared_bytes);
        if (!fits(t, call, w8a8, device)) continue;
        if (const float us = estimate_us(t, g, device); us < least) least = us, best = t;
      }
    }
  };
  if (w8a8) {
    for (const Part& part : kW8a8Parts) consider(part);
  } else {
    for (const Part& part : kWgmmaParts) consider(part);
  }
  return best;
}

}  // namespace gemcut::hopper
