// FP8 experts for many tokens on Hopper, with x in E4M3 too. hopper/ has all but the multiplying.
//
// Nothing is unpacked: a packed tile is the A operand as it lies. wgmma keeps only about 14 bits of its sums,
// so each tile of 128 inputs is multiplied afresh, then scaled and added in float32. While one warpgroup
// scales, the other multiplies.
#include "../formats/all.cuh"
#include "experts.h"

#ifndef GEMCUT_NO_WGMMA_FP8

#include "hopper/block.cuh"

namespace gemcut::experts {
namespace {

using namespace hopper;

template <typename T>
struct Math {
  using Value = T;
  static constexpr bool kFp8 = true;
  using Sums = float[2][GEMCUT_W8A8_ROWS / 2];

  static GEMCUT_DEVICE void multiply(RingReader& ring, const gemcut_group& group, int tiles,
                                     const Output<T>& output) {
    Sums sums = {};
    with_width<16, 32, 48, 64, 80, 96, 112, GEMCUT_W8A8_ROWS>(
        group.rows, [&](auto rows) { multiply_rows<decltype(rows)::value>(sums, ring, tiles); });
    output.write(sums, 1);
  }

  template <int kRows>
  static GEMCUT_DEVICE void multiply_rows(Sums& sums, RingReader& ring, int tiles) {
    constexpr int kSteps = kTile / 32;
    const int lane = ring.lane;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const uint8_t* stage = ring.take();
      publish_shared();  // x came by cp.async, and wgmma reads through the async proxy
      const float2* x_scales = reinterpret_cast<const float2*>(ring.x_scales(stage)) + lane % 4;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        uint4 a[kSteps];
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          a[step] = load_four_matrices<false>(ring.codes<Fp8<T>>(stage, i) + (step * kWarp + lane) * kChunk);
        float unscaled[kRows / 2];
        begin_wgmmas();
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          wgmma_e4m3(unscaled, a[step], Operand::swizzled(stage).after(step * 32), step != 0);
        commit_wgmmas();
        const float scale = *reinterpret_cast<const float*>(ring.record<Fp8<T>>(stage, i, tile));
        wait_for_wgmmas<0>();
        hold(unscaled);
#pragma unroll
        for (int r = 0; r < kRows / 8; ++r) {
          const float2 two = x_scales[4 * r];
#pragma unroll
          for (int e = 0; e < 4; ++e)
            sums[i][4 * r + e] += unscaled[4 * r + e] * (scale * (e % 2 ? two.y : two.x));
        }
      }
      ring.release();
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 1) grouped_w8a8_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(kAlignment) uint8_t shared[];
  Block<Math<T>>(problem, pin_shared(shared)).run();
}

}  // namespace
}  // namespace gemcut::experts

int gemcut_experts_w8a8(gemcut_queue queue, const gemcut_experts* call, const gemcut_quantized* input) {
  using namespace gemcut;
  using namespace gemcut::experts;
  if (!is_valid_for_groups(*call) || call->group_rows > GEMCUT_W8A8_ROWS) return GEMCUT_BAD_ARGUMENT;
  const Projection projection(*call, input->is_inner);
  if (projection.weight().format != GEMCUT_FP8 || uintptr_t(input->codes) % 16 != 0)
    return GEMCUT_BAD_ARGUMENT;
  const Launcher launcher(queue);
  if (launcher.status() != 0) return launcher.status();
  if (launcher.device().code != 90) return GEMCUT_UNSUPPORTED_DEVICE;
  Problem problem(&projection, 1, launcher.device(), input);
  return with_type(call->type, [&](auto tag) {
    return problem.run<grouped_w8a8_kernel<typename decltype(tag)::Type>>(launcher, queue.device);
  });
}

#else

int gemcut_experts_w8a8(gemcut_queue, const gemcut_experts*, const gemcut_quantized*) {
  return GEMCUT_UNSUPPORTED_DEVICE;
}

#endif
