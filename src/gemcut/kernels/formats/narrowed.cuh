// 4-bit formats as E4M3 operands of wgmma, for W4A8. ops/w4a8.py has the same arithmetic in PyTorch.
//
// A format's float16 fragments are converted, so the packed copy serves as it is. A tile has one float32
// factor for each output, by which the kernel multiplies that tile's sums:
//
//   int4 in groups of 128   code - zero is exact in E4M3, and the factor is the group's scale
//   smaller groups, NF4     the factor is a power of two, and what is left of each group's scale is rounded
//                           into its weights
//   NVFP4, MXFP4            the fragments hold their scales already. NVFP4's are rounded, MXFP4's are exact
#pragma once

#include <cuda_fp8.h>

#include "all.cuh"

namespace gemcut {

// Fragments are multiplied by 2^kRaise on the way, which takes the largest close to E4M3's 448.
template <typename Format, int kRaise>
class Narrowed {
  static_assert(std::is_same_v<typename Format::Value, half>, "cvt makes E4M3 of float16, not of bfloat16");
  static constexpr int kGroups = Format::kStepsPerScale == 0 ? 0 : kTileSteps / Format::kStepsPerScale;
  static_assert(kGroups != 1 || kRaise == 0, "a tile with one scale is converted as it is");

 public:
  static constexpr int kTileBytes = Format::kTileBytes;
  static constexpr int kSteps = kTile / 32;
  static constexpr float kOutputScale = Format::kOutputScale / (1 << kRaise);

  GEMCUT_DEVICE Narrowed(const gemcut_weight& weight, const Tile& tile, int lane)
      : wide_(weight, tile, lane) {
    if constexpr (kGroups == 1) factors_ = wide_.scales(0);
    if constexpr (kGroups > 1) split_scales();
  }

  // This lane's A operand for 32 inputs. Each 16 lie in the order that gemcut_quantize_rows gives x.
  GEMCUT_DEVICE uint4 fragment(int step) const {
    const uint4 first = scaled(2 * step), second = scaled(2 * step + 1);
    return {four(first.x, first.z), four(first.y, first.w), four(second.x, second.z),
            four(second.y, second.w)};
  }

  // Of output lane / 4, and of the one 8 after it.
  GEMCUT_DEVICE float2 factors() const { return factors_; }

 private:
  static constexpr uint32_t kExponent = 0x7f800000, kOne = 0x3f800000;  // of a float32

  // Each factor is the power of two at or below the output's largest scale, so the ratios are below 2.
  GEMCUT_DEVICE void split_scales() {
    float2 peaks = {0x1p-100f, 0x1p-100f};  // keeps the inverses finite where all scales are zero
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float2 scales = wide_.scales(group);
      peaks = {fmaxf(peaks.x, fabsf(scales.x)), fmaxf(peaks.y, fabsf(scales.y))};
    }
    const uint32_t top = __float_as_uint(peaks.x) & kExponent, bottom = __float_as_uint(peaks.y) & kExponent;
    factors_ = {__uint_as_float(top), __uint_as_float(bottom)};
    auto raised_inverse = [](uint32_t power) { return __uint_as_float(2 * kOne + (kRaise << 23) - power); };
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float2 scales = wide_.scales(group);
      ratios_[group] = Pair<half>::round(scales.x * raised_inverse(top), scales.y * raised_inverse(bottom));
    }
  }

  // The float16 fragment of 16 inputs, with all that its factors lack.
  GEMCUT_DEVICE uint4 scaled(int step) const {
    const uint4 a = wide_.fragment(step);
    if constexpr (kRaise == 0) return a;
    const uint32_t by = kGroups > 1 ? ratios_[step * kGroups / kTileSteps] : Pair<half>::power_of_two(kRaise);
    const uint32_t top = Pair<half>::both_low(by), bottom = Pair<half>::both_high(by);
    return {Pair<half>::multiply(a.x, top), Pair<half>::multiply(a.y, bottom), Pair<half>::multiply(a.z, top),
            Pair<half>::multiply(a.w, bottom)};
  }

  static GEMCUT_DEVICE uint32_t four(uint32_t low, uint32_t high) {
    auto two = [](uint32_t pair) -> uint32_t {
      return __nv_cvt_halfraw2_to_fp8x2(bit_cast<__half2_raw>(pair), __NV_SATFINITE, __NV_E4M3);
    };
    return two(low) | two(high) << 16;
  }

  Format wide_;
  float2 factors_ = {1, 1};
  uint32_t ratios_[kGroups > 1 ? kGroups : 1];  // of each group's two scales to their factors, raised
};

// The same bits as Narrowed<Int4<half, 128>, 0> where there are no zero points, with no conversion. Up to a
// magnitude of 8 the high byte of the float16 (code - 8) * 2^-16 is the E4M3 (code - 8) * 2^-9.
class NarrowedSymmetric {
  using Wide = Int4<half, 128>;

 public:
  static constexpr int kTileBytes = Wide::kTileBytes;
  static constexpr int kSteps = kTile / 32;
  static constexpr float kOutputScale = Wide::kOutputScale;

  GEMCUT_DEVICE NarrowedSymmetric(const gemcut_weight& weight, const Tile& tile, int lane)
      : codes_(tile, lane), factors_(Wide(weight, tile, lane).scales(0)) {}

  GEMCUT_DEVICE uint4 fragment(int step) const {
    const uint32_t first = codes_[2 * step], second = codes_[2 * step + 1];
    return {four<0>(first), four<4>(first), four<0>(second), four<4>(second)};
  }

  GEMCUT_DEVICE float2 factors() const { return factors_; }

 private:
  // The low nibbles of a word, or the high ones.
  template <int kShift>
  static GEMCUT_DEVICE uint32_t four(uint32_t codes) {
    auto two = [](uint32_t bits) {
      constexpr uint32_t kMinusEight = Pair<half>::twice(0x8800);
      return Pair<half>::multiply_add(bits & 0x000f000f << kShift, Pair<half>::power_of_two(8 - kShift),
                                      kMinusEight);
    };
    return __byte_perm(two(codes), two(codes >> 8), 0x7531);
  }

  Nibbles codes_;
  float2 factors_;
};

// Calls body(Tag<Narrowed>()) for this weight. Before they are raised, and with a ratio below 2, fragments
// reach 2^-4 in int4, 2 in NF4, 21 in NVFP4 and 12 in MXFP4, which has range enough as it is.
template <typename Body>
int with_narrowed(const gemcut_weight& weight, Body body) {
  if (weight.format == GEMCUT_INT4 && weight.group == 128)
    return weight.zeros_offset ? body(Tag<Narrowed<Int4<half, 128>, 0>>()) : body(Tag<NarrowedSymmetric>());
  if (weight.format == GEMCUT_INT4 && weight.group == 64) return body(Tag<Narrowed<Int4<half, 64>, 12>>());
  if (weight.format == GEMCUT_INT4 && weight.group == 32) return body(Tag<Narrowed<Int4<half, 32>, 12>>());
  if (weight.format == GEMCUT_NF4) return body(Tag<Narrowed<Nf4<half>, 7>>());
  if (weight.format == GEMCUT_NVFP4) return body(Tag<Narrowed<Nvfp4<half>, 4>>());
  if (weight.format == GEMCUT_MXFP4 && weight.fits_float16) return body(Tag<Narrowed<Mxfp4<half>, 0>>());
  return GEMCUT_BAD_ARGUMENT;
}

}  // namespace gemcut
