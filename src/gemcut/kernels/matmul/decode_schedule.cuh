// The decode kernel's geometry, and the choice of its schedule: a pure function of shape and device.
#pragma once

#include <algorithm>

#include "../common/launch.cuh"
#include "../formats/tile.cuh"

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

constexpr int kStageRowBytes = kSpan * 2 + 16;           // + 16 spreads rows over banks
constexpr int kPartialRowBytes = kPassOutputs * 4 + 16;  // + 16 spreads rows over banks
constexpr int kHeaderBytes = 2048;

// Where things lie in a block's shared memory, in bytes: header, activations, residuals, inbox, the format's
// table, weights.
struct Memory {
  int stage_bytes, residuals, inbox, ring, slot_bytes, total, table;

  Memory(const gemcut_matmul& call, const gemcut_schedule& schedule) {
    auto aligned = [](int bytes) { return ceil_div(bytes, 128) * 128; };
    const gemcut_weight& weight = call.weight;
    const int m = call.m, span_bytes = code_bytes(weight.format, kSpan * kStrip);
    const int scale_bytes =
        weight.record_bytes ? kWarpsAlongK * weight.record_bytes : weight.strip_scale_bytes;
    stage_bytes = m * kStageRowBytes;
    // When a pass is over, its partial sums take the place of the activations.
    residuals =
        kHeaderBytes + aligned(std::max(schedule.stages * stage_bytes, kWarpsAlongK * m * kPartialRowBytes));
    inbox = residuals + (call.fusion.residual ? m * kPassOutputs * 2 : 0);
    table = inbox + (schedule.split - 1) * ceil_div(m, 2) * kPassOutputs * 4;
    ring = table + traits(weight.format).table_bytes;
    slot_bytes = kWarpsAlongN * aligned(span_bytes + scale_bytes);
    total = std::max(ring + schedule.slots * slot_bytes, schedule.reserved);
  }
};

// The most strips that a cluster gets.
inline int most_strips(const gemcut_matmul& call, int clusters) {
  return ceil_div(ceil_div(call.weight.n, kStrip) >> call.fusion.gated, clusters) << call.fusion.gated;
}

inline int fewest_strips(const gemcut_matmul& call, int clusters) {
  return (ceil_div(call.weight.n, kStrip) >> call.fusion.gated) / std::max(clusters, 1) << call.fusion.gated;
}

// The inbox is used once, so a split leaves room for one pass only.
inline bool can_split(const gemcut_matmul& call, const Device& device, int clusters) {
  return device.code >= 90 && clusters > 0 && call.weight.k > kSpan &&
         most_strips(call, clusters) <= kPassStrips;
}

inline bool fits(const gemcut_schedule& s, const gemcut_matmul& call, const Device& device) {
  if (s.clusters < 1 || s.slots < 2 || s.slots > kMaxSlots || s.stages < 1 || s.stages > kMaxStages)
    return false;
  if (s.in_flight < 1 || s.in_flight > s.slots || s.lead < 0 || Memory(call, s).total > device.shared_bytes)
    return false;
  return s.split == 1 || (s.split == 2 && can_split(call, device, s.clusters));
}

// The constants are fitted to bench/tune_decode.py.
inline gemcut_schedule choose_schedule(const gemcut_matmul& call, const Device& device) {
  gemcut_schedule s{};
  s.clusters = device.multiprocessors, s.split = 1;
  if (can_split(call, device, device.multiprocessors / 2)) s.clusters /= 2, s.split = 2;
  // Two blocks hide each other's latencies. Over a long run that matters more than leaving room for the next
  // kernel, unless reading x twice as often costs more.
  const bool eight_bit = traits(call.weight.format).code_bits == 8;
  const int strips = most_strips(call, s.clusters), span_slots = ceil_div(strips, kWarpsAlongN);
  const int run = span_slots * ceil_div(call.weight.k, kSpan * s.split);  // in slots
  const bool is_uneven = ceil_div(fewest_strips(call, s.clusters), kWarpsAlongN) < span_slots;
  const bool has_room = device.code >= 90 && device.shared_bytes > 200 * 1024;
  const bool takes_two = has_room && (strips > kPassStrips || (run >= 96 && call.m <= 8));
  if (takes_two) s.clusters *= 2;
  // Stages of x take the room of slots, of which 8-bit formats have the fewest.
  const bool brief = s.split == 2 && call.weight.k <= 8 * kSpan;
  s.stages = call.m <= 2 ? 8 : call.m <= 4 ? 4 : !eight_bit && call.m <= 8 ? 3 : 2;
  // But with no split a narrow layer's x outweighs its weights.
  const bool has_spare_slots = !eight_bit && traits(call.weight.format).table_bytes == 0;
  if (!has_room && s.split == 1 && span_slots == 1 && call.m > 4 && has_spare_slots) ++s.stages;

  s.reserved = std::min(device.shared_bytes, 99 * 1024);  // what most GPUs have, and enough for the others
  if (has_room) {
    // Half of a multiprocessor, less the 1 KiB that the system keeps for each block. Two blocks of one
    // kernel on the same multiprocessor would take twice as long, and happen when it starts beside the
    // attention kernel's few blocks. So every other matmul of a transformer takes a little over half.
    s.reserved = (device.shared_bytes - 1024) / 2 + (call.fusion.residual && !takes_two ? 512 : -512);
  }
  const Memory memory(call, s);
  s.slots = std::min(kMaxSlots, (s.reserved - memory.ring) / memory.slot_bytes);
  // A longer queue only makes x, and the other kernel's weights, wait behind it.
  s.in_flight = std::min(s.slots, brief && (eight_bit || call.m > 4) ? 3 : 4);
  // Under a ring's worth: sooner, and the next kernel would take memory time that this one needs.
  // Blocks drift apart over a long run, and none may end before the last has handed over.
  s.lead = takes_two ? 8 : std::max(run / 12, eight_bit ? (brief ? 2 : 4) : call.m > 8 ? 4 : 8);
  if (is_uneven && !takes_two) s.lead = eight_bit ? 16 : 2;  // it counts from the shorter runs
  return s;
}

}  // namespace gemcut::decode
