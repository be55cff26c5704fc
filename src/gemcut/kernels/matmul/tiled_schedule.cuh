// The tiled kernel's geometry, and the choice of its schedule: a pure function of shape, rows and device.
#pragma once

#include <algorithm>
#include <cmath>

#include "../common/launch.cuh"
#include "../formats/tile.cuh"

namespace gemcut::tiled {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kDepth = kTile / 2;  // inputs in a stage; whole tiles would leave 99 KiB too few stages
constexpr int kWarpStrips = 4;     // at most
constexpr int kFewestTeams = 2;    // so a scheduler has another team's warp to run while one waits
constexpr int kMaxStages = 3;
constexpr int kMaxSplit = 8;
constexpr int kChunk = 16;              // bytes in a copy
constexpr int kLineBytes = kDepth * 2;  // a row of x in a stage
constexpr int kMostRecordBytes = 3 * kLineBytes;
constexpr int kMostSharedBytes = 99 * 1024;  // what most GPUs have

constexpr int kHeaderBytes = kWarps / kFewestTeams * kWarpStrips * kStrip * 2 * sizeof(float);
constexpr int kRoundRows = 32;                               // rows whose sums are added up at a time
constexpr int kPartialRowFloats = kWarpStrips * kStrip + 4;  // + 4 spreads rows over banks
constexpr int kPartialBytes = kWarps * kRoundRows * kPartialRowFloats * sizeof(float);

// Scaling the sums makes a warp wait for its mma after every group. Rounding the scales into the weights is
// cheaper, where one instruction does it.
inline bool rounds_scales(const gemcut_matmul& call) {
  const gemcut_weight& weight = call.weight;
  return weight.format == GEMCUT_INT4 && weight.scale_type == call.type &&
         (weight.fits_float16 || call.type != GEMCUT_FLOAT16);
}

// The sums may take half of the registers. Where groups' scales multiply them, the unscaled sums take a
// strip's place, and two groups in a stage take two.
__host__ __device__ constexpr int most_warp_strips(int rows, int scaled_group) {
  return kWarpStrips - (rows == 64 && scaled_group != 0) * (scaled_group < kDepth ? 2 : 1);
}

// Whether the kernel has such blocks. Of a tiling it takes tokens, outputs, teams, split and stages.
inline bool is_compiled(const gemcut_tiling& t, const gemcut_matmul& call) {
  if ((t.tokens != 32 && t.tokens != 64) || (t.teams != 2 && t.teams != 4 && t.teams != 8)) return false;
  const bool scales_sums = !rounds_scales(call) && !traits(call.weight.format).scales_fold_exactly;
  const int strips = t.outputs / kStrip, team_warps = kWarps / t.teams;
  return t.outputs % kStrip == 0 && strips >= team_warps &&
         strips <= team_warps * most_warp_strips(t.tokens, scales_sums ? call.weight.group : 0) &&
         t.split >= 1 && t.split <= kMaxSplit;
}

struct Schedule {
  int rows, strips;  // of a block
  int teams;         // they share the block's K
  int team_warps;    // they share its strips
  int split;         // blocks that share K
  int columns;       // of K, for each of them
  int row_blocks, output_blocks;
  int strip_bytes;  // in a stage, after x: its codes, then its record
  int stage_bytes, stages;

  // A tiling of 0 stages gets as many as fit.
  Schedule(const gemcut_matmul& call, const gemcut_tiling& t, const Device& device)
      : rows(t.tokens),
        strips(t.outputs / kStrip),
        teams(t.teams),
        team_warps(kWarps / teams),
        split(t.split) {
    const gemcut_weight& weight = call.weight;
    columns = ceil_div(weight.k, split * teams * kDepth) * teams * kDepth;
    row_blocks = (call.m + rows - 1) / rows;
    output_blocks = ceil_div(weight.n, t.outputs);
    const int record_bytes = weight.record_bytes ? weight.record_bytes : weight.strip_scale_bytes;
    strip_bytes = code_bytes(weight.format, kStrip * kDepth) + std::max(record_bytes, kChunk);
    stage_bytes = (rows + ceil_div(strips * strip_bytes, kLineBytes)) * kLineBytes;
    const int room =
        (t.stages ? device.shared_bytes : std::min(device.shared_bytes, kMostSharedBytes)) - kHeaderBytes;
    stages = std::min({kMaxStages, t.stages ? t.stages : kMaxStages, room / (teams * stage_bytes)});
  }

  bool fits(const gemcut_weight& weight) const { return stages >= 2 && (split - 1) * columns < weight.k; }
  int64_t patches() const { return int64_t(row_blocks) * output_blocks; }
  // When K is done, the partial sums take the place of the stages.
  int shared_bytes() const { return kHeaderBytes + std::max(teams * stages * stage_bytes, kPartialBytes); }
};

// Fitted to bench/tune_tiled.py on an H200, since the GPUs that this kernel is for were not at hand. It only
// has to rank schedules.
inline float cycles(const Schedule& s, const gemcut_matmul& call, const Device& device) {
  // The GPUs with less shared memory also have slower tensor cores.
  const float per_mma = device.shared_bytes > 128 * 1024 ? 7.3f : 16;
  const int strips = ceil_div(2 * s.strips, s.team_warps);  // of a scheduler's two warps
  const int mmas = strips * s.rows / 8 * kDepth / 16;
  const float math = mmas * per_mma + strips * 40 + 620, memory = s.teams * s.stage_bytes / 41.f;
  const float stage = std::max(math, memory) + 0.58f * std::min(math, memory);  // they never overlap wholly
  const float block = s.columns / (s.teams * kDepth) * stage + 3300 + 13 * mmas;
  const float adding = s.split > 1 ? 2300 + s.split * call.m * call.weight.n / 350.f : 0;
  return (s.patches() * s.split + device.multiprocessors - 1) / device.multiprocessors * block + adding;
}

inline gemcut_tiling choose_tiling(const gemcut_matmul& call, const Device& device, bool may_split) {
  // Nothing but the teams and the split bears on the order of a sum.
  const int most_teams = call.invariant ? kFewestTeams : kWarps;
  gemcut_tiling best{}, t{};
  float least = INFINITY;
  for (t.tokens = 32; t.tokens <= 64; t.tokens *= 2) {
    for (t.teams = kFewestTeams; t.teams <= most_teams; t.teams *= 2) {
      for (t.outputs = kWarps / t.teams * kStrip; t.split = 1, is_compiled(t, call); t.outputs += kStrip) {
        // Splitting pays only while the GPU has blocks to spare, which also bounds the scratch memory.
        const int64_t spare = 2 * device.multiprocessors / Schedule(call, t, device).patches();
        const int most_split = may_split && !call.invariant ? std::clamp<int64_t>(spare, 1, kMaxSplit) : 1;
        for (; t.split <= most_split; ++t.split) {
          const Schedule schedule(call, t, device);
          if (!schedule.fits(call.weight)) continue;
          if (const float cost = cycles(schedule, call, device); cost < least) best = t, least = cost;
        }
      }
    }
  }
  return best;
}

}  // namespace gemcut::tiled
