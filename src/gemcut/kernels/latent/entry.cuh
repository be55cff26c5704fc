// What the kernels for latent attention share: a token's entry in the cache, and its rotary embedding.
#pragma once

#include "../attention/head.cuh"
#include "latent.h"

namespace gemcut::latent {

constexpr int kPage = GEMCUT_PAGE_TOKENS, kLatent = GEMCUT_LATENT_WIDTH, kRotary = GEMCUT_ROTARY_WIDTH;
constexpr int kEntry = kLatent + kRotary;

// One dimension of a query's or key's rotary part after the rotation, or 0 past its end.
template <typename T>
GEMCUT_DEVICE float rotated(const gemcut_latent_attention& a, const T* values, int position, int dimension) {
  const int half = a.rotary_size / 2;
  if (dimension >= a.rotary_size) return 0;
  const int pair = dimension < half ? dimension : dimension - half;
  const float low = values[a.interleaved ? 2 * pair : pair],
              high = values[a.interleaved ? 2 * pair + 1 : pair + half];
  const float2 unit = attention::unit_vector(__fmul_rn(position, a.frequencies[pair]));
  return (dimension < half ? low * unit.x - high * unit.y : high * unit.x + low * unit.y) * a.rotary_scale;
}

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
