// One decoding step's attention: per-head norm, rotary embedding, cache write, softmax(q K^T) V.
//
// A block takes one row of the batch, up to 8 query heads that share a key head, and one share of the
// cached tokens. How many shares there are follows the tokens in the cache, which the kernel reads from
// memory, so one CUDA graph serves every step; spare blocks leave at once. A warp takes 16 tokens at a
// time, from global memory straight into tensor-core operands. Its first 16 are loaded while the
// previous kernel still runs. The new token is not read back from the cache, but merged in at the end.
// The block that finishes last merges the shares, in their own order. Needs sm_80.
#include <algorithm>
#include <cmath>

#include "../common/launch.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

namespace gemcut::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kHeads = 8;  // the columns of an MMA
constexpr int kWarpTokens = 16;
constexpr int kBlockTokens = kWarps * kWarpTokens;

constexpr float kNoScore = -1e30f;  // finite, so that the difference of two is 0

// Attention over some of the tokens, not yet divided by its total. Scores are in units of log 2.
template <int kCount>
struct Part {
  float peak = kNoScore, total = 0;
  float values[kCount] = {};  // this lane's

  // Stored as the head's values, then peak and total, then padding.
  static GEMCUT_DEVICE Part load(const volatile float* from, int lane) {
    Part part{from[kCount * kWarp], from[kCount * kWarp + 1]};
#pragma unroll
    for (int i = 0; i < kCount; ++i) part.values[i] = from[i * kWarp + lane];
    return part;
  }

  GEMCUT_DEVICE void store(float* to, int lane) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[i * kWarp + lane] = values[i];
    if (lane == 0) to[kCount * kWarp] = peak, to[kCount * kWarp + 1] = total;
  }

  GEMCUT_DEVICE void merge(const Part& other) {
    const float top = fmaxf(peak, other.peak), mine = exp2f(peak - top), theirs = exp2f(other.peak - top);
    peak = top;
    total = total * mine + other.total * theirs;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = values[i] * mine + other.values[i] * theirs;
  }
};

// One head of the new token; element i of a lane is dimension 32 i + lane.
template <typename T, int kDim>
struct Head {
  static constexpr int kCount = kDim / kWarp;
  float values[kCount] = {};

  static GEMCUT_DEVICE Head load(const void* array, int64_t index, int lane) {
    Head head;
    if (array == nullptr) return head;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      head.values[i] = static_cast<const T*>(array)[index * kDim + i * kWarp + lane];
    return head;
  }

  GEMCUT_DEVICE void store(T* to, int lane) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[i * kWarp + lane] = values[i];
  }

  GEMCUT_DEVICE float dot(const Head& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += values[i] * other.values[i];
    return sum_over_lanes<kWarp>(sum);
  }

  // These two round where transformers does, so that keys match those that it cached for the prompt.
  GEMCUT_DEVICE void normalize(const Head& gain, float epsilon) {
    const float factor = rsqrtf(dot(*this) / kDim + epsilon);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = rounded(rounded(values[i] * factor) * gain.values[i]);
  }

  GEMCUT_DEVICE void rotate(const Head& cos, const Head& sin) {
    const Head old = *this;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float partner = i < kCount / 2 ? -old.values[i + kCount / 2] : old.values[i - kCount / 2];
      values[i] = rounded(rounded(old.values[i] * cos.values[i]) + rounded(partner * sin.values[i]));
    }
  }

  static GEMCUT_DEVICE float rounded(float value) { return T(value); }
};

// A warp's walk over cached tokens. Scores come out as heads x tokens, which is already the B operand
// of values^T x weights^T. A dot product does not mind the order of dimensions, so loads are 16 bytes.
template <typename T, int kDim>
class Walk {
  static constexpr int kRowLoads = kDim / 8;

 public:
  GEMCUT_DEVICE Walk(const T* keys, const T* values, int first, int end)
      : keys_(reinterpret_cast<const uint4*>(keys)),
        values_(reinterpret_cast<const uint4*>(values)),
        token_(first),
        end_(end) {
    load_keys(first), load_values(first);
  }

  // `query` is that of head lane / 4.
  GEMCUT_DEVICE void run(const T* query, float scale) {
    uint4 q[kDim / 32];
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i) q[i] = reinterpret_cast<const uint4*>(query)[i * 4 + quad_];
    for (; token_ < end_; token_ += kBlockTokens) {
      float scores[2][4] = {};
#pragma unroll
      for (int i = 0; i < kDim / 32; ++i) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          mma<T>(scores[h], {q[i].x, 0, q[i].y, 0}, {k_[h][i].x, k_[h][i].y});
          mma<T>(scores[h], {q[i].z, 0, q[i].w, 0}, {k_[h][i].z, k_[h][i].w});
        }
      }
      load_keys(token_ + kBlockTokens);
      add_values(soften(scores, scale));
      load_values(token_ + kBlockTokens);
    }
  }

  // As a Part for each head.
  GEMCUT_DEVICE void store(float (*parts)[kDim + GEMCUT_PART_TAIL]) const {
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
#pragma unroll
      for (int e = 0; e < 4; ++e)
        parts[2 * quad_ + e % 2][i / 4 * 64 + group_ * 8 + i % 4 * 2 + e / 2] = sums_[i][e];
    }
    const float total = sum_over_lanes<4>(total_);
    if (quad_ == 0) parts[group_][kDim] = peak_, parts[group_][kDim + 1] = total;
  }

 private:
  // Tokens past the end read the last one, and get no weight.
  GEMCUT_DEVICE void load_keys(int token) {
    if (token >= end_) return;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const uint4* row = keys_ + min(token + h * 8 + group_, end_ - 1) * kRowLoads;
#pragma unroll
      for (int i = 0; i < kDim / 32; ++i) k_[h][i] = __ldcg(row + i * 4 + quad_);
    }
  }

  GEMCUT_DEVICE void load_values(int token) {
    if (token >= end_) return;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint4* row = values_ + min(token + own_token(j), end_ - 1) * kRowLoads;
#pragma unroll
      for (int i = 0; i < kDim / 64; ++i) v_[j][i] = __ldcg(row + i * 8 + group_);
    }
  }

  // Turns scores into weights, and rescales what has been summed to the new peak.
  GEMCUT_DEVICE uint2 soften(const float (&scores)[2][4], float scale) {
    float own[4], top = peak_;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      own[j] = token_ + own_token(j) < end_ ? scores[j / 2][j % 2] * scale : -INFINITY;
      top = fmaxf(top, own[j]);
    }
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
    const float shrink = exp2f(peak_ - top);
    peak_ = top;
    total_ *= shrink;
#pragma unroll
    for (float& score : own) total_ += score = exp2f(score - top);
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const float factor = __shfl_sync(kAllLanes, shrink, (2 * quad_ + e) * 4);
#pragma unroll
      for (auto& sums : sums_) sums[e] *= factor, sums[e + 2] *= factor;
    }
    return {Pair<T>::round(own[0], own[1]), Pair<T>::round(own[2], own[3])};
  }

  GEMCUT_DEVICE void add_values(const uint2& weights) {
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      // A word holds two dimensions of a token, and an operand register two tokens of a dimension.
      auto turn = [&](int j, uint32_t selector) {
        return __byte_perm(word(v_[j][i / 4], i % 4), word(v_[j + 1][i / 4], i % 4), selector);
      };
      mma<T>(sums_[i], {turn(0, 0x5410), turn(0, 0x7632), turn(2, 0x5410), turn(2, 0x7632)}, weights);
    }
  }

  GEMCUT_DEVICE int own_token(int j) const { return j / 2 * 8 + 2 * quad_ + j % 2; }

  const int group_ = threadIdx.x % kWarp / 4, quad_ = threadIdx.x % 4;
  const uint4 *const keys_, *const values_;
  int token_;
  const int end_;
  uint4 k_[2][kDim / 32], v_[4][kDim / 64];
  float sums_[kDim / 16][4] = {}, peak_ = kNoScore, total_ = 0;
};

// Whether every other share has been stored. The counter is back at 0 afterwards.
GEMCUT_DEVICE bool is_last(unsigned* counter, int shares) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(counter, shares - 1) == shares - 1;
    __threadfence();
  }
  return __syncthreads_or(last);
}

template <typename T, int kDim>
__global__ void __launch_bounds__(kWarps* kWarp, 3)
    attention_kernel(const __grid_constant__ gemcut_attention a) {
  using Vector = Head<T, kDim>;
  using Result = Part<Vector::kCount>;
  constexpr int kPartFloats = kDim + GEMCUT_PART_TAIL, kWarpHeads = kHeads / kWarps;
  __shared__ __align__(16) T queries[kHeads][kDim + 32];  // + 32 spreads heads over banks
  __shared__ float parts[kWarps][kHeads][kPartFloats];

  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, share = blockIdx.x, row = blockIdx.z;
  const int group = a.heads / a.key_heads, bundles = ceil_div(group, kHeads);
  const int key_head = blockIdx.y / bundles, bundle = blockIdx.y % bundles;
  const int first_head = key_head * group + bundle * kHeads, heads = min(kHeads, group - bundle * kHeads);

  const int length = *a.length, start = a.starts[row];
  const int begin = a.window != 0 ? max(start, length + 1 - a.window) : start;
  const int share_tokens = max(1, ceil_div(length - begin, kBlockTokens * gridDim.x)) * kBlockTokens;
  const int shares = max(1, ceil_div(length - begin, share_tokens)), first = begin + share * share_tokens;
  if (share >= shares) return;

  const int64_t cache_at = (int64_t(row) * a.key_heads + key_head) * a.capacity * kDim;
  T *keys = static_cast<T*>(a.keys) + cache_at, *values = static_cast<T*>(a.values) + cache_at;
  Walk<T, kDim> walk(keys, values, first + warp * kWarpTokens, min(length, first + share_tokens));
  const Vector cos = Vector::load(a.cos, length - start, lane),
               sin = Vector::load(a.sin, length - start, lane);
  const Vector query_gain = Vector::load(a.query_gain, 0, lane), key_gain = Vector::load(a.key_gain, 0, lane);
  wait_for_previous_kernel();
  let_next_kernel_start();  // only now: beside the previous kernel's blocks, its own would spread unevenly

  // The new token. A warp prepares heads warp and warp + 4, and will finish them too.
  const int64_t row_heads = int64_t(row) * (a.heads + 2 * a.key_heads);
  Vector key = Vector::load(a.qkv, row_heads + a.heads + key_head, lane), own[kWarpHeads];
  const Vector value = Vector::load(a.qkv, row_heads + a.heads + a.key_heads + key_head, lane);
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) {
    if (i * kWarps + warp < heads)
      own[i] = Vector::load(a.qkv, row_heads + first_head + i * kWarps + warp, lane);
  }
  auto prepare = [&](Vector& head, const Vector& gain) {
    if (a.key_gain != nullptr) head.normalize(gain, a.epsilon);
    if (a.cos != nullptr) head.rotate(cos, sin);
  };
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i)
    prepare(own[i], query_gain), own[i].store(queries[i * kWarps + warp], lane);
  __syncthreads();

  const float scale = a.scale * float(M_LOG2E);
  Result results[kWarpHeads];
  if (share == 0) {
    prepare(key, key_gain);
    if (bundle == 0 && warp == 0)
      key.store(keys + length * kDim, lane), value.store(values + length * kDim, lane);
#pragma unroll
    for (int i = 0; i < kWarpHeads; ++i) {
      results[i].peak = own[i].dot(key) * scale, results[i].total = 1;
      memcpy(results[i].values, value.values, sizeof(value.values));
    }
  }
  walk.run(queries[lane / 4], scale);
  walk.store(parts[warp]);
  __syncthreads();

  auto stored = [&](int head, int index) {
    return a.parts + ((int64_t(row) * a.heads + first_head + head) * gridDim.x + index) * kPartFloats;
  };
  auto finish = [&](const Result& result, int head) {
    T* to = static_cast<T*>(a.out) + (int64_t(row) * a.heads + first_head + head) * kDim;
#pragma unroll
    for (int i = 0; i < Vector::kCount; ++i)
      to[i * kWarp + lane] = __fdividef(result.values[i], result.total);
  };
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) {
    const int head = i * kWarps + warp;
    if (head >= heads) break;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) results[i].merge(Result::load(parts[other][head], lane));
    shares == 1 ? finish(results[i], head) : results[i].store(stored(head, share), lane);
  }
  if (shares == 1 || !is_last(a.counters + row * gridDim.y + blockIdx.y, shares)) return;

  for (int head = warp; head < heads; head += kWarps) {
    Result result;
    for (int next = 0; next < shares; next += 16) {
      Result batch[16];  // loaded together, so that they cost one trip to L2
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (next + i < shares) batch[i] = Result::load(stored(head, next + i), lane);
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (next + i < shares) result.merge(batch[i]);
      }
    }
    finish(result, head);
  }
}

}  // namespace
}  // namespace gemcut::attention

int gemcut_attend(gemcut_queue queue, const gemcut_attention* a) {
  using namespace gemcut;
  using namespace gemcut::attention;
  if (a->batch < 1 || a->key_heads < 1 || a->heads % a->key_heads != 0 || a->capacity < 1 ||
      a->most_shares < 1) {
    return GEMCUT_BAD_ARGUMENT;
  }
  const Launcher launcher(queue);
  if (launcher.status() != 0) return launcher.status();
  if (launcher.device().code < 80) return GEMCUT_UNSUPPORTED_DEVICE;

  // Two blocks to a multiprocessor have enough loads in flight to keep memory busy.
  const int bundles = a->key_heads * ceil_div(a->heads / a->key_heads, kHeads);
  const int wanted = 2 * launcher.device().multiprocessors / (bundles * a->batch);
  const int tokens = a->window != 0 ? std::min(a->window, a->capacity) : a->capacity;
  const int shares = std::clamp(wanted, 1, std::min(a->most_shares, ceil_div(tokens, kBlockTokens)));
  const dim3 grid(shares, bundles, a->batch);
  return with_type(a->type, [&](auto tag) -> int {
    using T = typename decltype(tag)::Type;
    if (a->head_size == 64) return launcher.run<attention_kernel<T, 64>>(grid, kWarps * kWarp, 0, 1, *a);
    if (a->head_size == 128) return launcher.run<attention_kernel<T, 128>>(grid, kWarps * kWarp, 0, 1, *a);
    return GEMCUT_BAD_ARGUMENT;
  });
}

#else

int gemcut_attend(gemcut_queue, const gemcut_attention*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
