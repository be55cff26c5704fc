// The C ABI of the element-wise kernels that only some architectures need. core/elementwise.py mirrors it; a
// change to either raises GEMCUT_ABI.
#pragma once

#include "../gemcut.h"

#define GEMCUT_MOST_ADDENDS 2
#define GEMCUT_MOST_BRANCHES 3
#define GEMCUT_MOST_JUNCTION_WIDTH 8192

struct gemcut_addend {
  const void* values;  // [rows, width]; null for none
  gemcut_norm norm;    // its gain is null for none
};

struct gemcut_branch {
  void* out;  // null for none. It may be the residual itself
  gemcut_norm norm;
  float scale;
};

// residual = (residual + through(the sum of the normed addends)) * factor, and then each branch's
// out = norm(residual) * scale. With no addend the residual is only read.
struct gemcut_junction {
  gemcut_addend addends[GEMCUT_MOST_ADDENDS];
  gemcut_branch branches[GEMCUT_MOST_BRANCHES];
  gemcut_norm through;
  void* residual;
  const float* factor;  // [1]; may be null
  int32_t stride;       // of the residual and the branches. It and the width are multiples of 8
  int32_t width;
  int32_t rows;
  int32_t type;
};

GEMCUT_API int gemcut_join(gemcut_queue queue, const gemcut_junction* junction);

// x = max(x, 0)^2 in place, for a multiple of 8 of 16-bit values.
GEMCUT_API int gemcut_squared_relu(gemcut_queue queue, void* x, int type, int64_t count);
