// What every kernel for experts needs of a call.
#pragma once

#include "../common/launch.cuh"
#include "../formats/tile.cuh"
#include "experts.h"

namespace gemcut::experts {

constexpr int kNone = -1;

// In `counters`. The sort sets the first and clears the others, after which comes one for each group.
enum Counter { kGroupsInUse, kUpTickets, kDownTickets };
static_assert(kDownTickets + 1 == GEMCUT_COUNTERS, "experts.h has their number");

GEMCUT_DEVICE int expert_or_none(const gemcut_experts& call, int64_t id) {
  return id >= 0 && id < call.experts ? id : kNone;
}

// Past L1, since a kernel that starts early reads the ids before it has waited.
GEMCUT_DEVICE int expert_of(const gemcut_experts& call, int pair) {
  return expert_or_none(call, call.id_bytes == 8 ? __ldcg(static_cast<const long long*>(call.ids) + pair)
                                                 : __ldcg(static_cast<const int*>(call.ids) + pair));
}

GEMCUT_DEVICE gemcut_group group_at(const gemcut_experts& call, int index) {
  return bit_cast<gemcut_group>(__ldcg(reinterpret_cast<const int4*>(call.groups) + index));
}

// load_as_float in two halves. Converting a value waits for its load, so that is left until it is needed.
class PendingFloat {
 public:
  PendingFloat() = default;  // zero

  GEMCUT_DEVICE PendingFloat(const void* array, int type, int64_t i)
      : bits_(type == GEMCUT_FLOAT32 ? __ldcg(static_cast<const unsigned*>(array) + i)
                                     : __ldcg(static_cast<const unsigned short*>(array) + i)) {}

  GEMCUT_DEVICE float value(int type) const {
    if (type == GEMCUT_FLOAT16) return Pair<half>::widen(bits_).x;
    return __uint_as_float(type == GEMCUT_BFLOAT16 ? bits_ << 16 : bits_);
  }

 private:
  uint32_t bits_ = 0;
};

__host__ __device__ inline int strips(const gemcut_stack& stack) { return ceil_div(stack.weight.n, kStrip); }
__host__ __device__ inline int hidden(const gemcut_experts& call) { return call.routed.down.weight.n; }
__host__ __device__ inline bool has_shared(const gemcut_experts& call) { return call.shared.up.weight.codes; }

// Whether one instantiation of a kernel serves both.
inline bool have_one_format(const gemcut_weight& a, const gemcut_weight& b) {
  return a.format == b.format && a.group == b.group;
}

// Whether their tiles' scales are also read alike.
inline bool have_one_record(const gemcut_weight& a, const gemcut_weight& b) {
  return have_one_format(a, b) && a.record_bytes == b.record_bytes && a.scale_type == b.scale_type &&
         a.zeros_offset == b.zeros_offset && (a.record_bytes || a.strip_scale_bytes == b.strip_scale_bytes);
}

inline bool have_one_shape(const gemcut_weight& a, const gemcut_weight& b) {
  return a.n == b.n && a.k == b.k;
}

inline bool is_valid(const gemcut_mlp& mlp) {
  const gemcut_weight &gate = mlp.gate.weight, &up = mlp.up.weight, &down = mlp.down.weight;
  auto holds = [](const gemcut_weight& weight, int inputs) {
    return is_known_format(weight.format) && inputs <= weight.k && inputs > weight.k - kTile / 2;
  };
  const bool gate_is_like_up =
      have_one_record(gate, up) && have_one_shape(gate, up) && gate.strip_scale_bytes == up.strip_scale_bytes;
  return holds(up, down.n) && holds(down, up.n) && (gate.codes == nullptr || gate_is_like_up) &&
         down.n % 8 == 0;
}

inline bool is_valid(const gemcut_experts& call) {
  const gemcut_ending& ending = call.ending;
  const int64_t pairs = int64_t(call.tokens) * (call.top_k + 1);
  const uintptr_t addresses = uintptr_t(call.x) | uintptr_t(call.y) | uintptr_t(call.inner) |
                              uintptr_t(ending.shared) | uintptr_t(ending.residual) | uintptr_t(ending.gain);
  return is_valid(call.routed) && addresses % 16 == 0 && call.experts >= 1 &&
         call.experts <= GEMCUT_MOST_EXPERTS && call.tokens >= 1 && call.top_k >= 1 &&
         pairs * (strips(call.routed.up) + strips(call.routed.down)) <= INT32_MAX &&
         (call.selection.logits || call.id_bytes == 4 || call.id_bytes == 8) &&
         (!ending.residual || (hidden(call) % kStrip == 0 && ending.gain && ending.y_squares));
}

// The same, with the scratch buffers of the grouped kernels.
inline bool is_valid_for_groups(const gemcut_experts& call) {
  if (!is_valid(call) || has_shared(call) || call.selection.logits) return false;
  if (call.group_rows < 16 || call.group_rows % 16 != 0 || call.group_rows > GEMCUT_WGMMA_ROWS) return false;
  const int64_t pairs = int64_t(call.tokens) * call.top_k;
  const int64_t most_groups = (pairs + call.experts * (call.group_rows - 1)) / call.group_rows;
  return call.group_count <= pairs && (call.group_count == pairs || call.group_count >= most_groups) &&
         (uintptr_t(call.parts) | uintptr_t(call.groups)) % 16 == 0;
}

}  // namespace gemcut::experts
