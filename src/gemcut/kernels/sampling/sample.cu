// The sampler: repetition penalty, temperature, top-k, top-p, min-p and the draw, without a sort.
//
// torch.multinomial takes the token with the greatest probability / noise, for exponential noise. Given the
// same noise this kernel takes the same token. A block takes a row, and makes a few passes over it:
//
//   1. the greatest score, which is all that greedy decoding needs
//   2. top-k: the k-th greatest score, by radix select
//   3. the best token among those that top-k and min-p keep
//   4. top-p, by rejection: if that token lies outside the nucleus then so does every lesser one, and
//      the next to try is the best of the greater ones. That takes 1 + ln(1 / top_p) rounds on average.
//
// Equal scores are ordered by token, as by the stable sort in transformers' top-p. Sums have a fixed order.
#include <cmath>

#include "../common/launch.cuh"

namespace gemcut::sampling {
namespace {

constexpr int kThreads = 1024;
constexpr int kBins = 256;  // a byte of the key in each round of the select
constexpr int kListed = 4;  // tokens on a thread's short list
constexpr int kRun = 8;     // consecutive tokens that a thread loads at once

// An integer that is ordered as the floats are, with NaN above all, where torch.argmax has it.
GEMCUT_DEVICE uint32_t key_of(float score) {
  const uint32_t bits = __float_as_uint(score + 0.f);  // adding 0 makes -0 equal to it
  return isnan(score) ? UINT32_MAX : bits ^ (int32_t(bits) >> 31 | 0x80000000);
}

GEMCUT_DEVICE float score_of(uint32_t key) {
  return __uint_as_float(key ^ (int32_t(~key) >> 31 | 0x80000000));
}

// The token with the greatest key, and of those the first. It starts below every entry.
struct Best {
  uint64_t bits = 0;

  GEMCUT_DEVICE void enter(uint32_t key, int token) {
    bits = max(bits, uint64_t(key) << 32 | uint32_t(~token));
  }
  GEMCUT_DEVICE uint32_t key() const { return bits >> 32; }
  GEMCUT_DEVICE int token() const { return ~uint32_t(bits); }
  GEMCUT_DEVICE bool exists() const { return bits != 0; }
};

// What a pass finds.
struct Tally {
  Best best;
  float mass = 0;
};

struct Shared {
  Tally warps[kThreads / kWarp];
  int bins[kBins];
  int short_lists[kListed][kThreads];
};

// A run of an array of `size` values. Past the end the last one repeats, so it never wins a tie.
template <typename Value>
struct alignas(at_most(16, kRun * sizeof(Value))) Run {
  Value values[kRun];

  static GEMCUT_DEVICE bool is_aligned(const Value* array) { return uintptr_t(array) % alignof(Run) == 0; }

  GEMCUT_DEVICE Run(const Value* array, int first, int size) {
    if (first + kRun <= size && is_aligned(array)) {
      *this = *reinterpret_cast<const Run*>(array + first);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = array[min(first + i, size - 1)];
    }
  }
};

template <typename T>
class Row {
 public:
  GEMCUT_DEVICE Row(const T* logits, const uint8_t* seen, const float* noise, int size,
                    const gemcut_sampling& settings, Shared& shared)
      : logits_(logits),
        seen_(seen),
        noise_(noise),
        size_(size),
        settings_(settings),
        shared_(shared),
        // torch divides by a number as a product with its reciprocal, and ties must stay ties.
        inverse_penalty_(1 / settings.penalty),
        inverse_temperature_(1 / settings.temperature) {}

  // The token, or -1 if there is no distribution to draw from.
  GEMCUT_DEVICE int choose() {
    const Tally first = {own_best()};
    own_greatest_ = first.best.key();
    const Best greatest = add_up(first).best;
    if (noise_ == nullptr) return greatest.token();
    peak_ = score_of(greatest.key());
    if (!isfinite(peak_)) return -1;

    floor_ = settings_.top_k > 0 && settings_.top_k < size_ ? select(settings_.top_k) : 0;
    const Tally all = split(0, -1);
    if (settings_.top_p >= 1) return all.best.token();
    const float outside = (1 - settings_.top_p) * all.mass;
    for (int token = all.best.token();;) {
      const Tally round = split(key_of(score(token)), token);
      if (all.mass - round.mass > outside || !round.best.exists()) return token;
      token = round.best.token();
    }
  }

 private:
  // Comparing whole runs first takes a quarter of the instructions, and this pass is all of greedy decoding.
  GEMCUT_DEVICE Best own_best() const {
    Best run, best;
    int first = threadIdx.x * kRun;
    auto enter = [&](const float (&scores)[kRun]) {
      float greatest = -INFINITY;
#pragma unroll
      for (float score : scores) greatest = max_or_nan(greatest, score);
      run.enter(key_of(greatest), first);
    };
    // The usual case has no branches, so that several loads are in flight.
    const int usual = seen_ == nullptr && Run<T>::is_aligned(logits_) ? size_ - kRun + 1 : 0;
#pragma unroll 4
    for (; first < usual; first += kRun * kThreads) {
      const Run<T> logits = *reinterpret_cast<const Run<T>*>(logits_ + first);
      float scores[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) scores[i] = score(logits.values[i], false);
      enter(scores);
    }
#pragma unroll 1
    for (; first < size_; first += kRun * kThreads) {
      float scores[kRun];
      load_scores(scores, first);
      enter(scores);
    }
    if (!run.exists()) return best;
    float scores[kRun];
    load_scores(scores, run.token());
#pragma unroll
    for (int i = 0; i < kRun; ++i) best.enter(key_of(scores[i]), run.token() + i);
    return best;
  }

  // Of the tokens that top-k keeps and that rank above this one: their mass, and the best that min-p keeps.
  GEMCUT_DEVICE Tally split(uint32_t pivot_key, int pivot) const {
    Tally tally;
    each<true>(max(floor_, pivot_key), [&](int token, float score, float noise) {
      const uint32_t key = key_of(score);
      if (key < floor_ || key < pivot_key || (key == pivot_key && token <= pivot)) return;
      const float weight = __expf(score - peak_);
      tally.mass += weight;
      if (weight >= settings_.min_p) tally.best.enter(__float_as_uint(__fdividef(weight, noise)), token);
    });
    return add_up(tally);
  }

  // The k-th greatest key.
  GEMCUT_DEVICE uint32_t select(int k) {
    // It is at least the k-th greatest of the threads' own greatest. Few lie above that, so the bins see few
    // atomics.
    uint32_t bound = 0, found = 0;
    for (uint32_t bit = 1u << 31; bit != 0; bit >>= 1) {
      if (__syncthreads_count(own_greatest_ >= (bound | bit)) >= k) bound |= bit;
    }
    list_from(bound);
    for (int shift = 24; shift >= 0; shift -= 8) {
      if (threadIdx.x < kBins) shared_.bins[threadIdx.x] = 0;
      __syncthreads();
      const uint32_t least = max(bound, found), most = found | UINT32_MAX >> (24 - shift);
      each<false>(least, [&](int, float score, float) {
        const uint32_t key = key_of(score);
        if (key >= least && key <= most) atomicAdd(&shared_.bins[key >> shift & (kBins - 1)], 1);
      });
      __syncthreads();
      found |= pick_bin(k) << shift;
      __syncthreads();
    }
    return found;
  }

  // Notes this thread's tokens whose keys are at least `least`. If they are few, later passes visit them
  // alone.
  GEMCUT_DEVICE void list_from(uint32_t least) {
    int count = 0;
    each<false>(least, [&](int token, float score, float) {
      if (key_of(score) >= least && count++ < kListed) shared_.short_lists[count - 1][threadIdx.x] = token;
    });
    if (count <= kListed) listed_ = count;
  }

  // The bin that holds the k-th greatest, whose rank within that bin k becomes. Every warp works it out.
  GEMCUT_DEVICE uint32_t pick_bin(int& k) const {
    constexpr int kOwn = kBins / kWarp;
    const int lane = threadIdx.x % kWarp;
    int bin = kBins - 1 - lane * kOwn, own = 0;  // lane 0 has the greatest
    for (int i = 0; i < kOwn; ++i) own += shared_.bins[bin - i];
    int through = own;
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, through, distance);
      if (lane >= distance) through += before;
    }
    const int holder = __ffs(__ballot_sync(kAllLanes, through >= k)) - 1;
    k -= through - own;
    for (; lane == holder && k > shared_.bins[bin]; --bin) k -= shared_.bins[bin];
    k = __shfl_sync(kAllLanes, k, holder);
    return __shfl_sync(kAllLanes, bin, holder);
  }

  // Calls visit(token, score, noise) for this thread's tokens, unless all their keys are known to be below
  // `least`.
  template <bool kWithNoise, typename Visit>
  GEMCUT_DEVICE void each(uint32_t least, Visit visit) const {
    if (own_greatest_ < least) return;
#pragma unroll 1
    for (int i = 0; i < listed_; ++i) {
      const int token = shared_.short_lists[i][threadIdx.x];
      visit(token, score(token), kWithNoise ? noise_[token] : 0);
    }
    if (listed_ >= 0) return;
#pragma unroll 1
    for (int first = threadIdx.x * kRun; first < size_; first += kRun * kThreads) {
      float scores[kRun], noise[kRun] = {};
      if constexpr (kWithNoise) memcpy(noise, Run<float>(noise_, first, size_).values, sizeof(noise));
      load_scores(scores, first);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (first + i < size_) visit(first + i, scores[i], noise[i]);
      }
    }
  }

  GEMCUT_DEVICE void load_scores(float (&scores)[kRun], int first) const {
    const Run<T> logits(logits_, first, size_);
    if (seen_ == nullptr) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) scores[i] = score(logits.values[i], false);
    } else {
      const Run<uint8_t> seen(seen_, first, size_);
#pragma unroll
      for (int i = 0; i < kRun; ++i) scores[i] = score(logits.values[i], seen.values[i]);
    }
  }

  GEMCUT_DEVICE float score(int token) const {
    return score(logits_[token], seen_ != nullptr && seen_[token]);
  }

  GEMCUT_DEVICE float score(float logit, bool seen) const {
    if (seen) logit *= logit < 0 ? settings_.penalty : inverse_penalty_;
    return __fmul_rn(logit, inverse_temperature_);
  }

  // Over the block, for every thread.
  GEMCUT_DEVICE Tally add_up(Tally tally) const {
    tally = add_up_warp(tally);
    __syncthreads();
    if (threadIdx.x % kWarp == 0) shared_.warps[threadIdx.x / kWarp] = tally;
    __syncthreads();
    return add_up_warp(shared_.warps[threadIdx.x % kWarp]);
  }

  static GEMCUT_DEVICE Tally add_up_warp(Tally tally) {
    for (int distance = 1; distance < kWarp; distance *= 2)
      tally.best.bits = max(tally.best.bits, __shfl_xor_sync(kAllLanes, tally.best.bits, distance));
    return {tally.best, sum_over_lanes<kWarp>(tally.mass)};
  }

  const T* const logits_;
  const uint8_t* const seen_;
  const float* const noise_;
  const int size_;
  const gemcut_sampling settings_;
  Shared& shared_;
  const float inverse_penalty_, inverse_temperature_;
  uint32_t own_greatest_ = UINT32_MAX,
           floor_;  // keys: of this thread's tokens, and the least that top-k keeps
  float peak_;
  int listed_ = -1;  // the length of this thread's short list, if it has one
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    sample_kernel(const T* logits, const gemcut_sampling* settings, const float* noise, uint8_t* seen,
                  int64_t* tokens, int64_t* failed, int size) {
  __shared__ __align__(8) uint8_t shared[sizeof(Shared)];
  wait_for_previous_kernel();
  const int64_t at = int64_t(blockIdx.x) * size;
  if (seen != nullptr) seen += at;
  if (noise != nullptr) noise += at;
  const int token =
      Row<T>(logits + at, seen, noise, size, settings[blockIdx.x], *reinterpret_cast<Shared*>(shared))
          .choose();
  if (threadIdx.x != 0) return;
  tokens[blockIdx.x] = max(token, 0);  // a valid token, since the next step is queued before anyone looks
  if (token < 0) *failed = 1;
  if (token >= 0 && seen != nullptr) seen[token] = 1;
}

}  // namespace
}  // namespace gemcut::sampling

int gemcut_sample(gemcut_queue queue, const void* logits, int type, const gemcut_sampling* settings,
                  const float* noise, uint8_t* seen, int64_t* tokens, int64_t* failed, int m,
                  int vocabulary) {
  using namespace gemcut;
  using namespace gemcut::sampling;
  if (m < 1 || vocabulary < 1) return GEMCUT_BAD_ARGUMENT;
  auto run = [&](auto tag) {
    using T = typename decltype(tag)::Type;
    return Launcher(queue).run<sample_kernel<T>>(m, kThreads, 0, 1, static_cast<const T*>(logits), settings,
                                                 noise, seen, tokens, failed, vocabulary);
  };
  return type == GEMCUT_FLOAT32 ? run(Tag<float>()) : with_type(type, run);
}
