// What the decode and prefill kernels share of the online softmax. Scores are kept in units of log 2.
#pragma once

#include <cmath>

#include "../common/numbers.cuh"

namespace gemcut::attention {

constexpr float kLog2E = M_LOG2E;
constexpr float kNoScore = -1e30f;  // finite, so that the difference of two is 0

// score = capped(query . key) * factor(). The factor is positive, so it can wait until after the maximum.
class Scoring {
 public:
  GEMCUT_DEVICE explicit Scoring(const gemcut_attention& a)
      : is_capped_(a.soft_cap != 0),
        inside_(is_capped_ ? 2 * kLog2E * a.scale * a.key_scale / a.soft_cap : 0),
        factor_(kLog2E * (is_capped_ ? a.soft_cap : a.scale * a.key_scale)) {}

  GEMCUT_DEVICE bool is_capped() const { return is_capped_; }
  GEMCUT_DEVICE float factor() const { return factor_; }
  // tanh by way of exp2. The hardware's own has 11 bits, which a cap of 50 would make visible.
  GEMCUT_DEVICE float capped(float product) const {
    return 1 - __fdividef(2, fast_exp2(product * inside_) + 1);
  }

 private:
  const bool is_capped_;
  const float inside_, factor_;
};

// The greatest of a quad's four values, which in an MMA's result belong to one row.
GEMCUT_DEVICE float max_over_quad(float value) { return max_over_lanes<4>(value); }

// Two outputs, each times the sigmoid of its gate.
GEMCUT_DEVICE float2 through_gates(float2 pair, float2 gates) {
  return {__fdividef(pair.x, 1 + __expf(-gates.x)), __fdividef(pair.y, 1 + __expf(-gates.y))};
}

// The first token that the one at `index` sees.
GEMCUT_DEVICE int window_start(const gemcut_attention& a, int index) {
  if (a.window == 0) return 0;
  return a.chunked ? index - index % a.window : max(0, index + 1 - a.window);
}

GEMCUT_DEVICE gemcut_span load_span(const gemcut_attention& a, int index) {
  return bit_cast<gemcut_span>(reinterpret_cast<const int4*>(a.spans)[index]);
}

}  // namespace gemcut::attention
