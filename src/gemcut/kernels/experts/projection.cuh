// What the two matmuls for experts share. Each runs twice: up, with the gate and the activation, and down.
//
// Neither can read a weight before it knows the routing. But the up launch lets the down launch start only
// once it has waited itself. By then the routing is final, so the down launch fills its rings with weights
// while the up launch still runs.
#pragma once

#include "../formats/all.cuh"
#include "../matmul/multiply.cuh"
#include "call.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

namespace gemcut::experts {

constexpr int kChunk = 16;                // bytes in a copy
constexpr int kTileRowBytes = kTile * 2;  // of a row of x

// One of the two launches.
struct Projection {
  gemcut_experts call;
  bool is_down, is_gated;
  const uint16_t* x;
  int columns;       // of x
  int record_bytes;  // that come with each tile
  int strip_bytes;   // in a stage: a tile's codes, then its record

  Projection(const gemcut_experts& call, bool is_down)
      : call(call),
        is_down(is_down),
        is_gated(!is_down && call.gate.weight.codes != nullptr),
        x(static_cast<const uint16_t*>(is_down ? call.inner : call.x)),
        columns(is_down ? strips(call.up) * kStrip : call.down.weight.n) {
    const gemcut_weight& own = weight();
    record_bytes = own.record_bytes ? ceil_div(own.record_bytes, kChunk) * kChunk : own.strip_scale_bytes;
    strip_bytes = code_bytes(own.format, kStrip * kTile) + record_bytes;
  }

  // A gated projection's first stack is the gate, and its second is up.
  __host__ __device__ const gemcut_stack& stack(int index) const {
    return is_down ? call.down : is_gated && index == 0 ? call.gate : call.up;
  }
  __host__ __device__ const gemcut_weight& weight() const { return stack(1).weight; }
  __host__ __device__ int tiles() const { return ceil_div(weight().k, kTile); }

  // Calls body(Tag<Format>()).
  template <typename Body>
  int with_its_format(Body body) const {
    gemcut_weight both = weight();
    both.fits_float16 &= stack(0).weight.fits_float16;
    return with_format(both, call.type, body);
  }
};

// From an output's sum to its value.
struct Affine {
  float scale, bias;

  GEMCUT_DEVICE float operator()(float sum) const { return sum * scale + bias; }
};

// A warp's view of one strip of one expert.
template <typename Format>
class Strip {
 public:
  GEMCUT_DEVICE Strip(const Projection& projection, int stack_index, int expert, int strip)
      : p_(projection), weight_(projection.weight()), stack_(projection.stack(stack_index)) {
    const int64_t first = int64_t(expert) * strips(stack_);
    codes_ = stack_.weight.codes + (first + strip) * row_bytes() + lane() * kChunk;
    records_ = stack_.weight.scales + (first + strip) * weight_.strip_scale_bytes + lane() * kChunk;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int output = strip * kStrip + i * 8 + lane() / 4;
      if (output >= weight_.n) {
        scales_[i] = stack_.weight.divides ? INFINITY : 0;  // padding gives zero
        continue;
      }
      scales_[i] = stack_.weight.row_scales ? stack_.weight.row_scales[first * kStrip + output] : 1;
      if (stack_.bias != nullptr) biases_[i] = {stack_.bias, stack_.bias_type, expert * weight_.n + output};
    }
  }

  // Starts to copy a tile to `to`. The missing half of a last tile becomes zero.
  GEMCUT_DEVICE void copy(uint8_t* to, int tile) const {
    const int first = tile * Format::kTileBytes;
    to += lane() * kChunk;
#pragma unroll
    for (int at = 0; at < Format::kTileBytes; at += kWarp * kChunk)
      copy_16_bytes(to + at, codes_ + first + at, at < Format::kTileBytes / 2 || first + at < row_bytes());
    const unsigned record = tile * weight_.record_bytes;  // four of FP8's share a chunk
    copy_if<kChunk>(lane() * kChunk < p_.record_bytes, to + Format::kTileBytes,
                    records_ + record / kChunk * kChunk);
  }

  // That tile, once it has landed at `from`. With `second_half`, steps 0 to 3 are its last 64 inputs.
  GEMCUT_DEVICE Format read(const uint8_t* from, int tile, bool second_half = false) const {
    const uint8_t* last = from + Format::kTileBytes / 2;
    const uint8_t* record = from + Format::kTileBytes + unsigned(tile * weight_.record_bytes) % kChunk;
    return Format(weight_, {{second_half ? last : from, last}, record, second_half}, lane());
  }

  // For this lane's first or second output.
  GEMCUT_DEVICE Affine affine(int i) const {
    const float scale =
        stack_.weight.divides ? Format::kOutputScale / scales_[i] : Format::kOutputScale * scales_[i];
    return {scale, biases_[i].value(stack_.bias_type)};
  }

 private:
  static GEMCUT_DEVICE int lane() { return threadIdx.x % kWarp; }
  GEMCUT_DEVICE int row_bytes() const { return weight_.k * (Format::kTileBytes / kTile); }

  const Projection& p_;
  const gemcut_weight& weight_;
  const gemcut_stack& stack_;
  const uint8_t *codes_, *records_;  // this lane's chunk of the first tile's
  float scales_[2];
  PendingFloat biases_[2];
};

// x is the gate; or up, where there is no gate. The clamps are comparisons, since fminf would lose a NaN.
GEMCUT_DEVICE float activate(const Projection& p, float x, float up) {
  const gemcut_activation& f = p.call.activation;
  x = x > f.limit ? f.limit : x;
  const float square = fminf(x * x, 52);  // the sigmoid has saturated before the polynomial turns
  const float smooth = __fdividef(x, 1 + __expf(-x * (f.linear + square * (f.cubic + square * f.quintic))));
  const float factor = p.is_gated ? (fabsf(up) > f.limit ? copysignf(f.limit, up) : up) + f.offset : 1;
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
