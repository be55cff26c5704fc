// 4-bit experts for many tokens on Hopper, with x in E4M3. hopper/ has all but the multiplying.
//
// Weights are unpacked in registers to E4M3, as the A operand. wgmma keeps only about 14 bits of FP8 sums, so
// each tile of 128 inputs is multiplied afresh, then scaled and added in float32. x has one scale for a whole
// row, which comes last.
#include "../formats/narrowed.cuh"
#include "experts.h"

#ifndef GEMCUT_NO_WGMMA_FP8

#include "hopper/block.cuh"

namespace gemcut::experts {
namespace {

using namespace hopper;

template <typename T, typename Format>
struct Math {
  using Value = T;
  static constexpr bool kFp8 = true;
  using Sums = float[2][GEMCUT_W8A8_ROWS / 2];

  static GEMCUT_DEVICE void multiply(RingReader& ring, const gemcut_group& group, int tiles,
                                     const Output<T>& output) {
    Sums sums = {};
    with_width<64, GEMCUT_W8A8_ROWS>(
        group.rows, [&](auto rows) { multiply_rows<decltype(rows)::value>(sums, ring, tiles); });
    output.write(sums, Format::kOutputScale);
  }

  template <int kRows>
  static GEMCUT_DEVICE void multiply_rows(Sums& sums, RingReader& ring, int tiles) {
    const uint8_t* stage;
#pragma unroll 1
    for (int tile = 0;; ring.release()) {
      stage = ring.take();
      publish_shared();  // x came by cp.async, and wgmma reads through the async proxy
#pragma unroll
      for (int i = 0; i < 2; ++i) add_tile<kRows>(sums[i], ring.weights<Format>(stage, i, tile), stage);
      if (++tile == tiles) break;
    }
    // Every stage has x's scales, so the last one is kept until they are applied.
    const float2* x_scales = reinterpret_cast<const float2*>(ring.x_scales(stage)) + ring.lane % 4;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const float scale = i % 2 ? x_scales[i / 4 * 4].y : x_scales[i / 4 * 4].x;
      sums[0][i] *= scale, sums[1][i] *= scale;
    }
    hold(sums[1]);
    ring.release();
  }

  // Of one strip. Each step is unpacked while the one before it multiplies.
  template <int kRows, typename StripSums>
  static GEMCUT_DEVICE void add_tile(StripSums& sums, const Format& weights, const uint8_t* stage) {
    float unscaled[kRows / 2];
#pragma unroll
    for (int step = 0; step < Format::kSteps; ++step) {
      uint4 fragment = weights.fragment(step);
      hold(fragment);
      begin_wgmmas();
      wgmma_e4m3(unscaled, fragment, Operand::swizzled(stage).after(step * 32), step != 0);
    }
    commit_wgmmas();
    wait_for_wgmmas<0>();
    hold(unscaled);
    const float2 factors = weights.factors();
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) sums[i] += unscaled[i] * (i % 4 < 2 ? factors.x : factors.y);
  }
};

template <typename T, typename Format>
__global__ void __launch_bounds__(kThreads, 1) grouped_w4a8_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(kAlignment) uint8_t shared[];
  Block<Math<T, Format>>(problem, pin_shared(shared)).run();
}

}  // namespace
}  // namespace gemcut::experts

int gemcut_experts_w4a8(gemcut_queue queue, const gemcut_experts* call, const gemcut_quantized* input) {
  using namespace gemcut;
  using namespace gemcut::experts;
  if (!is_valid_for_groups(*call) || call->group_rows > GEMCUT_W8A8_ROWS || uintptr_t(input->codes) % 16 != 0)
    return GEMCUT_BAD_ARGUMENT;
  const Launcher launcher(queue);
  if (launcher.status() != 0) return launcher.status();
  if (launcher.device().code != 90) return GEMCUT_UNSUPPORTED_DEVICE;
  const Projection projection(*call, input->is_inner);
  Problem problem(&projection, 1, launcher.device(), input);
  return with_type(call->type, [&](auto type) {
    return with_narrowed(projection.common_weight(), [&](auto format) {
      using T = typename decltype(type)::Type;
      return problem.run<grouped_w4a8_kernel<T, typename decltype(format)::Type>>(launcher, queue.device);
    });
  });
}

#else

int gemcut_experts_w4a8(gemcut_queue, const gemcut_experts*, const gemcut_quantized*) {
  return GEMCUT_UNSUPPORTED_DEVICE;
}

#endif
