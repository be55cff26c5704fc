// A new token's queries, keys and values before attention: per-head RMS norm, rotary embedding, cache write.
#pragma once

#include "page.cuh"

namespace gemcut::attention {

// One head, held by a warp. Pair i of a lane is dimensions 64 i + 2 lane and the next.
template <int kDim>
struct Head {
  static constexpr int kPairs = kDim / (2 * kWarp);
  float2 pairs[kPairs] = {};

  static GEMCUT_DEVICE int index(int i) { return i * kWarp + threadIdx.x % kWarp; }  // among the head's pairs

  // Dimensions from `size` on are zero.
  template <typename T>
  static GEMCUT_DEVICE Head load(const T* from, int size = kDim) {
    Head head;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (2 * index(i) >= size) continue;
      if constexpr (std::is_same_v<T, float>) {
        head.pairs[i] = reinterpret_cast<const float2*>(from)[index(i)];
      } else {
        head.pairs[i] = Pair<T>::widen(reinterpret_cast<const uint32_t*>(from)[index(i)]);
      }
    }
    return head;
  }

  template <typename T>
  GEMCUT_DEVICE void store(T* to, int size = kDim) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (2 * index(i) >= size) continue;
      if constexpr (std::is_same_v<T, float>) {
        reinterpret_cast<float2*>(to)[index(i)] = pairs[i];
      } else {
        reinterpret_cast<uint32_t*>(to)[index(i)] = Pair<T>::round(pairs[i].x, pairs[i].y);
      }
    }
  }

  GEMCUT_DEVICE float dot(const Head& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) sum += pairs[i].x * other.pairs[i].x + pairs[i].y * other.pairs[i].y;
    return sum_over_lanes<kWarp>(sum);
  }

  GEMCUT_DEVICE void multiply(float factor) {
#pragma unroll
    for (float2& pair : pairs) pair.x *= factor, pair.y *= factor;
  }
};

// Cosine and sine of any angle. sincosf needs local memory for large ones, so the whole turns go first, with
// 1 / (2 pi) in two floats.
GEMCUT_DEVICE float2 unit_vector(float angle) {
  constexpr float kHigh = 0.5 * M_1_PI, kLow = 0.5 * M_1_PI - double(kHigh);
  const float turns = fmaf(angle, kLow, fmaf(angle, kHigh, -rintf(angle * kHigh)));
  float2 result;
  sincospif(2 * turns, &result.y, &result.x);
  return result;
}

// All that a warp needs to prepare the heads of one token. Making it reads nothing that a running kernel
// writes.
template <typename Cache>
class Token {
  static constexpr int kDim = Cache::kDim;
  using T = typename Cache::Value;
  using Vector = Head<kDim>;

 public:
  // `scratch` is kDim floats of shared memory for this warp.
  GEMCUT_DEVICE Token(const gemcut_attention& a, int row, float* scratch)
      : a_(a), row_(row), scratch_(scratch) {
    if (a.query_gain != nullptr) {
      query_gain_ = Vector::load(a.query_gain, a.head_size);
      key_gain_ = Vector::load(a.key_gain, a.head_size);
    }
    if (a.sharpening != 0)
      sharpness_ += a.sharpening * __logf(1 + (a.positions[row] + a.sharpening_lead) / a.sharpening_period);
    const float position = a.positions[row];
    const int half = a.rotary_size / 4;  // in pairs
#pragma unroll
    for (int i = 0; i < Vector::kPairs; ++i) {
      const int pair = Vector::index(i);
      cos_.pairs[i] = {1, 1}, partners_[i] = pair;
      if (pair >= 2 * half) continue;
      const bool is_low = pair < half;
      const int frequency = a.interleaved ? pair : 2 * (is_low ? pair : pair - half);
      // The product is rounded to float32, as in transformers. At long positions that shows.
      const float2 first = unit_vector(__fmul_rn(position, a.frequencies[frequency]));
      const float2 second = unit_vector(__fmul_rn(position, a.frequencies[frequency + !a.interleaved]));
      const float scale = a.rotary_scale;
      cos_.pairs[i] = {first.x * scale, second.x * scale};
      sin_.pairs[i] = {first.y * (a.interleaved || is_low ? -scale : scale),
                       second.y * (!a.interleaved && is_low ? -scale : scale)};
      partners_[i] = is_low ? pair + half : pair - half;
    }
  }

  GEMCUT_DEVICE T* address(int head) const { return head_in_qkv<T>(a_, row_, head); }

  GEMCUT_DEVICE Vector load(int head) const { return Vector::load(address(head), a_.head_size); }

  GEMCUT_DEVICE void prepare_query(Vector& query) const {
    normalize(query, query_gain_), rotate(query), query.multiply(sharpness_);
  }

  // These two leave what the cache will hold.
  GEMCUT_DEVICE void prepare_key(Vector& key) const {
    normalize(key, key_gain_), rotate(key), round_for_cache(key, a_.key_scale);
  }
  GEMCUT_DEVICE void prepare_value(Vector& value) const {
    if (a_.normed_values) divide_by_rms(value);
    round_for_cache(value, a_.value_scale);
  }

  // `row` is one of the page's 32.
  static GEMCUT_DEVICE void write(const Vector& head, uint8_t* page, int row) {
#pragma unroll
    for (int i = 0; i < Vector::kPairs; ++i)
      Cache::store(page + row * Cache::kRowBytes, 2 * Vector::index(i), head.pairs[i]);
  }

 private:
  GEMCUT_DEVICE void divide_by_rms(Vector& head) const {
    head.multiply(rsqrtf(__fdividef(head.dot(head), a_.head_size) + a_.epsilon));
  }

  GEMCUT_DEVICE void normalize(Vector& head, const Vector& gain) const {
    if (a_.query_gain == nullptr) return;
    divide_by_rms(head);
#pragma unroll
    for (int i = 0; i < Vector::kPairs; ++i) {
      head.pairs[i].x *= gain.pairs[i].x + a_.gain_offset,
          head.pairs[i].y *= gain.pairs[i].y + a_.gain_offset;
    }
  }

  // A dimension's partner may be in any lane and register, so it comes through shared memory.
  GEMCUT_DEVICE void rotate(Vector& head) const {
    if (a_.rotary_size == 0) return;
    __syncwarp();
    head.store(scratch_);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Vector::kPairs; ++i) {
      float2& own = head.pairs[i];
      const float2 other =
          a_.interleaved ? float2{own.y, own.x} : reinterpret_cast<float2*>(scratch_)[partners_[i]];
      own = {own.x * cos_.pairs[i].x + other.x * sin_.pairs[i].x,
             own.y * cos_.pairs[i].y + other.y * sin_.pairs[i].y};
    }
  }

  static GEMCUT_DEVICE void round_for_cache(Vector& head, float scale) {
    head.multiply(__frcp_rn(scale));
#pragma unroll
    for (float2& pair : head.pairs) pair = Cache::rounded(pair);
  }

  const gemcut_attention& a_;
  const int row_;
  float* const scratch_;
  Vector query_gain_, key_gain_, cos_, sin_;  // a sine has its term's sign
  int partners_[Vector::kPairs];
  float sharpness_ = 1;
};

}  // namespace gemcut::attention
