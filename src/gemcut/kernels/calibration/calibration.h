// The C ABI of the kernel for calibration. core/calibration.py mirrors it; a change to either raises
// GEMCUT_ABI.
#pragma once

#include "../gemcut.h"

#define GEMCUT_MOST_SWEPT_INPUTS 64
#define GEMCUT_MOST_SWEPT_MATRICES 65535

// GPTQ's state for `count` matrices, as `Sweep` in quantizers/gptq.py describes it.
struct gemcut_sweep {
  float* errors;          // [count, k, n]
  float* levels;          // [count, k, n]
  const float* feedback;  // [count, k, k]
  const int32_t* groups;  // [count, k]
  const float* steps;     // [count, group_count, n]
  const float* lowest;    // the same; null for E2M1
  int32_t count;
  int32_t n;
  int32_t k;
  int32_t group_count;
};

// Rounds the inputs from `first` up to `end`.
GEMCUT_API int gemcut_round_block(gemcut_queue queue, const gemcut_sweep* sweep, int first, int end);
