// What the kernels for latent attention share: a token's entry in the cache, and its rotary embedding.
#pragma once

#include "../attention/head.cuh"
#include "latent.h"

namespace gemcut::latent {

constexpr int kPage = GEMCUT_PAGE_TOKENS, kLatent = GEMCUT_LATENT_WIDTH, kRotary = GEMCUT_ROTARY_WIDTH;
constexpr int kEntry = kLatent + kRotary;

// Gives one dimension of a query's or key's rotary part after the rotation, or 0 past its end. Making it
// reads nothing that a running kernel writes, and using it takes no branch.
class Turn {
 public:
  Turn() = default;

  GEMCUT_DEVICE Turn(const gemcut_latent_attention& a, int dimension, int position) {
    const float2 unit = attention::unit_vector(__fmul_rn(position, a.frequencies[pair_of(a, dimension)]));
    const float scale = dimension < a.rotary_size ? a.rotary_scale : 0;
    const bool is_low = 2 * dimension < a.rotary_size;
    of_low_ = (is_low ? unit.x : unit.y) * scale, of_high_ = (is_low ? -unit.y : unit.x) * scale;
  }

  template <typename T>
  GEMCUT_DEVICE float operator()(const gemcut_latent_attention& a, int dimension, const T* values) const {
    const T* low = values + (pair_of(a, dimension) << a.interleaved);
    return float(*low) * of_low_ + float(low[a.interleaved ? 1 : a.rotary_size / 2]) * of_high_;
  }

 private:
  static GEMCUT_DEVICE int pair_of(const gemcut_latent_attention& a, int dimension) {
    const int half = a.rotary_size / 2;
    return dimension < half ? dimension : min(dimension - half, half - 1);
  }

  float of_low_, of_high_;
};

// Checks a call, and runs body(launcher, Tag<T>()) with its 16-bit type.
template <typename Body>
int launch(const gemcut_queue& queue, const gemcut_latent_attention& a, Body body) {
  auto fits = [](int size, int most) { return size >= 8 && size <= most && size % 8 == 0; };
  if (a.rows < 1 || a.heads < 1 || a.span_count < 1 || a.span_count > 65535 || a.span_tokens < 1 ||
      a.query_rank % 8 != 0 || !fits(a.latent_size, kLatent) || !fits(a.rotary_size, kRotary) ||
      !(a.scale > 0)) {
    return GEMCUT_BAD_ARGUMENT;
  }
  const Launcher launcher(queue);
  if (launcher.status() != 0) return launcher.status();
  if (launcher.device().code < 80) return GEMCUT_UNSUPPORTED_DEVICE;
  return with_type(a.type, [&](auto type) { return body(launcher, type); });
}

}  // namespace gemcut::latent
