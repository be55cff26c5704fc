// The C ABI of the decode kernel for plain 16-bit weights. core/plain.py mirrors it; a change to either
// raises GEMCUT_ABI.
#pragma once

#include "../gemcut.h"

#define GEMCUT_MOST_PLAIN_LAYERS 4

// y[m, n] = x[m, k] W^T + bias for up to 16 rows, where W is the layers' rows one after another.
struct gemcut_plain {
  const void* weights[GEMCUT_MOST_PLAIN_LAYERS];  // each [its outputs, k], of x's type and 16-byte aligned
  int32_t ends[GEMCUT_MOST_PLAIN_LAYERS];         // of each one's rows in W; n for a layer that is not there
  gemcut_fusion fusion;                           // without LoRA
  const float* bias;                              // may be null
  const void* x;
  void* y;
  int32_t m;
  int32_t k;  // a multiple of 8
  int32_t type;
};

// It reads the weights before the previous kernel has ended, if the queue lets them overlap.
GEMCUT_API int gemcut_decode_plain(gemcut_queue queue, const gemcut_plain* call);
