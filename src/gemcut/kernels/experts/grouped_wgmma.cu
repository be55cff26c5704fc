// Experts for many tokens on Hopper, with 16-bit x, once sort.cu has put the pairs into groups. hopper/ has
// all but the multiplying.
//
// Weights are unpacked in registers as the A operand, and a group's tokens lie along the instruction's free
// dimension. Each group picks its own width, since routing gives some experts one token and others hundreds:
//
//   up to 32 tokens   mma.sync, whose few columns cost less than unpacking. Scales multiply the sums
//   more              wgmma, with the scales rounded into the weights
#include "../formats/all.cuh"
#include "experts.h"

#ifndef GEMCUT_NO_WGMMA

#include "../formats/rounded.cuh"
#include "hopper/block.cuh"

namespace gemcut::experts {
namespace {

using namespace hopper;

template <typename Exact, typename Rounded>
struct Math {
  using Value = typename Exact::Value;
  static constexpr bool kFp8 = false;

  // All of an expert's groups round alike, since chance decides which of them a pair is in.
  static GEMCUT_DEVICE void multiply(RingReader& ring, const gemcut_group& group, int tiles,
                                     const Output<Value>& output) {
    if (min(group.expert_rows, ring.group_rows()) <= GEMCUT_EXACT_ROWS) {
      float sums[2][GEMCUT_EXACT_ROWS / 2] = {};
      with_width<8, 16, 24, GEMCUT_EXACT_ROWS>(
          group.rows, [&](auto rows) { by_mma<decltype(rows)::value>(sums, ring, tiles); });
      output.write(sums, Exact::kOutputScale);
    } else {
      float sums[2][GEMCUT_WGMMA_ROWS / 2] = {};
      with_width<48, 64, 96, 128, GEMCUT_WGMMA_ROWS>(
          group.rows, [&](auto rows) { by_wgmma<decltype(rows)::value>(sums, ring, tiles); });
      output.write(sums, Rounded::kOutputScale);
    }
  }

  template <int kRows, typename Sums>
  static GEMCUT_DEVICE void by_mma(Sums& sums, RingReader& ring, int tiles) {
    constexpr int kRowTiles = kRows / 8;
    const int lane = ring.lane, own = lane % 8 * kSwizzleBytes + (lane / 8 ^ lane % 8) * kChunk;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const uint8_t* stage = ring.take();
      const Exact weights[] = {ring.weights<Exact>(stage, 0, tile), ring.weights<Exact>(stage, 1, tile)};
      uint2 inputs[kRowTiles][kTileSteps];
#pragma unroll
      for (int step = 0; step < kTileSteps; step += 2) {
        const uint8_t* from = stage + step / 4 * kAlignment + (own ^ step % 4 * 2 * kChunk);
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r)
          load_matrices(inputs[r][step], inputs[r][step + 1], from + r * 2 * kAlignment);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i)
        multiply_steps(reinterpret_cast<float (&)[kRowTiles][4]>(sums[i]), weights[i], inputs);
      ring.release();
    }
  }

  // A step of both strips is unpacked while the one before it multiplies, also from one tile to the next. It
  // takes half a tile at a time, for the registers' sake.
  template <int kRows, typename Sums>
  static GEMCUT_DEVICE void by_wgmma(Sums& all, RingReader& ring, int tiles) {
    auto &left = first_of<kRows / 2>(all[0]), &right = first_of<kRows / 2>(all[1]);
    hold(left), hold(right);
    const uint8_t* stage = nullptr;
#pragma unroll 1
    for (unsigned slice = 0; slice < 2 * tiles; ++slice) {
      const bool is_second = slice % 2;
      if (!is_second) {
        stage = ring.take();
        publish_shared();  // x came by cp.async, and wgmma reads through the async proxy
      }
      const Rounded weights[] = {ring.weights<Rounded>(stage, 0, slice / 2, is_second),
                                 ring.weights<Rounded>(stage, 1, slice / 2, is_second)};
      const Operand x = Operand::swizzled(stage + is_second * kAlignment, 2 * kAlignment);
#pragma unroll
      for (int step = 0; step < kTileSteps / 2; ++step) {
        uint4 a = weights[0].fragment(step), b = weights[1].fragment(step);
        hold(a), hold(b);
        begin_wgmmas();
        wgmma<Value>(left, a, x.after(step * 32), true);
        wgmma<Value>(right, b, x.after(step * 32), true);
        commit_wgmmas();
        wait_for_wgmmas<1>();
        // Halfway, because ptxas serialises the wgmmas if three rounds pass without a branch.
        if (step == 1 && !is_second && slice != 0) ring.release_older();
      }
    }
    wait_for_wgmmas<0>();
    hold(left), hold(right);
    ring.release();
  }
};

template <typename Exact, typename Rounded>
__global__ void __launch_bounds__(kThreads, 1) grouped_wgmma_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(kAlignment) uint8_t shared[];
  Block<Math<Exact, Rounded>>(problem, pin_shared(shared)).run();
}

// Whether every weight survives having its scale rounded into it.
bool can_round(const Projection& p) {
  return p.call.type != GEMCUT_FLOAT16 || traits(p.weight().format).scales_fold_exactly ||
         (p.stack(0).weight.fits_float16 && p.stack(1).weight.fits_float16);
}

int launch(const Launcher& launcher, int device, const Projection* projections, int count) {
  Problem problem(projections, count, launcher.device());
  return projections[0].with_its_format([&](auto exact) {
    using Exact = typename decltype(exact)::Type;
    return with_rounded<Exact>(problem.weight(), [&](auto rounded) {
      return problem.run<grouped_wgmma_kernel<Exact, typename decltype(rounded)::Type>>(launcher, device);
    });
  });
}

}  // namespace
}  // namespace gemcut::experts

int gemcut_experts_wgmma(gemcut_queue queue, const gemcut_experts* call) {
  using namespace gemcut;
  using namespace gemcut::experts;
  if (!is_valid_for_groups(*call)) return GEMCUT_BAD_ARGUMENT;
  const Launcher launcher(queue);
  if (launcher.status() != 0) return launcher.status();
  if (launcher.device().code != 90) return GEMCUT_UNSUPPORTED_DEVICE;
  const Projection both[] = {{*call, false}, {*call, true}};
  if (call->group_rows > GEMCUT_EXACT_ROWS && !(can_round(both[0]) && can_round(both[1])))
    return GEMCUT_BAD_ARGUMENT;
  const gemcut_weight &up = both[0].weight(), &down = both[1].weight();
  if (have_one_record(up, down) && up.fits_float16 == down.fits_float16)
    return launch(launcher, queue.device, both, 2);
  const int status = launch(launcher, queue.device, both, 1);
  return status != 0 ? status : launch(launcher, queue.device, both + 1, 1);
}

#else

int gemcut_experts_wgmma(gemcut_queue, const gemcut_experts*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
