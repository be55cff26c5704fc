// The decode kernel's geometry, and the choice of its schedule: a pure function of shape and device.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "formats/tile.cuh"
#include "launch.cuh"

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
constexpr int kHeaderBytes = 2048;

// Where things lie in a block's shared memory, in bytes: header, activations, residuals, inbox, weights.
struct Memory {
  int stage_bytes, residuals, inbox, ring, slot_bytes, total;

  Memory(const gemcut_matmul& call, const gemcut_schedule& schedule) {
    auto aligned = [](int bytes) { return ceil_div(bytes, 128) * 128; };
    const gemcut_weight& weight = call.weight;
    const int m = call.m, code_bytes = kSpan * kStrip / (weight.format == GEMCUT_FP8 ? 1 : 2);
    const int scale_bytes = weight.record_bytes ? kWarpsAlongK * weight.record_bytes : weight.strip_scale_bytes;
    stage_bytes = m * kStageRowBytes;
    // When a pass is over, its partial sums take the place of the activations.
    residuals = kHeaderBytes + aligned(std::max(schedule.stages * stage_bytes, kWarpsAlongK * m * kPartialRowBytes));
    inbox = residuals + (call.fusion.residual ? m * kPassOutputs * 2 : 0);
    ring = inbox + (schedule.split - 1) * ceil_div(m, 2) * kPassOutputs * 4;
    slot_bytes = kWarpsAlongN * aligned(code_bytes + scale_bytes);
    total = std::max(ring + schedule.slots * slot_bytes, schedule.reserved);
  }
};

// The most strips that a cluster gets.
inline int most_strips(const gemcut_matmul& call, int clusters) {
  return ceil_div(ceil_div(call.weight.n, kStrip) >> call.fusion.gated, clusters) << call.fusion.gated;
}

inline bool fits(const gemcut_schedule& s, const gemcut_matmul& call, const Device& device) {
  if (s.clusters < 1 || s.slots < 2 || s.slots > kMaxSlots || s.stages < 1 || s.stages > kMaxStages) return false;
  if (Memory(call, s).total > device.shared_bytes) return false;
  // The inbox is used once, so a split leaves room for one pass only.
  return s.split == 1 || (device.code >= 90 && s.split == 2 &&
                          s.split <= ceil_div(call.weight.k, kSpan) && most_strips(call, s.clusters) <= kPassStrips);
}

inline int knob(const char* name, int usual) { const char* v = getenv(name); return v ? atoi(v) : usual; }

inline gemcut_schedule choose_schedule(const gemcut_matmul& call, const Device& device) {
  const bool fp8 = call.weight.format == GEMCUT_FP8;
  gemcut_schedule s{device.multiprocessors, 1, 0, call.m <= 2 ? 8 : call.m <= 4 ? 4 : 2, knob("K_FL", 4), knob("K_LEAD", 8), knob("K_BULK", 1)};
  const gemcut_schedule halves{device.multiprocessors / 2, 2, 2, 2};
  if (fits(halves, call, device)) s.clusters = halves.clusters, s.split = 2;
  if (most_strips(call, s.clusters) > kPassStrips && knob("K_WIDE", 0)) s.clusters *= 2;
  // Half of a multiprocessor, where the next kernel can start in the other half. The system keeps 1 KiB.
  const bool overlaps = device.code >= 90 && device.shared_bytes > 200 * 1024;
  int budget = overlaps ? (device.shared_bytes - 1024) / 2 : device.shared_bytes;
  if (overlaps && knob("K_UNEVEN", 1)) budget += call.fusion.residual ? 512 : -512;
  const Memory empty(call, s);
  s.slots = std::min(kMaxSlots, (budget - empty.total) / empty.slot_bytes);
  s.reserved = budget;
  return s;
}

}  // namespace gemcut::decode
