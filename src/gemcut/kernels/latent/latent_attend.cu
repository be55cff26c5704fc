// Causal attention over the paged cache of latents, for prefill and decoding alike.
//
// A span's queries form a matrix whose rows are (token, head), and a block takes 16 or 32. Such rows are
// too long for one warp's registers, so the four warps share the dimensions: each has a quarter of the latent
// and of the rotary part, in the queries, in the sums and in a ring of pages of its own. They meet once a
// page, to add up the scores, and each then does the softmax for itself. A decoding token's pages are shared
// among blocks (split-KV), whose parts a second kernel merges in their own order. Needs sm_80.
#include "../common/launch.cuh"
#include "latent.h"

#ifndef GEMCUT_NO_WARP_BF16_MMA

#include "../attention/softmax.cuh"
#include "entry.cuh"

namespace gemcut::latent {
namespace {

using attention::kNoScore;

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
constexpr int kMostTiles = GEMCUT_LATENT_ROWS / 16;
constexpr int kFewTiles = 8;  // in a batch that leaves the GPU almost idle
constexpr int kOwnLatent = kLatent / kWarps, kOwnRotary = kRotary / kWarps;
constexpr int kSteps = kOwnLatent / 16;  // and one more for the rotary part
constexpr int kSlots = 4;
constexpr int kPartFloats = kLatent + GEMCUT_PART_TAIL;  // values, peak, total, padding
// A peak moves only for a score this far above it, in units of log 2, so the sums are seldom rescaled.
constexpr float kHeadroom = 6;
static_assert(kOwnRotary == 16, "a warp's rotary part is one step of an MMA");

template <typename T>
struct Shared {
  T rings[kWarps][kSlots][kPage][kOwnLatent + kOwnRotary + 8];  // + 8 spreads tokens over banks
  float4 scores[2][kWarps][2 * kMostTiles][kWarp];              // of even and odd pages
};

// With few blocks latency counts, and each takes 16 rows and as little as one page.
__host__ __device__ inline int row_tiles(const gemcut_latent_attention& a) {
  return a.span_tokens == 1 && a.span_count * ceil_div(a.heads, 16) <= kFewTiles ? 1 : kMostTiles;
}

GEMCUT_DEVICE int pages_in_share(const gemcut_latent_attention& a, int tokens) {
  return max(row_tiles(a), ceil_div(ceil_div(tokens, kPage), a.shares));
}

GEMCUT_DEVICE float* part_of(const gemcut_latent_attention& a, int span, int head, int share) {
  return a.parts + ((int64_t(span) * a.heads + head) * a.shares + share) * kPartFloats;
}

template <typename T, int kTiles>
class Block {
  static constexpr int kRows = 16 * kTiles;

 public:
  // The grid is walked backwards, so that the longest walks start first.
  GEMCUT_DEVICE Block(const gemcut_latent_attention& a, Shared<T>& shared)
      : a_(a),
        shared_(shared),
        span_index_(gridDim.z - 1 - blockIdx.z),
        span_(a.spans[span_index_]),
        first_row_((gridDim.y - 1 - blockIdx.y) * kRows),
        end_row_(min(first_row_ + kRows, span_.tokens * a.heads)),
        end_(span_.cached + max(end_row_ - 1, 0) / a.heads + 1),
        pages_(static_cast<const T*>(*a.pages)) {
#pragma unroll
    for (float& peak : peaks_) peak = kNoScore;
  }

  GEMCUT_DEVICE void run() {
    const int share_pages = pages_in_share(a_, end_), first = blockIdx.x * share_pages;
    end_page_ = min(first + share_pages, ceil_div(end_, kPage));
    if (first_row_ >= end_row_ || first >= end_page_) {
      // A grid that ended without any block waiting would let the next kernel overtake the previous one.
      if (blockIdx.x == 0) wait_for_previous_kernel();
      return;
    }
    const int first_id = look_up(first);
    // Only as far as L2, since the new token's entry may not be written yet.
    for (int at = threadIdx.x * 64; at < kPage * kEntry; at += kThreads * 64)
      prefetch_to_l2(pages_ + int64_t(first_id) * kPage * kEntry + at);
    Turns turns = {};
    prepare(turns);
    wait_for_previous_kernel();
    let_next_kernel_start();

    int next_id = first_id;
#pragma unroll kTiles == 1 ? 1 : kSlots  // for one page, fetching the code is what counts
    for (int i = 0; i < kSlots - 1; ++i) fill(first + i, next_id), next_id = look_up(first + i + 1);
    load_queries(turns);
#pragma unroll 1
    for (int page = first; page < end_page_; ++page) {
      fill(page + kSlots - 1, next_id);
      next_id = look_up(page + kSlots);
      wait_for_copy_groups<kSlots - 1>(kSlots - 1);
      __syncwarp();

      float scores[kTiles][2][4] = {};
      multiply_keys(scores, page);
      add_up(scores, page);
      soften(scores, page);
      add_values(scores, page);
    }
    write();
  }

 private:
  using Scores = float[kTiles][2][4];
  using Turns = Turn[2 * kTiles][4];

  GEMCUT_DEVICE int look_up(int page) const { return page < end_page_ ? a_.tables[span_.table + page] : 0; }

  // Tokens that no row sees become zero: a weight of 0 would not cancel a NaN. Past the end the group of
  // copies is empty, to keep the count.
  GEMCUT_DEVICE void fill(int page, int id) const {
    __syncwarp();
    if (page < end_page_) {
      const T* from = pages_ + int64_t(id) * kPage * kEntry;
      auto copy = [&](int token, int column, int first_column) {
        copy_16_bytes(shared_.rings[warp_][page % kSlots][token] + column,
                      from + token * kEntry + first_column + column, token < end_ - page * kPage);
      };
#pragma unroll
      for (int token = 0; token < kPage; token += 2)
        copy(token + lane_ / 16, lane_ % 16 * 8, warp_ * kOwnLatent);
      copy(lane_ / 2, kOwnLatent + lane_ % 2 * 8, kLatent + warp_ * kOwnRotary - kOwnLatent);
    }
    close_copy_group();
  }

  // 16 tokens x 16 dimensions as 8 x 8 matrices: x and y are tokens 0-7, and x and z are dimensions 0-7.
  template <bool kTransposed>
  GEMCUT_DEVICE uint4 square(int page, int step) const {
    const T* row = shared_.rings[warp_][page % kSlots][lane_ / 16 * 8 + lane_ % 8];
    return load_four_matrices<kTransposed>(row + step * 16 + lane_ / 8 % 2 * 8);
  }

  GEMCUT_DEVICE int rotary_dimension(int j) const {
    return warp_ * kOwnRotary + j / 2 * 8 + lane_ % 4 * 2 + j % 2;
  }

  // Rows past the last repeat it.
  GEMCUT_DEVICE void prepare(Turns& turns) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int token = min(own_row(i), end_row_ - 1) / a_.heads;
      newest_[i] = span_.cached + token;
#pragma unroll
      for (int j = 0; j < 4; ++j) turns[i][j] = turns[0][j];
      if (i > 0 && span_.tokens == 1) continue;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        turns[i][j] = Turn(a_, rotary_dimension(j), a_.positions[span_.first + token]);
    }
  }

  // Straight into A operands.
  GEMCUT_DEVICE void load_queries(const Turns& turns) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int token = newest_[i] - span_.cached, row = span_.first + token;
      const int head = min(own_row(i), end_row_ - 1) - token * a_.heads;
      const T* absorbed =
          static_cast<const T*>(a_.absorbed) + (int64_t(head) * a_.rows + row) * a_.latent_size;
      const T* rotary = static_cast<const T*>(a_.rotary) + int64_t(row) * a_.rotary_row_stride +
                        head * a_.rotary_head_stride;
#pragma unroll
      for (int j = 0; j < 2 * kSteps; ++j) {
        const bool exists = dimension_of(j) < a_.latent_size;
        queries_[i / 2][j / 2][j % 2 * 2 + i % 2] =
            exists ? *reinterpret_cast<const uint32_t*>(absorbed + dimension_of(j)) : 0;
      }
      auto turned = [&](int j) { return turns[i][j](a_, rotary_dimension(j), rotary); };
#pragma unroll
      for (int j = 0; j < 4; j += 2)
        queries_[i / 2][kSteps][j + i % 2] = Pair<T>::round(turned(j), turned(j + 1));
    }
  }

  GEMCUT_DEVICE void multiply_keys(Scores& scores, int page) const {
#pragma unroll
    for (int step = 0; step <= kSteps; ++step) {
      const uint4 k = square<false>(page, step);
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        const uint32_t* q = queries_[t][step];
        mma<T>(scores[t][0], {q[0], q[1], q[2], q[3]}, {k.x, k.y});
        mma<T>(scores[t][1], {q[0], q[1], q[2], q[3]}, {k.z, k.w});
      }
    }
  }

  // Over the warps. Two buffers make one barrier enough: a warp can be only one page ahead of another.
  GEMCUT_DEVICE void add_up(Scores& scores, int page) const {
    auto& exchange = shared_.scores[page % 2];
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const float* own = scores[i / 2][i % 2];
      exchange[warp_][i][lane_] = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const float4 sum =
          (exchange[0][i][lane_] + exchange[1][i][lane_]) + (exchange[2][i][lane_] + exchange[3][i][lane_]);
      float* own = scores[i / 2][i % 2];
      own[0] = sum.x, own[1] = sum.y, own[2] = sum.z, own[3] = sum.w;
    }
  }

  // Turns products into weights, and rescales what has been summed to the new peaks.
  GEMCUT_DEVICE void soften(Scores& scores, int page) {
    auto score = [&](int i, int j) -> float& { return scores[i / 2][j / 2][i % 2 * 2 + j % 2]; };
    bool has_risen = false;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const bool is_seen = page * kPage + j / 2 * 8 + lane_ % 4 * 2 + j % 2 <= newest_[i];
        score(i, j) = is_seen ? score(i, j) * (a_.scale * attention::kLog2E) : -INFINITY;
        has_risen |= score(i, j) > peaks_[i] + kHeadroom;
      }
    }
    if (__any_sync(kAllLanes, has_risen)) {
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const float own = fmaxf(fmaxf(score(i, 0), score(i, 1)), fmaxf(score(i, 2), score(i, 3)));
        const float top = fmaxf(peaks_[i], attention::max_over_quad(own)),
                    shrink = fast_exp2(peaks_[i] - top);
        peaks_[i] = top, totals_[i] *= shrink;
#pragma unroll
        for (auto& sums : sums_[i / 2]) sums[i % 2 * 2] *= shrink, sums[i % 2 * 2 + 1] *= shrink;
      }
    }
#pragma unroll
    for (int e = 0; e < 8 * kTiles; ++e)
      totals_[e / 4] += score(e / 4, e % 4) = fast_exp2(score(e / 4, e % 4) - peaks_[e / 4]);
  }

  GEMCUT_DEVICE void add_values(const Scores& scores, int page) {
    uint4 weights[kTiles];
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const float *low = scores[t][0], *high = scores[t][1];
      weights[t] = {Pair<T>::round(low[0], low[1]), Pair<T>::round(low[2], low[3]),
                    Pair<T>::round(high[0], high[1]), Pair<T>::round(high[2], high[3])};
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 v = square<true>(page, step);
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        mma<T>(sums_[t][2 * step], weights[t], {v.x, v.z});
        mma<T>(sums_[t][2 * step + 1], weights[t], {v.y, v.w});
      }
    }
  }

  GEMCUT_DEVICE void write() const {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const float total = sum_over_lanes<4>(totals_[i]);
      if (own_row(i) >= end_row_) continue;
      auto sums = [&](int j) { return sums_[i / 2][j] + i % 2 * 2; };
      if (a_.shares > 1) {
        float* part = part_of(a_, span_index_, own_row(i), blockIdx.x);
#pragma unroll
        for (int j = 0; j < 2 * kSteps; ++j)
          *reinterpret_cast<float2*>(part + dimension_of(j)) = {sums(j)[0], sums(j)[1]};
        if (warp_ == 0 && lane_ % 4 == 0) part[kLatent] = peaks_[i], part[kLatent + 1] = total;
        continue;
      }
      const float inverse = __fdividef(1, total);
      T* out = static_cast<T*>(a_.out) + (int64_t(span_.first) * a_.heads + own_row(i)) * a_.latent_size;
#pragma unroll
      for (int j = 0; j < 2 * kSteps; ++j) {
        const uint32_t pair = Pair<T>::round(sums(j)[0] * inverse, sums(j)[1] * inverse);
        if (dimension_of(j) < a_.latent_size) *reinterpret_cast<uint32_t*>(out + dimension_of(j)) = pair;
      }
    }
  }

  GEMCUT_DEVICE int own_row(int i) const { return first_row_ + i * 8 + lane_ / 4; }
  GEMCUT_DEVICE int dimension_of(int j) const { return warp_ * kOwnLatent + j * 8 + lane_ % 4 * 2; }

  const int lane_ = threadIdx.x % kWarp, warp_ = threadIdx.x / kWarp;
  const gemcut_latent_attention& a_;
  Shared<T>& shared_;
  const int span_index_;
  const gemcut_span span_;
  const int first_row_, end_row_, end_;  // the last is of the tokens that any of the rows sees
  const T* const pages_;
  int end_page_, newest_[2 * kTiles];
  uint32_t queries_[kTiles][kSteps + 1][4];
  float sums_[kTiles][2 * kSteps][4] = {}, totals_[2 * kTiles] = {};
  float peaks_[2 * kTiles];
};

template <typename T, int kTiles>
__global__ void __launch_bounds__(kThreads, 4 - kTiles)
    latent_attend_kernel(const __grid_constant__ gemcut_latent_attention a) {
  extern __shared__ __align__(16) uint8_t memory[];
  Block<T, kTiles>(a, *reinterpret_cast<Shared<T>*>(memory)).run();
}

// A block takes one head of one span, and a thread four dimensions.
template <typename T>
__global__ void __launch_bounds__(kLatent / 4)
    latent_merge_kernel(const __grid_constant__ gemcut_latent_attention a) {
  constexpr int kAtOnce = 12;  // shares that are loaded together, so that they cost one trip to L2
  const gemcut_span span = a.spans[blockIdx.y];
  const int shares = ceil_div(ceil_div(span.cached + 1, kPage), pages_in_share(a, span.cached + 1));
  const float* parts = part_of(a, blockIdx.y, blockIdx.x, 0);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (span.tokens == 0 || 4 * int(threadIdx.x) >= a.latent_size) return;

  float peak = kNoScore, total = 0, sums[4] = {};
#pragma unroll 1
  for (int first = 0; first < shares; first += kAtOnce) {
    float4 values[kAtOnce];
    float2 tails[kAtOnce];  // peak and total
    float top = peak;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float* part = parts + min(first + i, shares - 1) * kPartFloats;
      values[i] = reinterpret_cast<const float4*>(part)[threadIdx.x];
      tails[i] = *reinterpret_cast<const float2*>(part + kLatent);
    }
#pragma unroll
    for (const float2& tail : tails) top = fmaxf(top, tail.x);
    const float shrink = fast_exp2(peak - top);
    peak = top, total *= shrink;
#pragma unroll
    for (float& sum : sums) sum *= shrink;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float weight = first + i < shares ? fast_exp2(tails[i].x - top) : 0;
      total += tails[i].y * weight;
      sums[0] += values[i].x * weight, sums[1] += values[i].y * weight;
      sums[2] += values[i].z * weight, sums[3] += values[i].w * weight;
    }
  }
#pragma unroll
  for (float& sum : sums) sum = __fdividef(sum, total);
  T* out = static_cast<T*>(a.out) + (int64_t(span.first) * a.heads + blockIdx.x) * a.latent_size;
  store_four(out, 4 * threadIdx.x, a.latent_size, sums);
}

}  // namespace
}  // namespace gemcut::latent

int gemcut_latent_attend(gemcut_queue queue, const gemcut_latent_attention* a) {
  using namespace gemcut;
  using namespace gemcut::latent;
  if (a->shares < 1 || (a->shares > 1 && a->span_tokens > 1)) return GEMCUT_BAD_ARGUMENT;
  return launch(queue, *a, [&](const Launcher& launcher, auto tag) {
    using T = typename decltype(tag)::Type;
    const int tiles = row_tiles(*a), bytes = sizeof(Shared<T>);
    const dim3 grid(a->shares, ceil_div(a->span_tokens * a->heads, 16 * tiles), a->span_count);
    const int status = tiles == 1
                           ? launcher.run<latent_attend_kernel<T, 1>>(grid, kThreads, bytes, 1, *a)
                           : launcher.run<latent_attend_kernel<T, kMostTiles>>(grid, kThreads, bytes, 1, *a);
    if (status != 0 || a->shares == 1) return status;
    return launcher.run<latent_merge_kernel<T>>(dim3(a->heads, a->span_count), kLatent / 4, 0, 1, *a);
  });
}

#else

int gemcut_latent_attend(gemcut_queue, const gemcut_latent_attention*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
