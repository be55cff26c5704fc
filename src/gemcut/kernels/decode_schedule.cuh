// The decode kernel's geometry, and the choice of its schedule: a pure function of shape and device.
#pragma once

#include <algorithm>

#include "formats/tile.cuh"

namespace gemcut::decode {

constexpr int kMaxRows = 16;
constexpr int kWarpsAlongN = 2;
constexpr int kWarpsAlongK = 4;
constexpr int kMathWarps = kWarpsAlongN * kWarpsAlongK;
constexpr int kSpan = kWarpsAlongK * kTile;  // inputs that the warps take at once
constexpr int kPassStrips = 8;               // strips whose sums the registers hold at once
constexpr int kPassOutputs = kPassStrips * kStrip;
constexpr int kMaxSlots = 16;
constexpr int kMaxStages = 8;

// The 16 extra bytes put neighbouring rows on different banks.
constexpr int kStageRowBytes = kSpan * 2 + 16;
constexpr int kPartialRowBytes = kPassOutputs * 4 + 16;
constexpr int kHeaderBytes = 1536;

// Where things lie in a block's shared memory, in bytes: header, activations, inbox, weights.
struct Memory {
  int stage_bytes, inbox, ring, slot_bytes, total;

  Memory(const gemcut_weight& weight, int m, const gemcut_schedule& schedule) {
    auto aligned = [](int bytes) { return ceil_div(bytes, 128) * 128; };
    const int code_bytes = kSpan * kStrip / (weight.format == GEMCUT_FP8 ? 1 : 2);
    const int scale_bytes = weight.record_bytes ? kWarpsAlongK * weight.record_bytes : weight.strip_scale_bytes;
    stage_bytes = m * kStageRowBytes;
    // When a pass is over, its partial sums take the place of the activations.
    inbox = kHeaderBytes + aligned(std::max(schedule.stages * stage_bytes, kWarpsAlongK * m * kPartialRowBytes));
    ring = inbox + (schedule.split - 1) * ceil_div(m, schedule.split) * kPassOutputs * 4;
    slot_bytes = kWarpsAlongN * aligned(code_bytes + scale_bytes);
    total = ring + schedule.slots * slot_bytes;
  }
};

inline bool is_valid(const gemcut_schedule& s, const gemcut_weight& weight, bool clusters) {
  const int strips = ceil_div(weight.n, kStrip);
  if (s.clusters < 1 || s.slots < 2 || s.slots > kMaxSlots || s.stages < 1 || s.stages > kMaxStages) return false;
  // The inbox is used once, so a split leaves room for one pass only.
  return s.split == 1 || (clusters && (s.split == 2 || s.split == 4) && s.split <= ceil_div(weight.k, kSpan) &&
                          ceil_div(strips, s.clusters) <= kPassStrips);
}

inline gemcut_schedule choose_schedule(const gemcut_weight& weight, int m, int multiprocessors,
                                       int shared_bytes, bool clusters) {
  gemcut_schedule s{multiprocessors, 1, 0, m <= 2 ? 8 : m <= 4 ? 4 : 2, 16, 0};
  const gemcut_schedule halves{multiprocessors / 2, 2, 2, 2};
  if (m > 4 && is_valid(halves, weight, clusters)) s.clusters = halves.clusters, s.split = 2;
  // Half of a multiprocessor, where the next kernel can start in the other half. The system keeps 1 KiB.
  const int budget = clusters && shared_bytes > 200 * 1024 ? (shared_bytes - 1024) / 2 : shared_bytes;
  const Memory empty(weight, m, s);
  s.slots = std::min(kMaxSlots, (budget - empty.total) / empty.slot_bytes);
  return s;
}

}  // namespace gemcut::decode
