// Decode attention over the paged KV cache, for one new token of each sequence, with that token's head norms,
// rotary embedding and cache write.
//
// A block takes one sequence, up to 8 query heads that share a key head (GQA), and one share of the pages
// (split-KV). The number of shares follows the sequence's length, which is read from memory, so one CUDA
// graph serves every step. Spare blocks leave at once, unless the GPU is almost idle: then they take some of
// the heads, so that a warp prepares and merges only one. Each warp streams whole pages through a ring of its
// own in shared memory, which it starts to fill while the previous kernel still runs. The new token is not
// read back from the cache, but merged in at the end. The block that finishes last merges the shares, in
// their own order. Needs sm_80.
#include "../common/launch.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

#include "head.cuh"
#include "softmax.cuh"

namespace gemcut::attention {
namespace {

constexpr int kHeads = 8;  // the columns of an MMA
// Three blocks fit an SM of Hopper's, and one fits beside a block of the decode matmul.
constexpr int kRingBytes = 64 * 1024;
constexpr int kFewBundles = 32;  // in a batch that leaves the GPU almost idle

// Attention over some of the tokens, not yet divided by its total.
template <int kDim>
struct Part {
  static constexpr int kFloats = kDim + GEMCUT_PART_TAIL;  // as stored: values, peak, total, padding
  float peak = kNoScore, total = 0;
  Head<kDim> values;

  static GEMCUT_DEVICE Part load(const float* from) {
    return {from[kDim], from[kDim + 1], Head<kDim>::load(from)};
  }

  // What another block has stored, so not through L1.
  static GEMCUT_DEVICE Part load_global(const float* from) {
    Part part{__ldcg(from + kDim), __ldcg(from + kDim + 1)};
#pragma unroll
    for (int i = 0; i < Head<kDim>::kPairs; ++i)
      part.values.pairs[i] = __ldcg(reinterpret_cast<const float2*>(from) + Head<kDim>::index(i));
    return part;
  }

  GEMCUT_DEVICE void store(float* to) const {
    values.store(to);
    if (threadIdx.x % kWarp == 0) to[kDim] = peak, to[kDim + 1] = total;
  }

  GEMCUT_DEVICE void merge(const Part& other) {
    const float top = fmaxf(peak, other.peak), mine = fast_exp2(peak - top),
                theirs = fast_exp2(other.peak - top);
    peak = top;
    total = total * mine + other.total * theirs;
#pragma unroll
    for (int i = 0; i < Head<kDim>::kPairs; ++i) {
      const float2 a = values.pairs[i], b = other.values.pairs[i];
      values.pairs[i] = {a.x * mine + b.x * theirs, a.y * mine + b.y * theirs};
    }
  }
};

template <typename Cache>
struct Shared {
  static constexpr int kDim = Cache::kDim, kWarps = kDim == 512 ? 2 : 4;
  static constexpr int kSlots = at_most(4, kRingBytes / kWarps / Cache::kBytes);  // keys and values in turn

  union {
    uint8_t ring[kSlots][Cache::kBytes];
    float parts[kHeads][Part<kDim>::kFloats];  // once the ring has been read
  } warps[kWarps];
  typename Cache::Value queries[kHeads][kDim + 8];  // + 8 spreads heads over banks
  float fresh[2][kDim];                             // the new token's key and value
  float scratch[kWarps][kDim];
};

// A warp's walk over every kWarps-th page of a share. Scores come out as heads x tokens, which is already the
// B operand of values^T x weights^T.
template <typename Cache>
class Walk {
  using T = typename Cache::Value;
  static constexpr int kDim = Cache::kDim, kSteps = kDim / 16;
  static constexpr int kStride = Shared<Cache>::kWarps, kSlots = Shared<Cache>::kSlots;
  static constexpr int kAhead = kSlots / 2 * kStride;  // pages from the one being read to the one asked for

 public:
  // Over those of the tokens [begin, end) that lie in `first_page` and its successors.
  GEMCUT_DEVICE Walk(const gemcut_attention& a, const int32_t* table, int key_head, uint8_t* ring,
                     int first_page, int begin, int end)
      : head_pages_(Cache::page_of(*a.pages, 0, key_head, a.key_heads)),
        page_bytes_(a.key_heads * 2 * Cache::kBytes),
        table_(table),
        ring_(ring),
        page_(first_page),
        begin_(begin),
        end_(end) {
    int ids[kSlots / 2];
#pragma unroll
    for (int i = 0; i < kSlots / 2; ++i) ids[i] = look_up(page_ + i * kStride);
    next_id_ = look_up(page_ + kAhead);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) fill(slot, page_ + slot / 2 * kStride, ids[slot / 2]);
  }

  // `queries` is this lane's row of the block's: that of head lane % 8.
  GEMCUT_DEVICE void run(const T* queries, const Scoring& scoring) {
#pragma unroll 1
    for (int slot = 0; page_ * kPage < end_; page_ += kStride, slot = (slot + 2) % kSlots) {
      const int id = next_id_;
      next_id_ = look_up(page_ + kAhead + kStride);

      float scores[2][4] = {};
      const uint8_t* keys = take(slot);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint2 q = load_two_matrices<false>(queries + step * 16 + lane_ / 8 % 2 * 8);
        const uint4 k = Cache::template square<false>(keys, step, lane_);
        mma<T>(scores[0], {q.x, 0, q.y, 0}, {k.x, k.y});
        mma<T>(scores[1], {q.x, 0, q.y, 0}, {k.z, k.w});
      }
      fill(slot, page_ + kAhead, id);

      const uint2 weights = soften(scores, scoring);
      const uint8_t* values = take(slot + 1);
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        mma<T>(sums_[step], Cache::template square<true>(values, step, lane_), weights);
      fill(slot + 1, page_ + kAhead, id);
    }
  }

  // As a Part for each head.
  GEMCUT_DEVICE void store(float (*parts)[Part<kDim>::kFloats]) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int e = 0; e < 4; ++e)
        parts[2 * quad() + e % 2][step * 16 + e / 2 * 8 + lane_ / 4] = sums_[step][e];
    }
    const float total = sum_over_lanes<4>(total_);
    if (quad() == 0) parts[lane_ / 4][kDim] = peak_, parts[lane_ / 4][kDim + 1] = total;
  }

 private:
  GEMCUT_DEVICE int look_up(int page) const { return page * kPage < end_ ? table_[page] : 0; }

  // Even slots get keys, and odd ones values. Past the end the group of copies is empty, to keep the count.
  GEMCUT_DEVICE void fill(int slot, int page, int id) const {
    __syncwarp();
    if (page * kPage < end_) {
      const uint8_t* from = head_pages_ + int64_t(id) * page_bytes_ + slot % 2 * Cache::kBytes;
      Cache::template copy<kPage>(ring_ + slot * Cache::kBytes, from, page * kPage, begin_, end_, lane_);
    }
    close_copy_group();
  }

  GEMCUT_DEVICE const uint8_t* take(int slot) const {
    wait_for_copy_groups<kSlots - 1>(kSlots - 1);
    __syncwarp();
    return ring_ + slot * Cache::kBytes;
  }

  // Turns a page's products into weights, and rescales what has been summed to the new peak.
  GEMCUT_DEVICE uint2 soften(const float (&products)[2][4], const Scoring& scoring) {
    float own[4], top = peak_;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int token = page_ * kPage + j / 2 * 8 + 2 * quad() + j % 2;
      const float product = products[j / 2][j % 2];
      const float score = (scoring.is_capped() ? scoring.capped(product) : product) * scoring.factor();
      own[j] = token >= begin_ && token < end_ ? score : -INFINITY;
      top = fmaxf(top, own[j]);
    }
    top = max_over_quad(top);
    const float shrink = fast_exp2(peak_ - top);
    peak_ = top;
    total_ *= shrink;
#pragma unroll
    for (float& score : own) total_ += score = fast_exp2(score - top);
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const float factor = __shfl_sync(kAllLanes, shrink, (2 * quad() + e) * 4);
#pragma unroll
      for (auto& sums : sums_) sums[e] *= factor, sums[e + 2] *= factor;
    }
    return {Pair<T>::round(own[0], own[1]), Pair<T>::round(own[2], own[3])};
  }

  GEMCUT_DEVICE int quad() const { return lane_ % 4; }

  const unsigned lane_ = threadIdx.x % kWarp;
  const uint8_t* const head_pages_;
  const int page_bytes_;
  const int32_t* const table_;
  uint8_t* const ring_;
  int page_, next_id_;
  const int begin_, end_;
  float sums_[kSteps][4] = {}, peak_ = kNoScore, total_ = 0;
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

template <typename Cache>
class Block {
  using T = typename Cache::Value;
  static constexpr int kDim = Cache::kDim, kWarps = Shared<Cache>::kWarps;
  using Vector = Head<kDim>;
  using Result = Part<kDim>;
  // A block walks so many pages in the time that merging shares would take.
  static constexpr int kUnsplitPages = kDim == 512 ? 4 : 16;
  // And so many more in the time that a warp needs for its other heads.
  static constexpr int kHeadsPages = kDim == 512 ? 24 : 0;

 public:
  GEMCUT_DEVICE Block(const gemcut_attention& a, Shared<Cache>& shared)
      : a_(a), shared_(shared), span_(load_span(a, blockIdx.z)) {
    const int group = a.heads / a.key_heads, bundles = ceil_div(group, kHeads);
    const int before = blockIdx.y % bundles * kHeads;
    key_head_ = blockIdx.y / bundles;
    first_head_ = key_head_ * group + before, heads_ = min(kHeads, group - before);
    writes_cache_ = before == 0 && blockIdx.x == 0;
  }

  GEMCUT_DEVICE void run() {
    // Borrowed pages have the new token already, but only once the kernel that writes it is done.
    if (a_.borrows) wait_for_previous_kernel();
    const int cached = span_.cached + (a_.borrows != 0);
    const int begin = window_start(a_, span_.cached), pages = ceil_div(cached, kPage) - begin / kPage;
    const int least_pages = pages <= kUnsplitPages ? kUnsplitPages : ceil_div(a_.least_pages * kWarps, 4);
    int subsets = ceil_div(heads_, kWarps);  // of the heads, each with blocks of its own
    const bool is_idle = gridDim.y * gridDim.z <= kFewBundles;
    if (!is_idle || max(pages, 1) > gridDim.x / subsets * max(least_pages, kHeadsPages)) subsets = 1;
    const int subset = blockIdx.x % subsets;
    share_ = blockIdx.x / subsets;
    if (subsets > 1) first_head_ += subset * kWarps, heads_ = min(kWarps, heads_ - subset * kWarps);
    const int share_pages = max(least_pages, ceil_div(pages, kWarps * (gridDim.x / subsets)) * kWarps);
    const int shares = max(1, ceil_div(pages, share_pages)), first = begin / kPage + share_ * share_pages;
    if (span_.tokens == 0 || share_ >= shares) {
      // A grid that ended without any block waiting would let the next kernel overtake the previous one.
      if (blockIdx.x == 0) wait_for_previous_kernel();
      return;
    }
    const int32_t* table = a_.tables + span_.table;
    const int end = min(cached, (first + share_pages) * kPage);
    Walk<Cache> walk(a_, table, key_head_, shared_.warps[warp_].ring[0], first + warp_, begin, end);
    prepare_new_token(Cache::page_of(*a_.pages, table[span_.cached / kPage], key_head_, a_.key_heads));
    __syncthreads();

    const Scoring scoring(a_);
    walk.run(shared_.queries[threadIdx.x % 8], scoring);
    walk.store(shared_.warps[warp_].parts);
    __syncthreads();

#pragma unroll 1
    for (int head = warp_; head < heads_; head += kWarps) {
      Result result = share_ == 0 ? new_token_part(head, scoring) : Result{};
#pragma unroll
      for (const auto& warp : shared_.warps) result.merge(Result::load(warp.parts[head]));
      shares == 1 ? finish(result, head) : result.store(stored(head, share_));
    }
    if (shares > 1 &&
        is_last(a_.counters + (subset * gridDim.z + blockIdx.z) * gridDim.y + blockIdx.y, shares))
      merge_shares(shares);
  }

 private:
  // Every share needs the queries. The first also takes the key, in warp 0, and the value, in warp 1.
  GEMCUT_DEVICE void prepare_new_token(uint8_t* page) const {
    const Token<Cache> token(a_, span_.first, shared_.scratch[warp_]);
    wait_for_previous_kernel();
    let_next_kernel_start();  // only now: beside the previous kernel's blocks, its own would spread unevenly

    const bool takes_entry = share_ == 0 && warp_ < 2 && !a_.borrows;
    Vector queries[kHeads / kWarps], entry;
    if (takes_entry) entry = token.load(a_.heads + warp_ * a_.key_heads + key_head_);
#pragma unroll
    for (int i = 0; i < kHeads / kWarps; ++i) {
      if (i * kWarps + warp_ < heads_) queries[i] = token.load(first_head_ + i * kWarps + warp_);
    }
#pragma unroll
    for (int i = 0; i < kHeads / kWarps; ++i) {
      if (i * kWarps + warp_ < heads_) token.prepare_query(queries[i]);
      queries[i].store(shared_.queries[i * kWarps + warp_]);
    }
    if (!takes_entry) return;
    warp_ == 0 ? token.prepare_key(entry) : token.prepare_value(entry);
    entry.store(shared_.fresh[warp_]);
    if (writes_cache_) token.write(entry, page, warp_ * kPage + span_.cached % kPage);
  }

  // Attention to the new token itself, and to the head's sink.
  GEMCUT_DEVICE Result new_token_part(int head, const Scoring& scoring) const {
    Result result;
    if (!a_.borrows) {
      const float product = Vector::load(shared_.queries[head]).dot(Vector::load(shared_.fresh[0]));
      const float score = (scoring.is_capped() ? scoring.capped(product) : product) * scoring.factor();
      result = {score, 1, Vector::load(shared_.fresh[1])};
    }
    if (a_.sinks != nullptr) result.merge({a_.sinks[first_head_ + head] * kLog2E, 1});
    return result;
  }

  GEMCUT_DEVICE void merge_shares(int shares) const {
    constexpr int kAtOnce = at_most(16, 2048 / kDim);  // loaded together, so that they cost one trip to L2
#pragma unroll 1
    for (int head = warp_; head < heads_; head += kWarps) {
      Result result;
#pragma unroll 1
      for (int next = 0; next < shares; next += kAtOnce) {
        Result parts[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (next + i < shares) parts[i] = Result::load_global(stored(head, next + i));
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (next + i < shares) result.merge(parts[i]);
        }
      }
      finish(result, head);
    }
  }

  GEMCUT_DEVICE void finish(Result& result, int head) const {
    result.values.multiply(__fdividef(a_.value_scale, result.total));
    if (a_.gated) {
      const T* query = head_in_qkv<T>(a_, span_.first, first_head_ + head);
      const Vector gates = Vector::load(query + a_.head_size, a_.head_size);
#pragma unroll
      for (int i = 0; i < Vector::kPairs; ++i)
        result.values.pairs[i] = through_gates(result.values.pairs[i], gates.pairs[i]);
    }
    const int64_t index = int64_t(span_.first) * a_.heads + first_head_ + head;
    result.values.store(static_cast<T*>(a_.out) + index * a_.head_size, a_.head_size);
  }

  GEMCUT_DEVICE float* stored(int head, int share) const {
    return a_.parts +
           ((int64_t(blockIdx.z) * a_.heads + first_head_ + head) * gridDim.x + share) * Result::kFloats;
  }

  const gemcut_attention& a_;
  Shared<Cache>& shared_;
  const gemcut_span span_;
  const int warp_ = threadIdx.x / kWarp;
  int key_head_, first_head_, heads_, share_;
  bool writes_cache_;
};

template <typename Cache>
__global__ void __launch_bounds__(Shared<Cache>::kWarps* kWarp, 3)
    attention_kernel(const __grid_constant__ gemcut_attention a) {
  extern __shared__ __align__(128) uint8_t shared[];
  Block<Cache>(a, *reinterpret_cast<Shared<Cache>*>(shared)).run();
}

}  // namespace
}  // namespace gemcut::attention

int gemcut_attend(gemcut_queue queue, const gemcut_attention* a) {
  using namespace gemcut;
  using namespace gemcut::attention;
  if (a->span_count < 1 || a->span_count > 65535 || a->shares < 1 || a->least_pages < 1)
    return GEMCUT_BAD_ARGUMENT;
  return launch(queue, *a, [&](const Launcher& launcher, auto tag) {
    using Cache = typename decltype(tag)::Type;
    const dim3 grid(a->shares, a->key_heads * ceil_div(a->heads / a->key_heads, kHeads), a->span_count);
    return launcher.run<attention_kernel<Cache>>(grid, Shared<Cache>::kWarps * kWarp, sizeof(Shared<Cache>),
                                                 1, *a);
  });
}

#else

int gemcut_attend(gemcut_queue, const gemcut_attention*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
