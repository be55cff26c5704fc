// What the matmuls for experts share. Each has two projections: up, with the gate and the activation, and
// down.
//
// Neither can read a weight before it knows the routing. But where they are two launches, up lets down start
// only once it has waited itself. By then the routing is final, so down fills its rings with weights while up
// still runs.
#pragma once

#include <algorithm>

#include "../formats/all.cuh"
#include "../matmul/multiply.cuh"
#include "call.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

namespace gemcut::experts {

constexpr int kChunk = 16;                // bytes in a copy
constexpr int kTileRowBytes = kTile * 2;  // of a row of x

// The bytes of scales that come with each tile.
__host__ __device__ inline int record_pitch(const gemcut_weight& weight) {
  return weight.record_bytes ? (weight.record_bytes + kChunk - 1) & -kChunk : weight.strip_scale_bytes;
}

struct Projection {
  gemcut_experts call;
  bool is_down, is_gated;
  const uint16_t* x;
  int columns;      // of x
  int tiles;        // along K
  int strips;       // of the result
  int strip_bytes;  // in a stage: a tile's codes, then its record
  // The gate's and then up's, or else the only one twice; of the routed experts, and of a shared one.
  gemcut_stack stacks[4];

  Projection() = default;

  Projection(const gemcut_experts& call, bool is_down)
      : call(call),
        is_down(is_down),
        is_gated(!is_down && call.routed.gate.weight.codes != nullptr),
        x(static_cast<const uint16_t*>(is_down ? call.inner : call.x)),
        columns(is_down ? experts::strips(call.routed.up) * kStrip : hidden(call)) {
    for (const bool is_shared : {false, true}) {
      const gemcut_mlp& mlp = is_shared && has_shared(call) ? call.shared : call.routed;
      stacks[2 * is_shared + 1] = is_down ? mlp.down : mlp.up;
      stacks[2 * is_shared] = is_gated ? mlp.gate : stacks[2 * is_shared + 1];
    }
    tiles = ceil_div(weight().k, kTile), strips = experts::strips(stack(0));
    strip_bytes = code_bytes(weight().format, kStrip * kTile) +
                  std::max(record_pitch(weight()), record_pitch(stack(2).weight));
  }

  __host__ __device__ const gemcut_stack& stack(int index) const { return stacks[index]; }
  __host__ __device__ const gemcut_weight& weight() const { return stack(0).weight; }

  // The weight by which one format is picked for all of the stacks.
  gemcut_weight common_weight() const {
    gemcut_weight all = weight();
    for (const gemcut_stack& stack : stacks) all.fits_float16 &= stack.weight.fits_float16;
    return all;
  }

  // Calls body(Tag<Format>()).
  template <typename Body>
  int with_its_format(Body body) const {
    return with_format(common_weight(), call.type, body);
  }
};

// From an output's sum to its value.
struct Affine {
  float scale, bias;

  GEMCUT_DEVICE float operator()(float sum) const { return sum * scale + bias; }
  GEMCUT_DEVICE Affine of_lane(int lane) const {
    return {__shfl_sync(kAllLanes, scale, lane), __shfl_sync(kAllLanes, bias, lane)};
  }
};

// One output's scale and bias, on their way from memory while the sums are made. Padding gives zero.
class PendingAffine {
 public:
  PendingAffine() = default;

  GEMCUT_DEVICE PendingAffine(const gemcut_stack& stack, int expert, int output) {
    const gemcut_weight& weight = stack.weight;
    scale_ = weight.divides ? INFINITY : 0;
    if (output >= weight.n) return;
    scale_ = weight.row_scales ? weight.row_scales[int64_t(expert) * strips(stack) * kStrip + output] : 1;
    if (stack.bias != nullptr) bias_ = {stack.bias, stack.bias_type, expert * weight.n + output};
  }

  // For sums that lack `output_scale`, the power of two of their format.
  GEMCUT_DEVICE Affine value(const gemcut_stack& stack, float output_scale) const {
    return {stack.weight.divides ? output_scale / scale_ : output_scale * scale_,
            bias_.value(stack.bias_type)};
  }

 private:
  float scale_ = 0;
  PendingFloat bias_;
};

// One strip of a stack, as a warp copies it to shared memory.
template <typename Format>
class Strip {
 public:
  // `index` counts through all the experts' strips.
  GEMCUT_DEVICE Strip(const gemcut_weight& weight, int index)
      : weight_(weight),
        codes_(weight.codes + int64_t(index) * row_bytes() + own()),
        records_(weight.scales + int64_t(index) * weight.strip_scale_bytes + own()) {}

  // Starts to copy a tile, whose record takes at most a chunk a lane.
  GEMCUT_DEVICE void copy(uint8_t* codes, uint8_t* records, int tile) const {
    const int first = tile * Format::kTileBytes;
#pragma unroll
    for (int at = 0; at < Format::kTileBytes; at += kWarp * kChunk)
      copy_if<kChunk>(at < Format::kTileBytes / 2 || at < row_bytes() - first, codes + own() + at,
                      codes_ + first + at);
    const unsigned record = tile * weight_.record_bytes;  // four of FP8's share a chunk
    copy_if<kChunk>(own() < record_pitch(weight_), records + own(), records_ + record / kChunk * kChunk);
  }

  // From where the records landed to the first one.
  static GEMCUT_DEVICE int record_offset(const gemcut_weight& weight, int tile) {
    return Format::kTileBytes > 1024 ? unsigned(tile * weight.record_bytes) % kChunk : 0;
  }

 private:
  static GEMCUT_DEVICE int own() { return threadIdx.x % kWarp * kChunk; }
  GEMCUT_DEVICE int row_bytes() const { return weight_.k * (Format::kTileBytes / kTile); }

  const gemcut_weight& weight_;
  const uint8_t *codes_, *records_;  // this lane's chunk of the first tile's
};

// A tile in shared memory. With `second_half`, steps 0 to 3 are its last 64 inputs.
template <typename Format>
GEMCUT_DEVICE Format read_tile(const gemcut_weight& weight, const uint8_t* codes, const uint8_t* record,
                               int lane, bool second_half = false) {
  const uint8_t* last = codes + Format::kTileBytes / 2;
  return Format(weight, {{second_half ? last : codes, last}, record, second_half}, lane);
}

// x is the gate; or up, where there is no gate. The clamps are comparisons, since fminf would lose a NaN.
GEMCUT_DEVICE float activate(const gemcut_activation& f, bool is_gated, float x, float up) {
  x = x > f.limit ? f.limit : x;
  const float square = fminf(x * x, 52);  // the sigmoid has saturated before the polynomial turns
  const float smooth = __fdividef(x, 1 + __expf(-x * (f.linear + square * (f.cubic + square * f.quintic))));
  const float factor = is_gated ? (fabsf(up) > f.limit ? copysignf(f.limit, up) : up) + f.offset : 1;
  return (f.squared_relu ? (x < 0 ? 0 : x * x) : smooth) * factor;
}

// Calls launch(launcher, projection) for up and then for down.
template <typename Launch>
int launch_both(gemcut_queue queue, const gemcut_experts& call, Launch launch) {
  const Launcher launcher(queue);
  if (launcher.status() != 0) return launcher.status();
  if (launcher.device().code < 80) return GEMCUT_UNSUPPORTED_DEVICE;
  const int status = launch(launcher, Projection(call, false));
  return status != 0 ? status : launch(launcher, Projection(call, true));
}

}  // namespace gemcut::experts

#endif
