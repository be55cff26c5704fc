// The 4-bit floats (E2M1) of NVFP4 and MXFP4.
#pragma once

#include "tile.cuh"

namespace gemcut {

// A step's codes times their outputs' scales, which are a pair of T. The result lacks 2^(bias - 1).
template <typename T>
GEMCUT_DEVICE uint4 scale_e2m1(uint32_t codes, uint32_t scales) {
  // A code's sign, and its exponent as the lowest two exponent bits. A half's start 3 bits higher.
  auto place = [](uint32_t bits) {
    bits &= 0x81c081c0;
    return Pair<T>::kHalf ? bits * 9 & 0x8e008e00 : bits;
  };
  const uint32_t top = Pair<T>::both_low(scales), bottom = Pair<T>::both_high(scales);
  // The packer put three codes a shift away from their place in a bfloat16. The fourth has the bits
  // left over, 10, 11, 13 and 14, and one multiplication moves them to 8, 15, 6 and 7.
  const uint32_t fourth = (codes >> 10 & 0x001b001b) * (1 << 3 | 1 << 8 | 1 << 14);
  return {Pair<T>::multiply(place(codes), top), Pair<T>::multiply(place(codes << 3), bottom),
          Pair<T>::multiply(place(codes << 6), top), Pair<T>::multiply(place(fourth), bottom)};
}

}  // namespace gemcut
