// The Hopper kernels' choice of tiling, for tests and tuning.
#include "hopper/tiling.cuh"

int gemcut_hopper_tiling(const gemcut_matmul* call, int kernel_code, int multiprocessors, int shared_bytes,
                         gemcut_tiling* tiling) {
  using namespace gemcut::hopper;
  const gemcut::Device device{multiprocessors, shared_bytes, 90};
  gemcut_tiling& t = *tiling = call->tiling;
  if (!gemcut::is_known_format(call->weight.format) || kernel_code < 0 || kernel_code > GEMCUT_KERNEL_W4A8)
    return GEMCUT_BAD_ARGUMENT;
  const Kernel kernel = Kernel(kernel_code);
  if (call->m < 1 || (t.tokens != 0 && (t.groups < 1 || t.teams < 1 || t.pair < 1)))
    return GEMCUT_BAD_ARGUMENT;
  if (t.tokens == 0) t = choose_tiling(*call, kernel, device);
  if (t.stages == 0 && t.tokens != 0) t.stages = most_stages(t, *call, kernel, shared_bytes);
  return fits(t, *call, kernel, device) ? 0 : GEMCUT_UNSUPPORTED_DEVICE;
}
