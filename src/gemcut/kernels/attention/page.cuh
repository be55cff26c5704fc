// The paged KV cache, and the way from a page to tensor-core operands.
//
// A layer's cache is [pages, key heads, 32 rows, kDim]: the keys of 16 tokens, then their values. kDim is the
// head size rounded up to 64, 128, 256 or 512, and the rest is zero. Elements are 16-bit or E4M3. In E4M3
// each 16 dimensions are stored as 0, 8, 1, 9, ..., so that ldmatrix, which moves two bytes at a time, leaves
// every operand in a register's even or odd bytes, transposed or not.
#pragma once

#include <cuda_fp8.h>

#include <cmath>

#include "../common/launch.cuh"
#include "../formats/fp8.cuh"

namespace gemcut::attention {

constexpr int kPage = GEMCUT_PAGE_TOKENS;

// Where a head of a token lies in qkv. Heads are counted as queries, then keys, then values.
template <typename T>
GEMCUT_DEVICE T* head_in_qkv(const gemcut_attention& a, int row, int head) {
  const int gates = a.gated ? a.heads : 0, cached = a.borrows ? 0 : a.key_heads * (a.keys_are_values ? 1 : 2);
  if (a.keys_are_values && head >= a.heads + a.key_heads) head -= a.key_heads;
  const int place = head + min(head, gates);
  return static_cast<T*>(a.qkv) + (int64_t(row) * (a.heads + gates + cached) + place) * a.head_size;
}

// 16 rows of kDim elements in shared memory: a page's keys or values, or 16 queries.
template <typename T, int kWidth, bool kFp8>
struct Rows {
  using Value = T;
  static constexpr int kDim = kWidth;
  static constexpr bool kIsFp8 = kFp8;
  static constexpr int kRowBytes = kDim * (kFp8 ? 1 : 2);
  static constexpr int kBytes = kPage * kRowBytes;
  static constexpr int kChunks = kRowBytes / 16;  // of 16 bytes, in a row

  // wgmma's 128-byte swizzle, in which ldmatrix too finds its eight rows in different banks: eight rows of
  // 128 bytes lie together, each with its chunks XORed by its number.
  static GEMCUT_DEVICE int offset(int row, int chunk) {
    if constexpr (kChunks < 8) return row * kRowBytes + (chunk ^ row / 2 % 4) * 16;
    return row / 8 * 8 * kRowBytes + chunk / 8 * 1024 + row % 8 * 128 + (chunk % 8 ^ row % 8) * 16;
  }

  static GEMCUT_DEVICE uint8_t* page_of(void* pages, int page, int key_head, int key_heads) {
    return static_cast<uint8_t*>(pages) + (int64_t(page) * key_heads + key_head) * (2 * kBytes);
  }

  // One warp starts to copy kCount rows, the first of them that of `first_token`. Tokens outside [begin, end)
  // become zero: they may be anything, and a weight of 0 would not cancel a NaN.
  template <int kCount>
  static GEMCUT_DEVICE void copy(uint8_t* to, const uint8_t* from, int first_token, int begin, int end,
                                 int lane) {
#pragma unroll
    for (int i = 0; i < kCount * kChunks / kWarp; ++i) {
      const unsigned chunk = i * kWarp + unsigned(lane) % kWarp, row = chunk / kChunks;
      const int token = first_token + row;
      copy_16_bytes(to + offset(row, chunk % kChunks), from + chunk * 16, token >= begin && token < end);
    }
  }

  // The 16 rows x 16 dimensions of a step, as 8 x 8 matrices: x and y are rows 0-7, and x and z are
  // dimensions 0-7. A lane holds two dimensions of row lane / 4, or if transposed two rows of dimension lane
  // / 4.
  template <bool kTransposed>
  static GEMCUT_DEVICE uint4 square(const uint8_t* rows, int step, unsigned lane) {
    if constexpr (kFp8) {
      const uint2 codes = load_two_matrices<kTransposed>(rows + offset(lane % 16, step));
      constexpr uint32_t kEven = 0xa280, kOdd = 0xb391;
      return {widen_e4m3<T>(codes.x, kEven), widen_e4m3<T>(codes.x, kOdd), widen_e4m3<T>(codes.y, kEven),
              widen_e4m3<T>(codes.y, kOdd)};
    } else {
      const int row = lane % 8 + lane / 16 % 2 * 8;
      return load_four_matrices<kTransposed>(rows + step / 4 * 1024 +
                                             offset(row, step % 4 * 2 + lane / 8 % 2));
    }
  }

  // Two neighbouring dimensions as the cache would give them back.
  static GEMCUT_DEVICE float2 rounded(float2 pair) {
    if constexpr (kFp8) {
      return Pair<half>::widen(widen_e4m3<half>(to_e4m3(pair), 0x9180));
    } else {
      return Pair<T>::widen(Pair<T>::round(pair.x, pair.y));
    }
  }

  // Writes dimensions `even` and `even + 1` of a row in global memory.
  static GEMCUT_DEVICE void store(uint8_t* row, unsigned even, float2 pair) {
    if constexpr (kFp8) {
      const uint32_t codes = to_e4m3(pair);
      uint8_t* to = row + even / 16 * 16 + even % 8 * 2 + even / 8 % 2;
      to[0] = codes, to[2] = codes >> 8;
    } else {
      reinterpret_cast<uint32_t*>(row)[even / 2] = Pair<T>::round(pair.x, pair.y);
    }
  }

 private:
  static GEMCUT_DEVICE uint32_t to_e4m3(float2 pair) {
    return __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
  }
};

// Checks a call, and runs body(launcher, Tag<Rows>()) with the Rows of its cache.
template <typename Body>
int launch(const gemcut_queue& queue, const gemcut_attention& a, Body body) {
  if (a.rows < 1 || a.key_heads < 1 || a.heads < 1 || a.heads % a.key_heads != 0 || a.head_size < 8 ||
      a.head_size % 8 != 0 || a.head_size > 512 || a.rotary_size % 4 != 0 || a.rotary_size > a.head_size ||
      !(a.scale > 0) || a.window < 0 || (a.sharpening != 0 && a.sharpening_period < 1) ||
      uintptr_t(a.qkv) % 16 != 0 || uintptr_t(a.spans) % 16 != 0) {
    return GEMCUT_BAD_ARGUMENT;
  }
  const Launcher launcher(queue);
  if (launcher.status() != 0) return launcher.status();
  if (launcher.device().code < 80) return GEMCUT_UNSUPPORTED_DEVICE;
  return with_type(a.type, [&](auto type) {
    auto with_width = [&](auto width) {
      using T = typename decltype(type)::Type;
      constexpr int kDim = decltype(width)::value;
      return a.fp8 ? body(launcher, Tag<Rows<T, kDim, true>>()) : body(launcher, Tag<Rows<T, kDim, false>>());
    };
    if (a.head_size <= 64) return with_width(Constant<64>());
    if (a.head_size <= 128) return with_width(Constant<128>());
    if (a.head_size <= 256) return with_width(Constant<256>());
    return with_width(Constant<512>());
  });
}

}  // namespace gemcut::attention
