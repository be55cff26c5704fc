// The w4a8 kernel: y = x W^T + bias with 4-bit weights and x in E4M3, on Hopper.
//
// As in the wgmma kernel, weights are unpacked in registers as the 64-row operand, here to E4M3, and tokens
// lie along the free dimension. As in w8a8, each tile of 128 inputs is multiplied afresh, then scaled and
// added in float32, since wgmma keeps only about 14 bits of FP8 sums. A thread has dozens of tokens but two
// outputs, so x has one scale for a whole row, which comes last. hopper/ has the rest.
#include "../formats/narrowed.cuh"

#ifndef GEMCUT_NO_WGMMA_FP8

#include "hopper/block.cuh"

namespace gemcut::hopper {
namespace {

template <typename T, typename Format, int kTokens>
class Math {
  using Sums = float[kTokens / 2];

 public:
  using Value = T;
  static constexpr Part kPart = w4a8_part(kTokens);
  static constexpr float kOutputScale = Format::kOutputScale;

  GEMCUT_DEVICE Math(const Problem& problem, int warp, int lane)
      : weight_(problem.call.weight),
        g_(problem.geometry),
        lane_(pin(lane, lane)),
        codes_(g_.codes + warp * Format::kTileBytes),
        record_(g_.records + warp * g_.record_pitch),
        group_(warp / 4),
        takes_turns_(kTokens == 256 && problem.call.tiling.groups == 2) {}

  GEMCUT_DEVICE void multiply(Sums& sums, RingReader& ring, int tile, int end) const {
    const uint8_t* stage;
    bool is_last;
    if (group_ == 1) pass_turn();
#pragma unroll 1
    do {
      stage = ring.take();
      is_last = (tile += ring.stride()) >= end;
      add_tile(sums, stage, is_last, [&] {
        if (!is_last) ring.release();
      });
    } while (!is_last);
    // Every stage has x's scales, so the last one is kept until they are applied.
    const float2* x_scales = reinterpret_cast<const float2*>(stage + g_.x_scales) + lane_ % 4;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) sums[i] *= i % 2 ? x_scales[i / 4 * 4].y : x_scales[i / 4 * 4].x;
    hold(sums);
    ring.release();
  }

 private:
  // Ping-pong: left alone, two warpgroups' wgmmas interleave, and then both scale while the tensor cores
  // idle.
  static constexpr int kFirstTurnTeam = 4;  // the epilogue has those before it
  GEMCUT_DEVICE void wait_for_turn() const {
    if (takes_turns_) sync_team<2 * kGroupThreads>(kFirstTurnTeam + group_);
  }
  GEMCUT_DEVICE void pass_turn() const {
    if (takes_turns_) arrive_in_team<2 * kGroupThreads>(kFirstTurnTeam + 1 - group_);
  }

  // In two rounds of half the tokens, since the registers cannot hold all of the sums twice. The first round
  // unpacks each step while the one before it multiplies, and the second uses the same fragments.
  template <typename Done>
  GEMCUT_DEVICE void add_tile(Sums& sums, const uint8_t* stage, bool is_last, Done done_with_stage) const {
    constexpr int kRoundSums = kTokens / 4;
    const uint8_t* codes = stage + codes_;
    const Format weights(weight_, {{codes, codes + Format::kTileBytes / 2}, stage + record_}, lane_);
    const float2 factors = weights.factors();
    uint4 fragments[Format::kSteps];
#pragma unroll
    for (int round = 0; round < 2; ++round) {
      const Operand x = Operand::swizzled(stage).after(round * kTokens / 2 * kSwizzleBytes);
      float unscaled[kRoundSums];
#pragma unroll
      for (int step = 0; step < Format::kSteps; ++step) {
        if (round == 0) fragments[step] = weights.fragment(step), hold(fragments[step]);
        if (step == 0) wait_for_turn();
        if (round == 0 || step == 0) begin_wgmmas();
        wgmma_e4m3(unscaled, fragments[step], x.after(step * 32), step != 0);
      }
      commit_wgmmas();
      if (round == 0 || group_ == 0 || !is_last) pass_turn();
      wait_for_wgmmas<0>();
      hold(unscaled);
      if (round == 1) done_with_stage();
#pragma unroll
      for (int i = 0; i < kRoundSums; ++i)
        sums[round * kRoundSums + i] += unscaled[i] * (i % 4 < 2 ? factors.x : factors.y);
    }
  }

  const gemcut_weight& weight_;
  const Geometry& g_;
  const int lane_;
  const int codes_, record_;  // of this warp's strip, in a stage
  const int group_;
  const bool takes_turns_;
};

template <typename T, typename Format, int kTokens>
__global__ void __launch_bounds__(w4a8_part(kTokens).most_threads(), 1)
    w4a8_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(kAlignment) uint8_t shared[];
  Block<Math<T, Format, kTokens>>(problem, pin_shared(shared)).run();
}

template <typename T>
int run_with_type(const Launcher& launcher, const Problem& problem) {
  return with_narrowed(problem.call.weight, [&](auto format) {
    return with_part<kW4a8Parts>(problem.geometry.part, [&](auto index) {
      constexpr int kTokens = kW4a8Parts[decltype(index)::value].tokens;
      return run<w4a8_kernel<T, typename decltype(format)::Type, kTokens>>(launcher, problem);
    });
  });
}

}  // namespace
}  // namespace gemcut::hopper

int gemcut_w4a8(const gemcut_matmul* call, const uint8_t* codes, const float* scales, void* y, void* stream) {
  using namespace gemcut;
  using namespace gemcut::hopper;
  if (scales == nullptr) return GEMCUT_BAD_ARGUMENT;
  auto run_kernel = [](const Launcher& launcher, const Problem& problem) {
    return with_type(problem.call.type, [&](auto tag) {
      return run_with_type<typename decltype(tag)::Type>(launcher, problem);
    });
  };
  return launch(Kernel::kW4a8, *call, codes, scales, y, stream, run_kernel);
}

#else

int gemcut_w4a8(const gemcut_matmul*, const uint8_t*, const float*, void*, void*) {
  return GEMCUT_UNSUPPORTED_DEVICE;
}

#endif
