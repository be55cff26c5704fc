// The Hopper kernels' choice of tiling, for callers that have no GPU.
#include "hopper/tiling.cuh"

int gemcut_hopper_tiling(const gemcut_matmul* call, int w8a8, int multiprocessors, int shared_bytes,
                         gemcut_tiling* tiling) {
  if (call->m < 1) return GEMCUT_BAD_ARGUMENT;
  *tiling = gemcut::hopper::choose_tiling(*call, w8a8, {multiprocessors, shared_bytes, 90});
  return tiling->tokens != 0 ? 0 : GEMCUT_UNSUPPORTED_DEVICE;
}
