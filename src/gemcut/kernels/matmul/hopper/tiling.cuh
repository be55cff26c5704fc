// The choice of a tiling: a pure function of shape, rows and device. Every tiling that could serve is
// ranked by an estimate of its time, whose constants are fitted to bench/tune_hopper.py on an H200.
#pragma once

#include <array>
#include <cmath>

#include "geometry.cuh"

namespace gemcut::hopper {

// What a warpgroup needs for 128 inputs, if it never waits.
inline float math_cycles(const gemcut_weight& weight, const Part& part) {
  if (part.kernel == Kernel::kW8a8) {
    return part.tokens * part.outputs / 32.f + (has_one_scale(weight, part.outputs) ? 0 : 0.9f * part.tokens);
  }
  const FormatTraits format = traits(weight.format);
  if (part.kernel == Kernel::kW4a8) return format.unpack_cycles - 40 + 2.1f * part.tokens;
  const float unpacking =
      part.tokens > kMostTokensScaledLate ? format.rounding_unpack_cycles : format.unpack_cycles;
  return std::max(4.f * part.tokens + 40, unpacking + 2.4f * part.tokens);
}

// The greater limit counts most, but two never hide each other wholly.
inline float soft_max(double a, double b) { return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b)); }

// `is_half`: a block takes half of a multiprocessor, so the next kernel's can start beside it.
inline float cycles(const gemcut_matmul& call, const gemcut_tiling& t, bool is_half, Kernel kernel,
                    const Device& device) {
  const Geometry g(call, t, kernel);
  const float blocks = float(t.clusters) * t.split * t.pair,
              crowd = std::ceil(blocks / device.multiprocessors);
  const float rounds = ceil_div(g.patches(), t.clusters), tile_share = float(g.part.depth()) / kTile;
  const float slices = rounds * ceil_div(g.slices, g.parties) * t.teams;

  const float own = math_cycles(call.weight, g.part),
              alone = own + (g.part.x_is_fp8() ? 1.2f * g.part.tokens : 140);
  // Two warpgroups hide each other's waits wholly only if their wgmmas are long.
  const float together = crowd * t.groups * own, in_turn = alone / t.teams;
  const float slice = t.tokens <= 64 ? soft_max(together, in_turn) : std::max(together, in_turn);
  const float math = slices * tile_share * slice * (is_half && crowd == 1 ? 1.14f : 1);
  const float latency = slices * 1700 / (t.stages - 0.55f * t.teams);
  const float loads = slices * std::max(crowd * (g.x_load_bytes + g.weight_load_bytes) / 67,
                                        blocks * (g.x_load_bytes / t.pair + g.weight_load_bytes) / 9200);
  const float memory = float(call.weight.n) / t.outputs * g.slices * g.weight_load_bytes / 2400;
  const float loop = soft_max(soft_max(math, latency), soft_max(loads, memory));

  const float patch = t.tokens * t.outputs;
  const float adding = g.parties > 1 ? 1000 + 0.13f * patch * t.teams / t.groups + 56 * (t.split - 1) : 0;
  return loop + rounds * 0.22f * patch + adding + (is_half ? 0 : 760);
}

// Calls visit(tiling, is_half) for the tilings that are made of this part.
template <typename Visit>
void for_tilings(const gemcut_matmul& call, const Part& part, const Device& device, Visit visit) {
  const int most_split = call.invariant ? 1 : 4;
  for (int groups = 1; groups <= part.most_groups(); ++groups) {
    for (int teams = 1; teams <= (call.invariant ? 1 : part.most_groups() / groups); ++teams) {
      for (int i = 0; i < 2 * most_split; ++i) {
        const int split = 1 + i / 2, is_half = i % 2;
        if (is_half && (part.moves_registers() || groups * teams > 2)) continue;
        const int tokens = part.tokens * (part.x_is_a() ? groups : 1),
                  outputs = part.outputs * (part.x_is_a() ? 1 : groups);
        const int64_t patches = (call.m + tokens - 1) / tokens * ceil_div(call.weight.n, outputs);
        // Clusters of more than two leave gaps in the GPU's groups of multiprocessors.
        const int room = split > 2 ? device.multiprocessors * 17 / 20 : device.multiprocessors << is_half;
        if (tokens > 256 || patches > INT32_MAX / 2 || (split * teams > 1 && patches * split > room))
          continue;

        gemcut_tiling t{tokens, outputs, groups, teams, split, 1, 0, int(patches), part.x_is_a() ? 16 : 4, 8};
        if (Geometry(call, t, part.kernel).streams) {
          if (call.m >= 1024 && patches > room && room > 1 && tokens * outputs >= 128 * 192 &&
              part.x_halves() == 1)
            t.pair = 2;
          const int count = Geometry(call, t, part.kernel).patches();
          t.clusters = ceil_div(count, ceil_div(count, room / t.pair));  // as few as need no more rounds
        }
        // The system keeps 1 KiB for each block, and the quantising kernel's need a place too.
        t.stages = most_stages(t, call, part.kernel, (device.shared_bytes - 2048) >> is_half);
        const Device share = {device.multiprocessors, device.shared_bytes >> is_half, device.code};
        if (fits(t, call, part.kernel, share)) visit(t, is_half);
      }
    }
  }
}

inline gemcut_tiling choose_tiling(const gemcut_matmul& call, Kernel kernel, const Device& device) {
  gemcut_tiling best{};
  float least = INFINITY;
  auto consider = [&](const Part& part) {
    for_tilings(call, part, device, [&](const gemcut_tiling& t, bool is_half) {
      if (const float time = cycles(call, t, is_half, kernel, device); time < least) least = time, best = t;
    });
  };
  if (kernel == Kernel::kW8a8) std::for_each(std::begin(kW8a8Parts), std::end(kW8a8Parts), consider);
  if (kernel == Kernel::kW4a8) std::for_each(std::begin(kW4a8Parts), std::end(kW4a8Parts), consider);
  if (kernel != Kernel::kWgmma) return best;
  // Besides a split of K, only whether scales come early or late bears on a row's bits.
  const bool must_scale_early =
      call.invariant && !traits(call.weight.format).scales_fold_exactly && !must_scale_late(call);
  for (const Part& part : kWgmmaParts) {
    if (!must_scale_early || part.tokens > kMostTokensScaledLate) consider(part);
  }
  return best;
}

// The same. Ranking takes longer than a launch, so each thread remembers its latest answers.
inline gemcut_tiling recall_tiling(const gemcut_matmul& call, Kernel kernel, const Device& device) {
  const gemcut_weight& w = call.weight;
  using Question = std::array<int64_t, 12>;
  const Question question = {call.m,
                             w.n,
                             w.k,
                             w.format,
                             w.record_bytes,
                             w.strip_scale_bytes,
                             w.block_rows,
                             must_scale_late(call),
                             call.invariant,
                             int(kernel),
                             device.multiprocessors,
                             device.shared_bytes};
  thread_local std::array<std::pair<Question, gemcut_tiling>, 32> known{};
  thread_local unsigned asked = 0;
  for (const auto& [old, answer] : known) {
    if (old[0] == call.m && old == question) return answer;
  }
  return (known[asked++ % known.size()] = {question, choose_tiling(call, kernel, device)}).second;
}

}  // namespace gemcut::hopper
