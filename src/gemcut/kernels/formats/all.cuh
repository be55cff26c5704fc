// The list of formats that every kernel is instantiated for.
#pragma once

#include "../common/launch.cuh"
#include "fp8.cuh"
#include "integer.cuh"
#include "mxfp4.cuh"
#include "nf4.cuh"
#include "nvfp4.cuh"

namespace gemcut {

// Calls body(Tag<Format>()) for this weight and this type of activations.
template <typename Body>
int with_format(const gemcut_weight& weight, int type, Body body) {
  return with_type(type, [&](auto tag) -> int {
    using T = typename decltype(tag)::Type;
    if (weight.format == GEMCUT_INT4 && weight.group == 128) return body(Tag<Int4<T, 128>>());
    if (weight.format == GEMCUT_INT4 && weight.group == 64) return body(Tag<Int4<T, 64>>());
    if (weight.format == GEMCUT_INT4 && weight.group == 32) return body(Tag<Int4<T, 32>>());
    if (weight.format == GEMCUT_FP8) return body(Tag<Fp8<T>>());
    if (weight.format == GEMCUT_NVFP4) return body(Tag<Nvfp4<T>>());
    if (weight.format == GEMCUT_MXFP4 && (weight.fits_float16 || !Pair<T>::kHalf))
      return body(Tag<Mxfp4<T>>());
    if (weight.format == GEMCUT_NF4) return body(Tag<Nf4<T>>());
    if (weight.format == GEMCUT_INT8 && weight.group == 128) return body(Tag<Int8<T, 128>>());
    if (weight.format == GEMCUT_INT8 && weight.group == 32) return body(Tag<Int8<T, 32>>());
    return GEMCUT_BAD_ARGUMENT;
  });
}

}  // namespace gemcut
