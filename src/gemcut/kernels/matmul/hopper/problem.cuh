// A call as a Hopper kernel gets it, with a tensor map for each buffer, and its launch.
#pragma once

#include <iterator>
#include <utility>

#include "../../common/tensor_map.cuh"
#include "tiling.cuh"

namespace gemcut::hopper {

// What falls to one block of a cluster.
struct Share {
  int first_slice, end_slice;
  int inbox_bytes;  // that other blocks send it
};

struct Problem {
  CUtensorMap x, x_scales, codes, records, y;
  gemcut_matmul call;  // with its tiling filled in
  Geometry geometry;
  void* y_values;
  bool x_in_one;  // a slice's two halves are one box, which needs rows of whole halves
  Share shares[kMaxSplit];
};

inline bool encode_maps(Problem& p, const void* x, const float* x_scales) {
  const gemcut_weight& weight = p.call.weight;
  const gemcut_tiling& t = p.call.tiling;
  const Geometry& g = p.geometry;
  const int64_t m = p.call.m, strip_bytes = code_bytes(weight.format, int64_t(weight.k) * kStrip);
  auto strips = [&](int64_t bytes) { return Axis{ceil_div(weight.n, kStrip), t.outputs / kStrip, bytes}; };
  auto tokens = [&](int64_t bytes) { return Axis{m, g.box_tokens, bytes}; };

  bool done = encode(p.records, weight.scales, 4, false, {weight.strip_scale_bytes / 4, g.record_pitch / 4},
                     strips(weight.strip_scale_bytes));
  if (g.part.x_is_a()) {
    // A strip's steps are pulled apart, so that the cores of each 16 inputs land evenly spaced.
    constexpr int kStepBytes = kStrip * 16;
    done &= encode(p.codes, weight.codes, 8, false, {kStepBytes / 8, kStepBytes / 8}, strips(strip_bytes),
                   {weight.k / 16, kTileSteps, kStepBytes});
  } else {
    const int slice_bytes = (g.records - g.codes) / (t.outputs / kStrip);
    done &= encode(p.codes, weight.codes, 8, false, {strip_bytes / 8, slice_bytes / 8}, strips(strip_bytes));
  }
  if (g.part.x_is_fp8()) {
    const int64_t columns = g.slices * kTile, padded_m = (m + 3) / 4 * 4;
    done &= encode(p.x, x, 1, true, {columns, kTile}, tokens(columns));
    done &= encode(p.x_scales, x_scales, 4, false, {m, t.tokens}, {g.slices, 1, padded_m * 4});
  } else {
    const int columns = p.call.x_columns, half = kTile / 2;
    const Axis rows = tokens(2 * (m == 1 ? columns : p.call.x_stride));
    done &= p.x_in_one ? encode(p.x, x, 2, true, {half, half}, rows, {columns / half, 2, kSwizzleBytes})
                       : encode(p.x, x, 2, true, {columns, half}, rows);
  }
  return done && (!g.streams || encode(p.y, p.y_values, 2, true, {weight.n, g.part.box_outputs()},
                                       {m, g.part.tokens, 2 * int64_t(weight.n)}));
}

// Calls body(std::integral_constant<int, i>()) for the index i of `part` in kParts.
template <const auto& kParts, int kIndex = 0, typename Body>
int with_part(const Part& part, Body body) {
  if constexpr (kIndex == int(std::size(kParts))) {
    return GEMCUT_BAD_ARGUMENT;
  } else if (kParts[kIndex] == part) {
    return body(std::integral_constant<int, kIndex>());
  } else {
    return with_part<kParts, kIndex + 1>(part, body);
  }
}

template <auto kKernel>
int run(const Launcher& launcher, const Problem& problem) {
  const gemcut_tiling& t = problem.call.tiling;
  const int cluster = t.split * t.pair, layers = ceil_div(t.clusters, 65535);  // the most along y
  return launcher.run<kKernel>(dim3(cluster, ceil_div(t.clusters, layers), layers),
                               problem.geometry.part.threads(t.groups * t.teams),
                               problem.geometry.shared_bytes, cluster, problem);
}

// Checks a call, completes it and hands it to run_kernel(launcher, problem).
template <typename RunKernel>
int launch(Kernel kernel, gemcut_matmul call, const void* x, const float* x_scales, void* y, void* stream,
           RunKernel run_kernel) {
  if (!is_valid_input(call, x) || uintptr_t(y) % 16 != 0 || call.m < 1 || call.m > 1 << 30 ||
      has_fusion(call)) {
    return GEMCUT_BAD_ARGUMENT;
  }
  const Launcher launcher({stream, call.device, call.overlap});
  if (launcher.status() != 0) return launcher.status();
  if (launcher.device().code != 90) return GEMCUT_UNSUPPORTED_DEVICE;
  if (call.tiling.tokens == 0) call.tiling = recall_tiling(call, kernel, launcher.device());
  if (!fits(call.tiling, call, kernel, launcher.device())) return GEMCUT_BAD_ARGUMENT;

  Problem problem{{}, {}, {}, {}, {}, call, Geometry(call, call.tiling, kernel), y};
  const Geometry& g = problem.geometry;
  const gemcut_tiling& t = call.tiling;
  problem.x_in_one = g.part.x_halves() == 2 && call.x_columns % (kTile / 2) == 0;
  for (int rank = 0; rank < t.split * t.pair; ++rank) {
    const int i = rank % t.split, quads = ceil_div(g.part.quads() - i, t.split);
    problem.shares[rank] = {g.slices * i / t.split, g.slices * (i + 1) / t.split,
                            quads * (g.parties - t.teams) * g.quad_bytes};
  }
  const bool encoded = encode_on(call.device, [&] { return encode_maps(problem, x, x_scales); });
  return encoded ? run_kernel(launcher, problem) : GEMCUT_BAD_ARGUMENT;
}

}  // namespace gemcut::hopper
