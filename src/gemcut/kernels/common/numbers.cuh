// 16-bit floats, two to a register.
#pragma once

#include <cstring>

#include "../gemcut.h"
#include "ptx.cuh"

namespace gemcut {

using bfloat16 = __nv_bfloat16;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

__host__ __device__ constexpr int at_most(int limit, int value) { return value < limit ? value : limit; }

template <typename To, typename From>
GEMCUT_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast keeps the size");
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

#if __CUDA_ARCH__ >= 800
constexpr bool kHasBfloat16Arithmetic = true;
#else
constexpr bool kHasBfloat16Arithmetic = false;
#endif

template <typename T>
struct Pair {
  static constexpr bool kHalf = std::is_same_v<T, half>;
  static constexpr int kMantissaBits = kHalf ? 10 : 7;
  static constexpr int kBias = kHalf ? 15 : 127;
  using Native = std::conditional_t<kHalf, half2, __nv_bfloat162>;

  static __host__ __device__ constexpr uint32_t twice(uint32_t bits) { return bits * 0x10001; }
  static __host__ __device__ constexpr uint32_t power_of_two(int e) {
    return twice((kBias + e) << kMantissaBits);
  }

  static GEMCUT_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
    if constexpr (kHalf || kHasBfloat16Arithmetic) {
      return bit_cast<uint32_t>(__hfma2(bit_cast<Native>(a), bit_cast<Native>(b), bit_cast<Native>(c)));
    } else {
      const float2 x = widen(a), y = widen(b), z = widen(c);
      return round(fmaf(x.x, y.x, z.x), fmaf(x.y, y.y, z.y));
    }
  }
  static GEMCUT_DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hmul2(bit_cast<Native>(a), bit_cast<Native>(b)));
  }
  static GEMCUT_DEVICE uint32_t add(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hadd2(bit_cast<Native>(a), bit_cast<Native>(b)));
  }
  // The machine does these two for free, as a mode of the operand.
  static GEMCUT_DEVICE uint32_t both_low(uint32_t a) {
    const Native pair = bit_cast<Native>(a);
    return bit_cast<uint32_t>(Native(pair.x, pair.x));
  }
  static GEMCUT_DEVICE uint32_t both_high(uint32_t a) {
    const Native pair = bit_cast<Native>(a);
    return bit_cast<uint32_t>(Native(pair.y, pair.y));
  }

  static GEMCUT_DEVICE float2 widen(uint32_t a) {
    if constexpr (kHalf) {
      return __half22float2(bit_cast<half2>(a));
    } else {
      return {__uint_as_float(a << 16), __uint_as_float(a & 0xffff0000)};
    }
  }
  static GEMCUT_DEVICE uint32_t round(float low, float high) {
    if constexpr (kHalf) {
      return bit_cast<uint32_t>(__floats2half2_rn(low, high));
    } else {
      return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
    }
  }
};

GEMCUT_DEVICE uint32_t word(const uint4& words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

// The eight 16-bit values of a 16-byte load, as floats.
template <typename T>
struct Eight {
  float values[8];

  GEMCUT_DEVICE explicit Eight(const uint4& words) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = Pair<T>::widen(word(words, i));
      values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
    }
  }

  GEMCUT_DEVICE float operator[](int i) const { return values[i]; }

  // value(0) to value(7), each rounded once.
  template <typename Value>
  static GEMCUT_DEVICE uint4 rounded(Value value) {
    auto two = [&](int i) { return Pair<T>::round(value(i), value(i + 1)); };
    return {two(0), two(2), two(4), two(6)};
  }
};

GEMCUT_DEVICE float4 operator+(const float4& a, const float4& b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Both are x * sigmoid(z): SiLU with z = x, and tanh GELU with z = sqrt(8 / pi) * (x + 0.044715 x^3).
GEMCUT_DEVICE float activate(float x, int activation) {
  const float z = activation == GEMCUT_SILU ? x : x * (1.5957691f + 0.07135481f * x * x);
  return __fdividef(x, 1 + __expf(-z));
}

// Rounds four values into a row of n, from `at` on, a multiple of 4. Drops those past its end.
template <typename T>
GEMCUT_DEVICE void store_four(T* row, int at, int n, const float (&values)[4]) {
  if (n % 4 == 0) {
    *reinterpret_cast<uint2*>(row + at) = {Pair<T>::round(values[0], values[1]),
                                           Pair<T>::round(values[2], values[3])};
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (at + i < n) row[at + i] = T(values[i]);
    }
  }
}

// The sum over each run of kLanes lanes, in every one of them.
template <int kLanes>
GEMCUT_DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <int kLanes>
GEMCUT_DEVICE float max_over_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

// Element i of an array whose type is known only at run time.
GEMCUT_DEVICE float load_as_float(const void* array, int type, int i) {
  if (type == GEMCUT_FLOAT16) return static_cast<const half*>(array)[i];
  if (type == GEMCUT_BFLOAT16) return static_cast<const bfloat16*>(array)[i];
  return static_cast<const float*>(array)[i];
}

}  // namespace gemcut
