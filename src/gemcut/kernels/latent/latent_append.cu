// The first launch of latent attention. A block takes one token: six warps norm the queries' latent,
// two norm the cache's, and two rotate its key. Needs sm_80.
#include "../common/launch.cuh"
#include "latent.h"

#ifndef GEMCUT_NO_WARP_BF16_MMA

#include "entry.cuh"

namespace gemcut::latent {
namespace {

constexpr int kTeam = 2 * kWarp;  // threads for the key, and as many for the cache's latent
constexpr int kQueryThreads = 6 * kWarp;
constexpr int kThreads = 2 * kTeam + kQueryThreads;
static_assert(kTeam == kRotary && 8 * kTeam == kLatent,
              "a thread takes one value of the key, or eight of a latent");

// The RMS norm of `size` values by kNormThreads threads, of which this is number `own`. Making it reads the
// gains for each thread's first eight values, which is all of them in the usual sizes.
template <typename T, int kNormThreads>
class Norm {
 public:
  GEMCUT_DEVICE Norm(const float* gain, float epsilon, int size, int own)
      : gain_(gain), epsilon_(epsilon), size_(size), first_(8 * own) {
    load_gains(first_);
  }

  // Writes zeros from `size` up to `padded`. `team` names a barrier.
  GEMCUT_DEVICE void apply(const T* from, T* to, int padded, float* warp_squares, int team) {
    auto load = [&](int at) {
      return Eight<T>(at < size_ ? *reinterpret_cast<const uint4*>(from + at) : uint4{});
    };
    float squares = 0;
    auto count = [&](const Eight<T>& x) {
#pragma unroll
      for (float value : x.values) squares += value * value;
    };
    Eight<T> x = load(first_);
    count(x);
#pragma unroll 1
    for (int at = first_ + kStride; at < size_; at += kStride) count(load(at));
    squares = sum_over_lanes<kWarp>(squares);
    if (threadIdx.x % kWarp == 0) warp_squares[first_ / (8 * kWarp)] = squares;
    sync_team<kNormThreads>(team);
    squares = 0;
#pragma unroll
    for (int warp = 0; warp < kNormThreads / kWarp; ++warp) squares += warp_squares[warp];
    const float inverse = rsqrtf(__fdividef(squares, size_) + epsilon_);
#pragma unroll 1
    for (int at = first_; at < padded; at += kStride) {
      if (at != first_) x = load(at), load_gains(at);
      *reinterpret_cast<uint4*>(to + at) =
          at < size_ ? Eight<T>::rounded([&](int i) { return x[i] * inverse * gains_[i]; }) : uint4{};
    }
  }

 private:
  static constexpr int kStride = 8 * kNormThreads;

  GEMCUT_DEVICE void load_gains(int at) {
#pragma unroll
    for (int i = 0; i < 8; ++i) gains_[i] = at < size_ ? gain_[at + i] : 0;
  }

  const float* const gain_;
  const float epsilon_;
  const int size_, first_;
  float gains_[8];
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    latent_append_kernel(const __grid_constant__ gemcut_latent_attention a) {
  const gemcut_span span = a.spans[blockIdx.y];
  if (int(blockIdx.x) >= span.tokens) return wait_for_previous_kernel();
  const int row = span.first + blockIdx.x, token = span.cached + blockIdx.x, position = a.positions[row];
  T* entry = static_cast<T*>(*a.pages) +
             (int64_t(a.tables[span.table + token / kPage]) * kPage + token % kPage) * kEntry;
  const T* queries =
      static_cast<const T*>(a.compressed) + int64_t(row) * (a.query_rank + a.latent_size + a.rotary_size);
  const T* latent = queries + a.query_rank;
  __shared__ float warp_squares[2][kQueryThreads / kWarp];
  let_next_kernel_start();

  if (const int own = threadIdx.x; own < kTeam) {
    const Turn turn(a, own, position);
    wait_for_previous_kernel();
    entry[kLatent + own] = T(turn(a, own, latent + a.latent_size));
  } else if (own < 2 * kTeam) {
    Norm<T, kTeam> norm(a.latent_gain, a.latent_epsilon, a.latent_size, own - kTeam);
    wait_for_previous_kernel();
    norm.apply(latent, entry, kLatent, warp_squares[0], 0);
  } else if (a.normed_queries != nullptr) {
    Norm<T, kQueryThreads> norm(a.query_gain, a.query_epsilon, a.query_rank, own - 2 * kTeam);
    wait_for_previous_kernel();
    T* to = static_cast<T*>(a.normed_queries) + int64_t(row) * a.query_rank;
    norm.apply(queries, to, a.query_rank, warp_squares[1], 1);
  }
}

}  // namespace
}  // namespace gemcut::latent

int gemcut_latent_append(gemcut_queue queue, const gemcut_latent_attention* a) {
  using namespace gemcut;
  using namespace gemcut::latent;
  return launch(queue, *a, [&](const Launcher& launcher, auto tag) {
    const dim3 grid(a->span_tokens, a->span_count);
    return launcher.run<latent_append_kernel<typename decltype(tag)::Type>>(grid, kThreads, 0, 1, *a);
  });
}

#else

int gemcut_latent_append(gemcut_queue, const gemcut_latent_attention*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
