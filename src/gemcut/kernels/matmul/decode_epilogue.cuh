// What the decode kernel does with a finished row of sums: scale, bias, LoRA, and the steps that lie between
// the matmuls of a transformer block (gemcut_fusion). All that it needs is fetched while the block
// multiplies, because a trip to memory at the end would cost as much as a small layer.
#pragma once

#include "decode_schedule.cuh"
#include "lora.cuh"

namespace gemcut::decode {

static_assert(kPassOutputs == 4 * kWarp, "a warp finishes a row of a pass, four outputs to a lane");

// Where the block's `strip` is stored. A gated weight is walked gate, up, gate, up, ...
GEMCUT_DEVICE int stored_strip(const gemcut_matmul& call, int strip) {
  return call.fusion.gated ? strip / 2 + strip % 2 * (call.weight.n / (2 * kStrip)) : strip;
}

struct EpilogueInputs {
  float4 scales[kWarp], biases[kWarp], gains[kWarp];  // of the pass's outputs
  float row_factors[kMaxRows];
};

template <typename Format>
class Epilogue {
  using T = typename Format::Value;

 public:
  GEMCUT_DEVICE Epilogue(const gemcut_matmul& call, EpilogueInputs& inputs, uint8_t* residuals)
      : call_(call), fusion_(call.fusion), inputs_(inputs), residuals_(reinterpret_cast<uint2*>(residuals)) {}

  // One warp, once a pass: what belongs to the weights, which no running kernel writes.
  GEMCUT_DEVICE void fetch_constants(int pass) const {
    const int output = first_output(pass);
    auto scale = [&](int i) { return output_scale<Format>(call_.weight, output + i); };
    inputs_.scales[lane_] = {scale(0), scale(1), scale(2), scale(3)};
    if (fusion_.residual != nullptr && output < call_.weight.n) {
      inputs_.gains[lane_] = *reinterpret_cast<const float4*>(fusion_.gain + output);
    }
    if (fusion_.lora.up != nullptr && output < call_.weight.n) lora::prefetch_up(fusion_.lora, output);
  }

  // The same warp, after the previous kernel has ended.
  GEMCUT_DEVICE void fetch_variables(int pass) const {
    const int output = first_output(pass), n = call_.weight.n;
    if (fusion_.residual != nullptr && output < n && lane_ % 2 == 0) {
      const T* from = static_cast<const T*>(fusion_.residual) + output;
#pragma unroll 1
      for (int row = 0; row < call_.m; ++row) copy_16_bytes(&residuals_[row * kWarp + lane_], from + row * n);
    }
    // Adding -0 changes nothing, not even the sign of a zero.
    auto bias = [&](int i) {
      return call_.bias != nullptr && output + i < n ? load_as_float(call_.bias, call_.bias_type, output + i)
                                                     : -0.f;
    };
    inputs_.biases[lane_] = {bias(0), bias(1), bias(2), bias(3)};
  }

  // The warp that will finish `row`, after the previous kernel has ended.
  GEMCUT_DEVICE void fetch_row_factor(int row) const {
    float factor = 1;
    if (fusion_.x_squares != nullptr) {
      const int quads = fusion_.x_width / (4 * kStrip);
      float sum = 0;
#pragma unroll 2
      for (int i = lane_; i < quads; i += kWarp) {
        const float4 part = reinterpret_cast<const float4*>(fusion_.x_squares)[row * quads + i];
        sum += (part.x + part.y) + (part.z + part.w);
      }
      factor = *fusion_.x_factor *
               rsqrtf(__fdividef(sum_over_lanes<kWarp>(sum), fusion_.x_width) + fusion_.epsilon);
    }
    if (lane_ == 0) inputs_.row_factors[row] = factor;
  }

  // A whole warp, with its lanes' four sums each.
  GEMCUT_DEVICE void write(const float4& sums, int row, int pass, int strips, T* y) const {
    const float4 scale = inputs_.scales[lane_], bias = inputs_.biases[lane_];
    const float factor = inputs_.row_factors[row];
    float values[4] = {sums.x * factor * scale.x + bias.x, sums.y * factor * scale.y + bias.y,
                       sums.z * factor * scale.z + bias.z, sums.w * factor * scale.w + bias.w};
    const int output = first_output(pass);
    if (fusion_.lora.up != nullptr && lane_ / 4 < strips) {
      float added[1][4] = {};
      lora::multiply_up<T>(added, fusion_.lora, row, row, output);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] += added[0][i] * factor;
    }
    const int n = fusion_.gated ? call_.weight.n / 2 : call_.weight.n;  // which leaves the gate's lanes
    const bool mine = lane_ / 4 < strips && output < n;
    const int64_t at = int64_t(row) * n + output;

    if (fusion_.gated) {
#pragma unroll
      for (float& value : values)
        value = activate(value, fusion_.activation) * __shfl_down_sync(kAllLanes, value, 4);
    } else if (fusion_.residual != nullptr) {
      const uint2 old = residuals_[row * kWarp + lane_];
      const float2 first = Pair<T>::widen(old.x), second = Pair<T>::widen(old.y);
      const uint2 stream = {Pair<T>::round(first.x + values[0], first.y + values[1]),
                            Pair<T>::round(second.x + values[2], second.y + values[3])};
      const float2 low = Pair<T>::widen(stream.x), high = Pair<T>::widen(stream.y);
      const float squares =
          sum_over_lanes<4>(low.x * low.x + low.y * low.y + high.x * high.x + high.y * high.y);
      if (mine) *reinterpret_cast<uint2*>(static_cast<T*>(fusion_.residual) + at) = stream;
      if (mine && lane_ % 4 == 0) fusion_.y_squares[at / kStrip] = squares;
      const float4 gain = inputs_.gains[lane_];
      values[0] = low.x * gain.x, values[1] = low.y * gain.y;
      values[2] = high.x * gain.z, values[3] = high.y * gain.w;
    }

    if (mine) store_four(y + int64_t(row) * n, output, n, values);
  }

 private:
  GEMCUT_DEVICE int first_output(int pass) const {
    return stored_strip(call_, pass + lane_ / 4) * kStrip + lane_ % 4 * 4;
  }

  const gemcut_matmul& call_;
  const gemcut_fusion& fusion_;
  EpilogueInputs& inputs_;
  uint2* const residuals_;  // [row][lane]
  const int lane_ = threadIdx.x % kWarp;
};

}  // namespace gemcut::decode
