// What every kernel for experts needs of a call.
#pragma once

#include "../common/launch.cuh"
#include "../formats/tile.cuh"
#include "experts.h"

namespace gemcut::experts {

constexpr int kNone = -1;

// Past L1, since a kernel that starts early reads the ids before it has waited.
GEMCUT_DEVICE int expert_of(const gemcut_experts& call, int pair) {
  const int64_t id = call.id_bytes == 8 ? __ldcg(static_cast<const long long*>(call.ids) + pair)
                                        : __ldcg(static_cast<const int*>(call.ids) + pair);
  return id >= 0 && id < call.experts ? id : kNone;
}

// load_as_float in two halves. Converting a value waits for its load, so that is left until it is needed.
class PendingFloat {
 public:
  PendingFloat() = default;  // zero

  GEMCUT_DEVICE PendingFloat(const void* array, int type, int i)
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

inline bool is_valid(const gemcut_experts& call) {
  const gemcut_weight &gate = call.gate.weight, &up = call.up.weight, &down = call.down.weight;
  auto holds = [](const gemcut_weight& weight, int inputs) {
    return is_known_format(weight.format) && inputs <= weight.k && inputs > weight.k - kTile / 2;
  };
  const bool gate_is_like_up = gate.format == up.format && gate.n == up.n && gate.k == up.k &&
                               gate.strip_scale_bytes == up.strip_scale_bytes && gate.group == up.group &&
                               gate.record_bytes == up.record_bytes && gate.scale_type == up.scale_type &&
                               gate.zeros_offset == up.zeros_offset;
  const int64_t pairs = int64_t(call.tokens) * call.top_k;
  return holds(up, down.n) && holds(down, up.n) && (gate.codes == nullptr || gate_is_like_up) &&
         down.n % 8 == 0 && (uintptr_t(call.x) | uintptr_t(call.y) | uintptr_t(call.inner)) % 16 == 0 &&
         call.experts >= 1 && call.experts <= GEMCUT_MOST_EXPERTS && call.tokens >= 1 && call.top_k >= 1 &&
         pairs * strips(up.n > down.n ? call.up : call.down) <= INT32_MAX &&
         (call.id_bytes == 4 || call.id_bytes == 8);
}

// The same, with the scratch buffers of the grouped kernel.
inline bool is_valid_for_groups(const gemcut_experts& call) {
  if (!is_valid(call) || (call.group_rows != GEMCUT_NARROW_ROWS && call.group_rows != GEMCUT_WIDE_ROWS))
    return false;
  const int64_t pairs = int64_t(call.tokens) * call.top_k;
  const int64_t most_groups = (pairs + call.experts * (call.group_rows - 1)) / call.group_rows;
  return call.group_count <= pairs && (call.group_count == pairs || call.group_count >= most_groups) &&
         (uintptr_t(call.parts) | uintptr_t(call.groups)) % 16 == 0;
}

}  // namespace gemcut::experts
