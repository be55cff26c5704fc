// The w8a8 kernel: y = x W^T + bias with both x and W in E4M3, on Hopper.
//
// Nothing is unpacked: wgmma reads both operands from shared memory. It keeps only about 14 bits of its
// sums, so each tile of 128 inputs is multiplied afresh, then scaled and added in float32. Tokens are the
// 64-row operand, which leaves a thread two scales of x for a tile. While one warpgroup scales, another
// multiplies. hopper/ has the rest.
#include "../common/launch.cuh"

#ifndef GEMCUT_NO_WGMMA_FP8

#include "hopper/block.cuh"

namespace gemcut::hopper {
namespace {

// kScales of the weight's fall into a part's tile: one, or one for each strip.
template <typename T, int kTokens, int kOutputs, int kScales>
class Math {
  static constexpr int kRounds = kTokens / kGroupRows;

 public:
  using Value = T;
  static constexpr Part kPart = w8a8_part(kTokens, kOutputs);
  static constexpr float kOutputScale = 1;

  GEMCUT_DEVICE Math(const Problem& problem, int warp, int lane)
      : record_bytes_(problem.call.weight.record_bytes),
        g_(problem.geometry),
        x_(warp / 4 * kTokens * kSwizzleBytes),
        x_scales_(pin(g_.x_scales + (warp / 4 * kTokens + warp % 4 * 16 + lane / 4) * sizeof(float), lane)) {}

  GEMCUT_DEVICE void multiply(float (&sums)[kRounds * kOutputs / 2], RingReader& ring, int first_tile,
                              int end_tile) const {
    Operand x, weights;
    // A stage ahead, like `peek`: whatever stands between the scaling and the next wgmma idles the tensor
    // cores.
    auto aim = [&] {
      x = Operand::swizzled(ring.stage() + x_), weights = Operand::cores(ring.stage() + g_.codes, kOutputs);
      hold(x), hold(weights);
    };
    aim();
#pragma unroll 1
    for (int tile = first_tile; tile < end_tile; tile += ring.stride()) {
      const uint8_t* stage = ring.take();
      const float* x_scales = reinterpret_cast<const float*>(stage + x_scales_);
      // A box of records holds four tiles' scales for each strip.
      const float* scales = reinterpret_cast<const float*>(stage + g_.records + tile * record_bytes_ % 16u);
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        float unscaled[kOutputs / 2], factors[2 * kScales];
        begin_wgmmas();
#pragma unroll
        for (int k = 0; k < kTile; k += 32) {
          wgmma_e4m3(unscaled, x.after(round * kGroupRows * kSwizzleBytes + k), weights.after(k * kOutputs),
                     k != 0);
        }
        commit_wgmmas();
        __syncwarp();  // or the loads below are hoisted, and hold up the wgmmas
#pragma unroll
        for (int i = 0; i < 2 * kScales; ++i)
          factors[i] = scales[i / 2 * 4] * x_scales[round * kGroupRows + i % 2 * 8];
        hold(factors);
        if (round == kRounds - 1) ring.peek(), aim();
        wait_for_wgmmas<0>();
        hold(unscaled);
        if (round == kRounds - 1) ring.release();
#pragma unroll
        for (int i = 0; i < kOutputs / 2; ++i) {
          sums[round * kOutputs / 2 + i] += unscaled[i] * factors[i / 8 % kScales * 2 + i / 2 % 2];
        }
      }
    }
  }

 private:
  const int record_bytes_;
  const Geometry& g_;
  const int x_, x_scales_;  // of this warpgroup's tokens and this thread's, in a stage
};

template <typename T, int kTokens, int kOutputs, int kScales>
__global__ void __launch_bounds__(w8a8_part(kTokens, kOutputs).most_threads(), 1)
    w8a8_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(kAlignment) uint8_t shared[];
  Block<Math<T, kTokens, kOutputs, kScales>>(problem, pin_shared(shared)).run();
}

template <typename T, int kTokens, int kOutputs>
int run_with_part(const Launcher& launcher, const Problem& problem) {
  if constexpr (128 % kOutputs == 0) {
    if (has_one_scale(problem.call.weight, kOutputs))
      return run<w8a8_kernel<T, kTokens, kOutputs, 1>>(launcher, problem);
  }
  return run<w8a8_kernel<T, kTokens, kOutputs, kOutputs / kStrip>>(launcher, problem);
}

}  // namespace
}  // namespace gemcut::hopper

int gemcut_w8a8(const gemcut_matmul* call, const uint8_t* codes, const float* scales, void* y, void* stream) {
  using namespace gemcut;
  using namespace gemcut::hopper;
  if (call->weight.format != GEMCUT_FP8 || scales == nullptr) return GEMCUT_BAD_ARGUMENT;
  auto run_kernel = [](const Launcher& launcher, const Problem& problem) {
    return with_type(problem.call.type, [&](auto tag) {
      return with_part<kW8a8Parts>(problem.geometry.part, [&](auto index) {
        constexpr Part kPart = kW8a8Parts[decltype(index)::value];
        return run_with_part<typename decltype(tag)::Type, kPart.tokens, kPart.outputs>(launcher, problem);
      });
    });
  };
  return launch(Kernel::kW8a8, *call, codes, scales, y, stream, run_kernel);
}

#else

int gemcut_w8a8(const gemcut_matmul*, const uint8_t*, const float*, void*, void*) {
  return GEMCUT_UNSUPPORTED_DEVICE;
}

#endif
