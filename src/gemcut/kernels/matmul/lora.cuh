// LoRA's up-projection for four outputs, shared by the decode kernel's epilogue and lora.cu.
#pragma once

#include "../common/numbers.cuh"

namespace gemcut::lora {

inline bool is_valid(const gemcut_lora& lora) {
  return lora.rank > 0 && lora.rank % 8 == 0 && lora.layers >= 1 && lora.layers <= 3 &&
         lora.second % 4 == 0 && lora.third % 4 == 0 && uintptr_t(lora.up) % 16 == 0 &&
         uintptr_t(lora.inner) % 16 == 0;
}

GEMCUT_DEVICE void prefetch_up(const gemcut_lora& lora, int output) {
  const uint16_t* first = static_cast<const uint16_t*>(lora.up) + output * lora.rank;
#pragma unroll 1
  for (int at = 0; at < 4 * lora.rank; at += 32) prefetch_to_l2(first + at);
}

// Adds to sums[i] the four outputs from `output` on, for row first_row + i. Rows past the last repeat it.
template <typename T, int kRows>
GEMCUT_DEVICE void multiply_up(float (&sums)[kRows][4], const gemcut_lora& lora, int first_row, int last_row,
                               int output) {
  const int eights = lora.rank / 8, layer = (output >= lora.second) + (output >= lora.third);
  const uint4* up = static_cast<const uint4*>(lora.up) + output * eights;
#pragma unroll 1
  for (int at = 0; at < eights; ++at) {
    const Eight<T> weights[4] = {Eight<T>(up[at]), Eight<T>(up[eights + at]), Eight<T>(up[2 * eights + at]),
                                 Eight<T>(up[3 * eights + at])};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int64_t row = min(first_row + r, last_row);
      const float4* inner =
          reinterpret_cast<const float4*>(lora.inner) + 2 * ((row * lora.layers + layer) * eights + at);
      const float4 low = inner[0], high = inner[1];
      const float x[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int o = 0; o < 4; ++o) {
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[r][o] += x[i] * weights[o][i];
      }
    }
  }
}

}  // namespace gemcut::lora
