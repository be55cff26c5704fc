// A launch of a grouped kernel on Hopper, with a tensor map for each stack.
#pragma once

#include "../../common/tensor_map.cuh"
#include "../projection.cuh"

namespace gemcut::experts {

constexpr int kMathWarps = 8;
constexpr int kInputWarps = 2;
constexpr int kThreads = (kMathWarps + 2 + kInputWarps) * kWarp;
constexpr int kItemStrips = 2 * kMathWarps;
constexpr int kMaxStages = 4;                  // more would only draw tickets sooner
constexpr int kSwizzleBytes = 128;             // a row of x in shared memory
constexpr int kAlignment = 8 * kSwizzleBytes;  // at which the swizzle repeats
constexpr int kHeaderBytes = 12 * kAlignment;

struct Phase {
  CUtensorMap codes[2], records[2];  // of the projection's two stacks, in boxes of kMathWarps strips
  Projection projection;
  int blocks;  // of outputs, each an item for each group
  int x_row_bytes;
};

struct Problem {
  Phase phases[2];  // up and down, if one launch does both
  int phase_count;
  // A stage holds x, then at these offsets the codes, their records and x's scales.
  int codes, records, x_scales, stage_bytes, stages;
  int record_pitch, weight_bytes;
  const float* scales;  // of x in FP8: [tiles, scale_stride]
  int scale_stride;

  Problem(const Projection* projections, int count, const Device& device,
          const gemcut_quantized* fp8 = nullptr)
      : phases{}, phase_count(count), scales(fp8 ? fp8->scales : nullptr) {
    const gemcut_experts& call = projections[0].call;
    for (int i = 0; i < count; ++i) {
      Projection& p = phases[i].projection = projections[i];
      phases[i].blocks = ceil_div(p.strips, kItemStrips >> p.is_gated);
      phases[i].x_row_bytes = fp8 ? p.tiles * kTile : 2 * p.columns;
      if (fp8) p.x = reinterpret_cast<const uint16_t*>(fp8->codes);
    }
    scale_stride = ceil_div(projections[0].is_down ? call.tokens * call.top_k : call.tokens, 4) * 4;
    record_pitch = experts::record_pitch(weight());
    weight_bytes = kItemStrips * projections[0].strip_bytes;
    codes = call.group_rows * kTile * (fp8 ? 1 : 2);
    records = codes + kItemStrips * code_bytes(weight().format, kStrip * kTile);
    x_scales = codes + weight_bytes;
    stage_bytes =
        ceil_div(x_scales + (fp8 ? call.group_rows * int(sizeof(float)) : 0), kAlignment) * kAlignment;
    stages = std::min((device.shared_bytes - kHeaderBytes) / stage_bytes, kMaxStages);
  }

  __host__ __device__ const gemcut_experts& call() const { return phases[0].projection.call; }
  // As far as reading a tile goes, both phases' weights are like this one.
  __host__ __device__ const gemcut_weight& weight() const { return phases[0].projection.weight(); }

  // The third axis is the expert, so that a box past an expert's last strip reads nothing.
  bool encode_maps() {
    using hopper::Axis;
    bool done = true;
    for (int i = 0; i < 2 * phase_count; ++i) {
      Phase& phase = phases[i / 2];
      const gemcut_weight& weight = phase.projection.stack(i % 2).weight;
      auto encode = [&](CUtensorMap& map, const void* data, int word_bytes, int64_t strip_bytes,
                        int box_bytes) {
        const int strips = phase.projection.strips;
        return hopper::encode(map, data, word_bytes, false,
                              {strip_bytes / word_bytes, box_bytes / word_bytes},
                              {strips, kMathWarps, strip_bytes}, {call().experts, 1, strips * strip_bytes});
      };
      done &=
          encode(phase.codes[i % 2], weight.codes, 8, code_bytes(weight.format, int64_t(weight.k) * kStrip),
                 code_bytes(weight.format, kStrip * kTile));
      done &= encode(phase.records[i % 2], weight.scales, 4, weight.strip_scale_bytes, record_pitch);
    }
    return done;
  }

  template <auto kKernel>
  int run(const Launcher& launcher, int device) {
    // With fewer stages, an x warp could come to a barrier two phases early.
    if (stages < kInputWarps) return GEMCUT_BAD_ARGUMENT;
    if (!hopper::encode_on(device, [&] { return encode_maps(); })) return GEMCUT_BAD_ARGUMENT;
    const int64_t items = int64_t(call().group_count) * (phases[0].blocks + phases[1].blocks);
    return launcher.run<kKernel>(std::min<int64_t>(launcher.device().multiprocessors, items), kThreads,
                                 kHeaderBytes + stages * stage_bytes, 1, *this);
  }
};

}  // namespace gemcut::experts
