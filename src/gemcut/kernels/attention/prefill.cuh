// Prefill attention over the paged KV cache, in the manner of FlashAttention-2. gemcut_append has already put
// the new tokens into the cache, so a prompt, a piece of one and a second turn are all the same here.
//
// A span's queries for one key head form a matrix whose rows are (token, head of the group), so that GQA
// reads each key once. A block takes up to 128 of those rows, and walks over the keys that they see in tiles
// of up to four pages, the next of which is copied while this one is multiplied.
//
// The two products are a `Math` class's, which has
//   Cache, kWarps
//   kWarpTiles, kPages    a warp's tiles of 16 rows, and the pages in a tile of keys
//   kWarpsAlongDim        warps that take the same rows, and share the dimensions of the values
//   publish_copies()      after a thread's copies have landed
//   multiply_keys(scores, queries, first_tile, keys)
//   multiply_values(sums, weights, values)
#pragma once

#include "page.cuh"
#include "softmax.cuh"

namespace gemcut::attention {

template <typename Math>
struct PrefillShared {
  using Cache = typename Math::Cache;
  using Queries = Rows<typename Cache::Value, Cache::kDim, false>;
  static constexpr int kRows = 16 * Math::kWarpTiles * Math::kWarps / Math::kWarpsAlongDim;

  uint8_t queries[kRows / 16][Queries::kBytes];
  uint8_t stages[2][2][Math::kPages][Cache::kBytes];  // each has keys, then values
};

template <typename Math>
class Prefill {
  using Cache = typename Math::Cache;
  using T = typename Cache::Value;
  using Shared = PrefillShared<Math>;
  using Queries = typename Shared::Queries;
  static constexpr int kWarps = Math::kWarps, kWarpTiles = Math::kWarpTiles, kPages = Math::kPages;
  static constexpr int kRows = Shared::kRows, kTileTokens = kPages * kPage;
  static constexpr int kOwnSteps = Cache::kDim / 16 / Math::kWarpsAlongDim;
  using Scores = float[kWarpTiles][2 * kPages][4];

 public:
  // The grid is walked backwards, so that the longest walks start first.
  GEMCUT_DEVICE Prefill(const gemcut_attention& a, uint8_t* shared)
      : a_(a),
        shared_(*reinterpret_cast<Shared*>(shared)),
        scoring_(a),
        span_(load_span(a, gridDim.z - 1 - blockIdx.z)),
        group_(a.heads / a.key_heads),
        first_row_((gridDim.y - 1 - blockIdx.y) * kRows),
        end_row_(min(first_row_ + kRows, span_.tokens * group_)),
        pages_(*a.pages) {}

  GEMCUT_DEVICE void run() {
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (first_row_ >= end_row_) return;
    const int first = token_of(first_row_), last = token_of(end_row_ - 1);
    begin_ = window_start(a_, first), end_ = last + 1;
    const int seen_by_all = window_start(a_, last);  // up to `first`

    int token = begin_ / kPage * kPage;
    load_queries();
    load_tile(0, token, look_up(token));
    int next_page = look_up(token + kTileTokens);
    start_softmax();
#pragma unroll 1
    for (int stage = 0; token < end_; token += kTileTokens, stage ^= 1) {
      wait_for_copies();
      Math::publish_copies();
      __syncthreads();  // this tile has landed, and everyone is done with the other stage
      if (token + kTileTokens < end_) load_tile(stage ^ 1, token + kTileTokens, next_page);
      next_page = look_up(token + 2 * kTileTokens);

      Scores scores;
      Math::multiply_keys(scores, shared_.queries, first_tile(), shared_.stages[stage][0]);
      if (scoring_.is_capped()) each(scores, [&](float& score, int, int) { score = scoring_.capped(score); });
      if (token < seen_by_all || token + kTileTokens > first + 1) mask(scores, token);
      soften(scores);
      add_values(scores, stage);
    }
    write();
  }

 private:
  GEMCUT_DEVICE void load_queries() const {
    // A pair of lanes to a row, so that each asks for a whole 32-byte sector and divides only once.
#pragma unroll
    for (int row = threadIdx.x / 2; row < kRows; row += kWarps * kWarp / 2) {
      const T* from = query_of(min(first_row_ + row, end_row_ - 1));
#pragma unroll 4
      for (int chunk = threadIdx.x % 2; chunk < Queries::kChunks; chunk += 2) {
        const bool present = chunk * 8 < a_.head_size;
        copy_16_bytes(shared_.queries[0] + Queries::offset(row, chunk), from + (present ? chunk * 8 : 0),
                      present);
      }
    }
  }

  // The warps share the 32 rows of each of a tile's pages. This is the page of this warp's.
  GEMCUT_DEVICE int own_page() const { return warp_ * kPages / kWarps; }

  GEMCUT_DEVICE int look_up(int tile_token) const {
    const int page = tile_token / kPage + own_page();
    return page * kPage < end_ ? a_.tables[span_.table + page] : 0;
  }

  GEMCUT_DEVICE void load_tile(int stage, int token, int page) const {
    constexpr int kShare = 2 * kPage * kPages / kWarps, kRun = at_most(kPage, kShare);
    const uint8_t* from = Cache::page_of(pages_, page, blockIdx.x, a_.key_heads);
#pragma unroll
    for (int run = 0; run < kShare; run += kRun) {
      const int row = (warp_ * kShare + run) % (2 * kPage), place = row % kPage;
      uint8_t* to = shared_.stages[stage][row / kPage][own_page()] + place * Cache::kRowBytes;
      Cache::template copy<kRun>(to, from + row * Cache::kRowBytes, token + own_page() * kPage + place,
                                 begin_, end_, lane_);
    }
  }

  // A sink is a first score with no value. A quad's totals are added up at the end, so one lane counts it.
  GEMCUT_DEVICE void start_softmax() {
#pragma unroll
    for (int i = 0; i < 2 * kWarpTiles; ++i) {
      const bool has_sink = a_.sinks != nullptr;
      peaks_[i] = has_sink ? a_.sinks[blockIdx.x * group_ + own_row(i) % group_] * kLog2E : kNoScore;
      totals_[i] = has_sink && lane_ % 4 == 0;
    }
  }

  GEMCUT_DEVICE void mask(Scores& scores, int token) const {
    int newest[2 * kWarpTiles];  // that each row sees, counted from this lane's first column
    unsigned greatest_age[2 * kWarpTiles];
#pragma unroll
    for (int i = 0; i < 2 * kWarpTiles; ++i) {
      const int index = token_of(own_row(i));
      newest[i] = index - token - lane_ % 4 * 2, greatest_age[i] = index - window_start(a_, index);
    }
    // As unsigned, the age of a token in the future is too great as well.
    each(scores, [&](float& score, int i, int column) {
      if (unsigned(newest[i] - column) > greatest_age[i]) score = -INFINITY;
    });
  }

  // Turns products into weights, and rescales what has been summed to the new peaks.
  GEMCUT_DEVICE void soften(Scores& scores) {
    float tops[2 * kWarpTiles];
#pragma unroll
    for (float& top : tops) top = -INFINITY;
    each(scores, [&](float score, int i, int) { tops[i] = fmaxf(tops[i], score); });
#pragma unroll
    for (int i = 0; i < 2 * kWarpTiles; ++i) {
      const float top = fmaxf(peaks_[i], max_over_quad(tops[i]) * scoring_.factor());
      const float shrink = fast_exp2(peaks_[i] - top);
      peaks_[i] = top;
      totals_[i] *= shrink;
#pragma unroll
      for (auto& sums : sums_[i / 2]) sums[i % 2 * 2] *= shrink, sums[i % 2 * 2 + 1] *= shrink;
    }
    each(scores, [&](float& score, int i, int) {
      totals_[i] += score = fast_exp2(fmaf(score, scoring_.factor(), -peaks_[i]));
    });
  }

  // An MMA's result is already in the order of its A operand.
  GEMCUT_DEVICE void add_values(const Scores& scores, int stage) {
    uint4 weights[kWarpTiles][kPages];
#pragma unroll
    for (int i = 0; i < kWarpTiles * kPages; ++i) {
      const float *low = scores[i / kPages][i % kPages * 2], *high = scores[i / kPages][i % kPages * 2 + 1];
      weights[i / kPages][i % kPages] = {Pair<T>::round(low[0], low[1]), Pair<T>::round(low[2], low[3]),
                                         Pair<T>::round(high[0], high[1]), Pair<T>::round(high[2], high[3])};
    }
    const int first_chunk = first_step() * Cache::kChunks / (Cache::kDim / 16);
    Math::multiply_values(sums_, weights, shared_.stages[stage][1][0] + Cache::offset(0, first_chunk));
  }

  GEMCUT_DEVICE void write() const {
#pragma unroll
    for (int i = 0; i < 2 * kWarpTiles; ++i) {
      const float factor = __fdividef(a_.value_scale, sum_over_lanes<4>(totals_[i]));
      if (own_row(i) >= end_row_) continue;
      const int64_t index = int64_t(batch_row(own_row(i))) * a_.heads + head_of(own_row(i));
      T* row = static_cast<T*>(a_.out) + index * a_.head_size;
      // All at once, since the compiler may not move a load ahead of the stores below.
      uint32_t gates[2 * kOwnSteps];
      const T* from = query_of(own_row(i)) + a_.head_size;
#pragma unroll
      for (int j = 0; j < 2 * kOwnSteps; ++j)
        gates[j] = a_.gated && dimension_of(j) < a_.head_size
                       ? *reinterpret_cast<const uint32_t*>(from + dimension_of(j))
                       : 0;
#pragma unroll
      for (int j = 0; j < 2 * kOwnSteps; ++j) {
        const int dimension = dimension_of(j);
        const float* sums = sums_[i / 2][j] + i % 2 * 2;
        if (dimension >= a_.head_size) continue;
        float2 pair = {sums[0] * factor, sums[1] * factor};
        if (a_.gated) pair = through_gates(pair, Pair<T>::widen(gates[j]));
        *reinterpret_cast<uint32_t*>(row + dimension) = Pair<T>::round(pair.x, pair.y);
      }
    }
  }

  // Calls visit(score, i, column) for the scores of this lane's rows i. Columns count from the lane's first.
  template <typename Visit>
  static GEMCUT_DEVICE void each(Scores& scores, Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kWarpTiles; ++i) {
#pragma unroll
      for (int j = 0; j < 4 * kPages; ++j)
        visit(scores[i / 2][j / 2][i % 2 * 2 + j % 2], i, j / 2 * 8 + j % 2);
    }
  }

  GEMCUT_DEVICE int first_tile() const { return warp_ / Math::kWarpsAlongDim * kWarpTiles; }
  GEMCUT_DEVICE int first_step() const { return warp_ % Math::kWarpsAlongDim * kOwnSteps; }
  GEMCUT_DEVICE int dimension_of(int tile) const { return first_step() * 16 + tile * 8 + lane_ % 4 * 2; }
  GEMCUT_DEVICE unsigned own_row(int i) const { return first_row_ + first_tile() * 16 + i * 8 + lane_ / 4; }
  GEMCUT_DEVICE int token_of(unsigned row) const { return span_.cached + row / group_; }  // in its sequence

  GEMCUT_DEVICE int batch_row(unsigned row) const { return span_.first + row / group_; }
  GEMCUT_DEVICE int head_of(unsigned row) const { return blockIdx.x * group_ + row % group_; }
  GEMCUT_DEVICE const T* query_of(unsigned row) const {
    return head_in_qkv<T>(a_, batch_row(row), head_of(row));
  }

  const unsigned lane_ = threadIdx.x % kWarp, warp_ = threadIdx.x / kWarp;
  const gemcut_attention& a_;
  Shared& shared_;
  const Scoring scoring_;
  const gemcut_span span_;
  const int group_, first_row_, end_row_;
  void* const pages_;
  int begin_, end_;  // the tokens that any of the rows sees
  float sums_[kWarpTiles][2 * kOwnSteps][4] = {}, peaks_[2 * kWarpTiles], totals_[2 * kWarpTiles];
};

template <typename Math, auto kKernel>
int run_prefill(const Launcher& launcher, const gemcut_attention& a) {
  using Shared = PrefillShared<Math>;
  if (a.span_count < 1 || a.span_count > 65535) return GEMCUT_BAD_ARGUMENT;
  const dim3 grid(a.key_heads, a.heads / a.key_heads * (GEMCUT_SPAN_TOKENS / Shared::kRows), a.span_count);
  return launcher.run<kKernel>(grid, Math::kWarps * kWarp, sizeof(Shared), 1, a);
}

}  // namespace gemcut::attention
