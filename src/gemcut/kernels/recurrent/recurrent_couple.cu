// The second launch of a recurrent layer's prefill: the couplings of chunk.cuh. A block takes one head of one
// chunk. Each warp multiplies 16 tokens' queries and keys by the keys up to theirs, and then two warps invert
// I + A by forward substitution in float32, a column to a thread. Needs sm_80.
#include "layer.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

#include "chunk.cuh"

namespace gemcut::recurrent {
namespace {

constexpr int kThreads = kTokenTiles * kWarp;

template <typename T>
struct Shared {
  union {
    Vectors<T> vectors[2];  // by role
    struct {                // once those have been multiplied
      Couplings<T> couplings;
      alignas(16) float system[kChunk][kChunk + 8];  // A
    } results;
  };
  float log_decays[kChunk], strengths[kChunk];

  Shared() = delete;
};

// By one warp, two tokens to a lane: the running sums of the log decays. Padding changes nothing.
template <typename T>
GEMCUT_DEVICE void sum_rates(const Head<T>& head, const gemcut_chunk& chunk, Shared<T>& shared) {
  const int lane = threadIdx.x % kWarp;
  Rates own[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    own[i] = head.rates(chunk.first + min(2 * lane + i, chunk.tokens - 1));
    if (2 * lane + i >= chunk.tokens) own[i] = {};
    shared.strengths[2 * lane + i] = own[i].strength;
  }
  float sum = own[0].log_decay + own[1].log_decay;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  const float before = __shfl_up_sync(kAllLanes, sum, 1);
  shared.log_decays[2 * lane] = (lane > 0 ? before : 0) + own[0].log_decay;
  shared.log_decays[2 * lane + 1] = sum;
}

// From one tile of the products to that tile of P and of A. Decays are divided as logarithms, since either
// alone may underflow.
template <typename T>
GEMCUT_DEVICE void decay_and_store(const gemcut_recurrence& r, const Head<T>& head, Tile& outputs,
                                   Tile& system, int row_tile, int column_tile, Shared<T>& shared) {
  const int lane = threadIdx.x % kWarp;
  auto row = [&](int e) { return row_tile * 16 + e / 2 % 2 * 8 + lane / 4; };
  auto column = [&](int e) { return column_tile * 16 + e / 4 * 8 + lane % 4 * 2 + e % 2; };
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    const int i = row(e), j = column(e);
    const float decay = __expf(shared.log_decays[i] - shared.log_decays[j]);
    float &p = outputs.halves[e / 4][e % 4], &a = system.halves[e / 4][e % 4];
    p = j > i ? 0 : p * decay * (is_delta(r) ? 1 : shared.strengths[j]) + (j == i ? head.skip() : 0);
    a = j >= i ? 0 : a * decay * shared.strengths[i];
  }
  // Only now, since the compiler would not move a later load ahead of these stores.
#pragma unroll
  for (int e = 0; e < 8; e += 2) {
    const float *p = &outputs.halves[e / 4][e % 4], *a = &system.halves[e / 4][e % 4];
    reinterpret_cast<uint32_t&>(shared.results.couplings.outputs.at(row(e), column(e))) =
        Pair<T>::round(p[0], p[1]);
    reinterpret_cast<float2&>(shared.results.system[row(e)][column(e)]) = {a[0], a[1]};
  }
}

// Column kFirst + lane of W. The rows above kFirst are zero, and A is read as a broadcast.
template <int kFirst, typename T>
GEMCUT_DEVICE void invert(Shared<T>& shared) {
  const int column = kFirst + threadIdx.x % kWarp;
  const float strength = shared.strengths[column];
  float solved[kChunk] = {};
#pragma unroll
  for (int i = kFirst; i < kChunk; ++i) {
    float4 sums = {};
#pragma unroll
    for (int j = kFirst; j < i; j += 4) {
      const float4 a = *reinterpret_cast<const float4*>(&shared.results.system[i][j]);
      sums = sums + a * float4{solved[j], solved[j + 1], solved[j + 2], solved[j + 3]};
    }
    solved[i] = (i == column ? strength : 0) - ((sums.x + sums.y) + (sums.z + sums.w));
  }
#pragma unroll
  for (int i = kFirst; i < kChunk; ++i) {
    if (i / 16 >= column / 16) shared.results.couplings.changes.at(i, column) = T(solved[i]);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 4)
    recurrent_couple_kernel(const __grid_constant__ gemcut_recurrence r) {
  extern __shared__ __align__(16) uint8_t memory[];
  Shared<T>& shared = *reinterpret_cast<Shared<T>*>(memory);
  Couplings<T>& couplings = shared.results.couplings;
  const gemcut_chunk chunk = r.chunks[blockIdx.x];
  const Head<T> head(r, blockIdx.y);
  // The warps' work is uneven, so it goes round, or one of the SM's four schedulers would get the most.
  const int warp = (threadIdx.x / kWarp + blockIdx.x + blockIdx.y) % kTokenTiles;
  // The scan is not let in early: it has few blocks, which would crowd into the first SMs to fall idle.
  wait_for_previous_kernel();
  if (chunk.tokens == 0) return;

  copy_object<kThreads>(shared.vectors, Vectors<T>::of(r, blockIdx.x, blockIdx.y / group_of(r)));
  if (warp == 0) sum_rates(head, chunk, shared);
  wait_for_copies();
  __syncthreads();

  Tile by_queries[kTokenTiles], by_keys[kTokenTiles];
#pragma unroll
  for (int step = 0; step < kDimTiles; ++step) {
    const uint4 q = shared.vectors[kQuery].square(warp, step), k = shared.vectors[kKey].square(warp, step);
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      if (tile > warp) continue;
      const uint4 keys = shared.vectors[kKey].square(tile, step);
      by_queries[tile].add_product<T>({q.x, q.z, q.y, q.w}, keys);
      by_keys[tile].add_product<T>({k.x, k.z, k.y, k.w}, keys);
    }
  }
  __syncthreads();  // the results take the vectors' place

#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
    if (tile <= warp) decay_and_store(r, head, by_queries[tile], by_keys[tile], warp, tile, shared);
  }
  if (const int i = threadIdx.x; i < kChunk) {
    couplings.decays[i] = __expf(shared.log_decays[i]);
    couplings.carried[i] = __expf(shared.log_decays[kChunk - 1] - shared.log_decays[i]) *
                           (is_delta(r) ? 1 : shared.strengths[i]);
  }
  __syncthreads();

  if (is_delta(r) && warp == 0) invert<0>(shared);
  if (is_delta(r) && warp == 1) invert<kWarp>(shared);
  __syncthreads();

  uint4* to = reinterpret_cast<uint4*>(Couplings<T>::of(r, blockIdx.x, blockIdx.y));
  for (int i = threadIdx.x; i < sizeof(couplings) / 16; i += kThreads)
    to[i] = reinterpret_cast<const uint4*>(&couplings)[i];
}

}  // namespace
}  // namespace gemcut::recurrent

int gemcut_recurrent_couple(gemcut_queue queue, const gemcut_recurrence* r) {
  using namespace gemcut;
  using namespace gemcut::recurrent;
  if (r->chunk_count < 1) return GEMCUT_BAD_ARGUMENT;
  return launch(queue, *r, [&](const Launcher& launcher, auto tag) {
    using T = typename decltype(tag)::Type;
    return launcher.run<recurrent_couple_kernel<T>>(dim3(r->chunk_count, r->heads), kThreads,
                                                    sizeof(Shared<T>), 1, *r);
  });
}

#else

int gemcut_recurrent_couple(gemcut_queue, const gemcut_recurrence*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
