// What the host's schedules need to know about each number format. A new format adds a case to `traits`.
#pragma once

#include "../gemcut.h"

namespace gemcut {

struct FormatTraits {
  int code_bits;             // 0 for an unknown format, which every entry point refuses
  bool scales_fold_exactly;  // code times scale is exact in 16 bits, so fragments hold both and round nothing
  // Cycles that a Hopper warpgroup spends unpacking 128 inputs, when the scales multiply the sums and when
  // they are rounded into the weights. The first three are fitted to bench/tune_hopper.py, and the others
  // follow from their instruction counts.
  float unpack_cycles, rounding_unpack_cycles;
  int table_bytes = 0;  // of shared memory, in which the decode kernel looks codes up
};

__host__ __device__ constexpr FormatTraits traits(int format) {
  switch (format) {
    case GEMCUT_INT4:
      return {4, false, 240, 240};
    case GEMCUT_FP8:
      return {8, false, 290, 420};
    case GEMCUT_NVFP4:
      return {4, true, 270, 270};
    case GEMCUT_MXFP4:
      return {4, true, 240, 240};
    case GEMCUT_NF4:
      return {4, false, 400, 600, 32 * 1024};
    case GEMCUT_INT8:
      return {8, false, 260, 400};
    default:
      return {};
  }
}

constexpr bool is_known_format(int format) { return traits(format).code_bits != 0; }

// For device code, where `traits` of a run-time format costs a jump table and this is two comparisons.
__host__ __device__ constexpr bool has_byte_codes(int format) {
  return format == GEMCUT_FP8 || format == GEMCUT_INT8;
}

constexpr bool byte_codes_agree(int format = 0) {
  return !is_known_format(format) ||
         (traits(format).code_bits == (has_byte_codes(format) ? 8 : 4) && byte_codes_agree(format + 1));
}
static_assert(byte_codes_agree(), "codes have 4 bits, or 8 in the formats that has_byte_codes lists");

// The size of the codes of `weights` weights, an even number.
template <typename Count>
__host__ __device__ constexpr Count code_bytes(int format, Count weights) {
  return weights * traits(format).code_bits / 8;
}

}  // namespace gemcut
