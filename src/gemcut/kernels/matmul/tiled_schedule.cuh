// The tiled kernel's geometry, and the choice of its schedule: a pure function of shape, rows and device.
#pragma once

#include <algorithm>

#include "../common/launch.cuh"
#include "../formats/tile.cuh"

namespace gemcut::tiled {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kDepth = kTile / 2;  // inputs in a stage; whole tiles would leave 99 KiB too few stages
constexpr int kWarpStrips = 4;     // at most: with 64 rows, their sums take half of the registers
constexpr int kFewestTeams = 2;    // so a scheduler has another team's warp to run while one waits
constexpr int kMaxStages = 4;
constexpr int kChunk = 16;              // bytes in a copy
constexpr int kLineBytes = kDepth * 2;  // a row of x in a stage
constexpr int kMostRecordBytes = 3 * kLineBytes;

constexpr int kHeaderBytes = kWarps / kFewestTeams * kWarpStrips * kStrip * 2 * sizeof(float);
constexpr int kRoundRows = 32;                               // rows whose sums are added up at a time
constexpr int kPartialRowFloats = kWarpStrips * kStrip + 4;  // + 4 spreads rows over banks
constexpr int kPartialBytes = kWarps * kRoundRows * kPartialRowFloats * sizeof(float);

// Groups of 32 put two sets of scales into a stage, and with those a fourth strip would spill registers.
__host__ __device__ constexpr int most_warp_strips(int rows, int group) {
  return kWarpStrips - (rows == 64 && group == 32);
}

struct Schedule {
  int rows;         // of a block: 32 or 64
  int teams;        // they share K: 2, 4 or 8
  int team_warps;   // they share the block's outputs
  int warp_strips;  // 1 to kWarpStrips
  int row_blocks, output_blocks;
  int strip_bytes;  // in a stage, after x: its codes, then its record
  int stage_bytes, stages;

  Schedule(const gemcut_matmul& call, const Device& device, int rows, int teams, int warp_strips)
      : rows(rows), teams(teams), team_warps(kWarps / teams), warp_strips(warp_strips) {
    const gemcut_weight& weight = call.weight;
    const int strips = team_warps * warp_strips;
    row_blocks = (call.m + rows - 1) / rows;
    output_blocks = ceil_div(weight.n, strips * kStrip);
    const int record_bytes = weight.record_bytes ? weight.record_bytes : weight.strip_scale_bytes;
    strip_bytes = code_bytes(weight.format, kStrip * kDepth) + std::max(record_bytes, kChunk);
    stage_bytes = (rows + ceil_div(strips * strip_bytes, kLineBytes)) * kLineBytes;
    stages = std::min(kMaxStages, (device.shared_bytes - kHeaderBytes) / (teams * stage_bytes));
  }

  bool fits() const { return stages >= 2; }
  int64_t blocks() const { return int64_t(row_blocks) * output_blocks; }
  // When K is done, the partial sums take the place of the stages.
  int shared_bytes() const { return kHeaderBytes + std::max(teams * stages * stage_bytes, kPartialBytes); }
};

// An estimate from instruction counts and the makers' rates, since the GPUs that this kernel is for were
// not at hand to fit it. It only has to rank schedules.
inline int64_t cycles(const Schedule& s, const gemcut_weight& weight, const Device& device) {
  constexpr int kLatency = 800, kBytesPerCycle = 32;  // of memory, as one multiprocessor sees it
  // The GPUs with less shared memory also have slower tensor cores.
  const int per_mma = device.shared_bytes > 128 * 1024 ? 8 : 16;
  const int mmas = s.warp_strips * s.rows / 8 * kDepth / 16;
  const int math = 2 * (mmas * per_mma + s.warp_strips * 40 + s.rows + 40);  // two warps to a scheduler
  const int memory = std::max(s.teams * s.stage_bytes / kBytesPerCycle, kLatency / (s.stages - 1));
  const int stage = std::max(math, memory) + std::min(math, memory) / 4;  // they never overlap wholly
  const int64_t block = int64_t(ceil_div(weight.k, s.teams * kDepth)) * stage + 2 * kLatency + 12 * mmas;
  return (s.blocks() + device.multiprocessors - 1) / device.multiprocessors * block;
}

inline Schedule choose_schedule(const gemcut_matmul& call, const Device& device) {
  // Nothing but the number of teams bears on the order of a sum.
  const int most_teams = call.invariant ? kFewestTeams : kWarps;
  Schedule best(call, device, 32, kFewestTeams, 1);
  int64_t least = INT64_MAX;
  for (const int rows : {32, 64}) {
    for (int teams = kFewestTeams; teams <= most_teams; teams *= 2) {
      for (int warp_strips = 1; warp_strips <= most_warp_strips(rows, call.weight.group); ++warp_strips) {
        const Schedule schedule(call, device, rows, teams, warp_strips);
        if (!schedule.fits()) continue;
        const int64_t cost = cycles(schedule, call.weight, device);
        if (cost < least) best = schedule, least = cost;
      }
    }
  }
  return best;
}

}  // namespace gemcut::tiled
