// The wgmma kernel: y = x W^T + bias with 16-bit x, for any number of rows, on Hopper.
//
// Weights are unpacked in registers as the 64-row operand, a strip to a warp, and tokens lie along the
// instruction's free dimension, 16 to 256 wide. So the tensor cores' time follows the number of tokens,
// and each weight is unpacked once for all of a patch's tokens. hopper/block.cuh has the rest.
#include "formats/all.cuh"

#ifndef GEMCUT_NO_WGMMA

#include "hopper/block.cuh"

namespace gemcut::hopper {
namespace {

// A tile's fragments times their scales, each rounded once.
template <typename Format, int kDepth>
class ScaledTile {
  using Values = Pair<typename Format::Value>;
  static constexpr int kSteps = Format::kStepsPerScale, kGroups = kSteps ? ceil_div(kDepth / 16, kSteps) : 0;
  // In float16, weights that lacked the format's power of two would fade.
  static constexpr float kLift = Values::kHalf && kGroups ? Format::kOutputScale : 1;

 public:
  static constexpr float kOutputScale = Format::kOutputScale / kLift;

  GEMCUT_DEVICE explicit ScaledTile(const Format& tile) : tile_(tile) {
    if constexpr (kGroups != 0) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const float2 exact = scales(group);
        narrow_[group] = Values::round(exact.x, exact.y);
        const float2 kept = Values::widen(narrow_[group]);
        is_narrow_ &= kept.x == exact.x && kept.y == exact.y;
      }
      is_narrow_ = __all_sync(kAllLanes, is_narrow_);
    }
  }

  // Two steps, which share their scales.
  GEMCUT_DEVICE void fragments(uint4 (&two)[2], int step) const {
    two[0] = tile_.fragment(step), two[1] = tile_.fragment(step + 1);
    if constexpr (kGroups != 0) {
      auto apply = [&](auto times, auto top, auto bottom) {
#pragma unroll
        for (uint4& a : two) a = {times(a.x, top), times(a.y, bottom), times(a.z, top), times(a.w, bottom)};
      };
      if (is_narrow_) {
        const uint32_t both = narrow_[step / kSteps];
        apply(Values::multiply, Values::both_low(both), Values::both_high(both));
      } else {  // 16 bits would round these scales, so go through float32
        const float2 both = scales(step / kSteps);
        apply(multiply_wide, both.x, both.y);
      }
    }
  }

 private:
  GEMCUT_DEVICE float2 scales(int group) const {
    const float2 own = tile_.scales(group);
    return {own.x * kLift, own.y * kLift};
  }

  static GEMCUT_DEVICE uint32_t multiply_wide(uint32_t pair, float scale) {
    const float2 values = Values::widen(pair);
    return Values::round(values.x * scale, values.y * scale);
  }

  const Format& tile_;
  uint32_t narrow_[kGroups ? kGroups : 1];
  bool is_narrow_ = true;
};

template <typename Format, int kTokens>
class Math {
  // With few tokens it is cheaper to scale the sums than the weights, and it rounds nothing.
  static constexpr bool kScalesLate = kTokens <= kMostTokensScaledLate && Format::kStepsPerScale != 0;
  using Sums = float[kTokens / 2];

 public:
  using Value = typename Format::Value;
  static constexpr Part kPart = {false, kTokens, kGroupRows};
  using Scaled = ScaledTile<Format, kPart.depth()>;
  static constexpr float kOutputScale = kScalesLate ? Format::kOutputScale : Scaled::kOutputScale;

  static constexpr unsigned kSlices = kTile / kPart.depth();  // in a tile

  GEMCUT_DEVICE Math(const Problem& problem, int warp, int lane)
      : weight_(problem.call.weight),
        lane_(lane),
        codes_(problem.geometry.codes + warp * (Format::kTileBytes / kSlices)),
        record_(problem.geometry.records + warp * problem.geometry.record_pitch) {}

  GEMCUT_DEVICE void multiply(Sums& sums, RingReader& ring, int first_slice, int end_slice) const {
    if constexpr (kScalesLate) {
#pragma unroll 1
      for (int slice = first_slice; slice < end_slice; ++slice) scale_sums(sums, ring, slice);
    } else {
      hold(sums);
#pragma unroll 1
      for (int slice = first_slice; slice < end_slice; ++slice)
        scale_weights(sums, ring, slice, slice == first_slice);
      wait_for_wgmmas<0>();
      hold(sums);
      ring.release();
    }
  }

 private:
  // Two steps are unpacked while the two before them multiply, also from one slice to the next.
  GEMCUT_DEVICE void scale_weights(Sums& sums, RingReader& ring, int slice, bool is_first) const {
    const uint8_t* stage = ring.take();
    const Format format = load(stage, slice);
    const Scaled weights(format);
#pragma unroll
    for (int step = 0; step < kPart.depth() / 16; step += 2) {
      uint4 two[2];
      weights.fragments(two, step);
      multiply_two(sums, two, stage, step, true);
      commit_wgmmas();
      wait_for_wgmmas<1>();
      // Halfway, because ptxas serialises the wgmmas if three rounds pass without a branch.
      if (step == kPart.depth() / 32 - 2 && !is_first) ring.release_older();
    }
  }

  GEMCUT_DEVICE void scale_sums(Sums& sums, RingReader& ring, int slice) const {
    constexpr int kSteps = Format::kStepsPerScale;
    const uint8_t* stage = ring.take();
    const Format format = load(stage, slice);
#pragma unroll
    for (int first = 0; first < kTileSteps; first += kSteps) {
      Sums unscaled;
#pragma unroll
      for (int step = first; step < first + kSteps; step += 2) {
        uint4 two[2] = {format.fragment(step), format.fragment(step + 1)};
        multiply_two(unscaled, two, stage, step, step != first);
      }
      commit_wgmmas();
      wait_for_wgmmas<0>();
      hold(unscaled);
      const float2 scales = format.scales(first / kSteps);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) sums[i] += unscaled[i] * (i % 4 < 2 ? scales.x : scales.y);
    }
    ring.release();
  }

  static GEMCUT_DEVICE void multiply_two(Sums& sums, uint4 (&two)[2], const uint8_t* stage, int step,
                                         bool add) {
    // x is two boxes of four steps each.
    const Operand x = Operand::swizzled(stage).after(step / 4 * kTokens * kSwizzleBytes + step % 4 * 32);
    hold(two[0]), hold(two[1]);
    begin_wgmmas();
    wgmma<Value>(sums, two[0], x, add);
    wgmma<Value>(sums, two[1], x.after(32), true);
  }

  GEMCUT_DEVICE Format load(const uint8_t* stage, int slice) const {
    const uint8_t* codes = stage + codes_;
    const int inside_box =
        Format::kTileBytes > 1024 ? slice / kSlices * weight_.record_bytes % 16 : 0;  // FP8's are small
    return Format(
        weight_,
        {{codes, codes + Format::kTileBytes / 2}, stage + record_ + inside_box, slice % kSlices != 0}, lane_);
  }

  const gemcut_weight& weight_;
  const int lane_;
  const int codes_, record_;  // of this warp's strip, in a stage
};

template <typename Format, int kTokens>
constexpr int kMostThreads = Math<Format, kTokens>::kPart.threads(Math<Format, kTokens>::kPart.most_groups());

template <typename Format, int kTokens>
__global__ void __launch_bounds__((kMostThreads<Format, kTokens>), 1)
    wgmma_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(kAlignment) uint8_t shared[];
  Block<Math<Format, kTokens>>(problem, pin_shared(shared)).run();
}

}  // namespace
}  // namespace gemcut::hopper

int gemcut_wgmma(const gemcut_matmul* call, const void* x, void* y, void* stream) {
  using namespace gemcut;
  using namespace gemcut::hopper;
  return launch(*call, x, nullptr, y, stream, [](const Launcher& launcher, const Problem& problem) {
    return with_format(problem.call.weight, problem.call.type, [&](auto tag) {
      return with_part<kWgmmaParts>(problem.geometry.part, [&](auto index) {
        using Format = typename decltype(tag)::Type;
        return run<wgmma_kernel<Format, kWgmmaParts[decltype(index)::value].tokens>>(launcher, problem);
      });
    });
  });
}

#else

int gemcut_wgmma(const gemcut_matmul*, const void*, void*, void*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
