// The wgmma kernel: y = x W^T + bias with 16-bit x, for any number of rows, on Hopper.
//
// Weights are unpacked in registers as the 64-row operand, a strip to a warp, and tokens lie along the
// instruction's free dimension, 16 to 256 wide. So the tensor cores' time follows the number of tokens,
// and each weight is unpacked once for all of a patch's tokens. hopper/ has the rest.
#include "../formats/all.cuh"

#ifndef GEMCUT_NO_WGMMA

#include "../formats/rounded.cuh"
#include "hopper/block.cuh"

namespace gemcut::hopper {
namespace {

template <typename Format, int kTokens>
class Math {
  using Sums = float[kTokens / 2];

 public:
  using Value = typename Format::Value;
  static constexpr Part kPart = wgmma_part(kTokens);
  static constexpr float kOutputScale = Format::kOutputScale;

  GEMCUT_DEVICE Math(const Problem& problem, int warp, int lane)
      : weight_(problem.call.weight),
        lane_(lane),
        half_bytes_(problem.geometry.box_tokens * kSwizzleBytes),
        codes_(problem.geometry.codes + warp * (Format::kTileBytes / kSlices)),
        record_(problem.geometry.records + warp * problem.geometry.record_pitch) {}

  GEMCUT_DEVICE void multiply(Sums& sums, RingReader& ring, int slice, int end) const {
    if constexpr (Format::kStepsPerScale == 0) {
      multiply_whole(sums, ring, slice, end);
    } else {
      multiply_then_scale(sums, ring, slice, end);
    }
  }

 private:
  static constexpr unsigned kSlices = kTile / kPart.depth();  // in a tile
  static constexpr int kSteps = kPart.depth() / 16;

  // For fragments that are the weights. Two steps are unpacked while the two before them multiply, also
  // from one slice to the next.
  GEMCUT_DEVICE void multiply_whole(Sums& sums, RingReader& ring, int slice, int end) const {
    hold(sums);
#pragma unroll 1
    for (bool is_first = true; slice < end; is_first = false, slice += ring.stride()) {
      const uint8_t* stage = ring.take();
      const Format weights = load(stage, slice);
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        multiply_two(sums, weights, stage, step, true);
        commit_wgmmas();
        wait_for_wgmmas<1>();
        // Halfway, because ptxas serialises the wgmmas if three rounds pass without a branch.
        if (step == kSteps / 2 - 2 && !is_first) ring.release_older();
      }
    }
    wait_for_wgmmas<0>();
    hold(sums);
    ring.release();
  }

  GEMCUT_DEVICE void multiply_then_scale(Sums& sums, RingReader& ring, int slice, int end) const {
    constexpr int kRun = Format::kStepsPerScale;
#pragma unroll 1
    for (; slice < end; slice += ring.stride()) {
      const uint8_t* stage = ring.take();
      const Format weights = load(stage, slice);
#pragma unroll
      for (int first = 0; first < kSteps; first += kRun) {
        Sums unscaled;
#pragma unroll
        for (int step = first; step < first + kRun; step += 2) {
          multiply_two(unscaled, weights, stage, step, step != first);
        }
        commit_wgmmas();
        wait_for_wgmmas<0>();
        hold(unscaled);
        const float2 scales = weights.scales(first / kRun);
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) sums[i] += unscaled[i] * (i % 4 < 2 ? scales.x : scales.y);
      }
      ring.release();
    }
  }

  GEMCUT_DEVICE void multiply_two(Sums& sums, const Format& weights, const uint8_t* stage, int step,
                                  bool add) const {
    // x is in halves of four steps.
    const Operand x = Operand::swizzled(stage).after(step / 4 * half_bytes_ + step % 4 * 32);
    uint4 first = weights.fragment(step), second = weights.fragment(step + 1);
    hold(first), hold(second);
    begin_wgmmas();
    wgmma<Value>(sums, first, x, add);
    wgmma<Value>(sums, second, x.after(32), true);
  }

  GEMCUT_DEVICE Format load(const uint8_t* stage, int slice) const {
    const uint8_t *codes = stage + codes_, *record = stage + record_;
    if (Format::kTileBytes > 1024)
      record += slice / kSlices * weight_.record_bytes % 16;  // four of FP8's to a box
    return Format(weight_, {{codes, codes + Format::kTileBytes / 2}, record, slice % kSlices != 0}, lane_);
  }

  const gemcut_weight& weight_;
  const int lane_, half_bytes_;
  const int codes_, record_;  // of this warp's strip, in a stage
};

template <typename Format, int kTokens>
__global__ void __launch_bounds__(wgmma_part(kTokens).most_threads(), 1)
    wgmma_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(kAlignment) uint8_t shared[];
  Block<Math<Format, kTokens>>(problem, pin_shared(shared)).run();
}

template <typename Format, int kTokens>
int run_with_tokens(const Launcher& launcher, const Problem& problem) {
  // With few tokens it is cheaper to scale the sums than the weights, and it rounds nothing.
  if constexpr (kTokens <= kMostTokensScaledLate) {
    return run<wgmma_kernel<Format, kTokens>>(launcher, problem);
  } else {
    return with_rounded<Format>(problem.call.weight, [&](auto tag) {
      return run<wgmma_kernel<typename decltype(tag)::Type, kTokens>>(launcher, problem);
    });
  }
}

}  // namespace
}  // namespace gemcut::hopper

int gemcut_wgmma(const gemcut_matmul* call, const void* x, void* y, void* stream) {
  using namespace gemcut;
  using namespace gemcut::hopper;
  auto run_kernel = [](const Launcher& launcher, const Problem& problem) {
    return with_format(problem.call.weight, problem.call.type, [&](auto tag) {
      return with_part<kWgmmaParts>(problem.geometry.part, [&](auto index) {
        constexpr int kTokens = kWgmmaParts[decltype(index)::value].tokens;
        return run_with_tokens<typename decltype(tag)::Type, kTokens>(launcher, problem);
      });
    });
  };
  return launch(Kernel::kWgmma, *call, x, nullptr, y, stream, run_kernel);
}

#else

int gemcut_wgmma(const gemcut_matmul*, const void*, void*, void*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
