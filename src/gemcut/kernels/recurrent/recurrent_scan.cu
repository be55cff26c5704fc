// The third launch of a recurrent layer's prefill: a head's state walks over a run's chunks, by the equations
// of chunk.cuh.
//
// The columns of a state never meet, so a warp takes 16 of them and needs no other warp's results. It works
// on the transposes: its sums are S^T, in float32 throughout, and each product's result is the next one's A
// operand without leaving the registers. Rows i and i + 8 of a tile stand for columns 2 i and 2 i + 1 of the
// state, so a lane's values and outputs are neighbours in memory. A block's warps share the chunk's queries,
// keys and couplings, the next of which are copied while these are multiplied. Needs sm_80.
#include "layer.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

#include "chunk.cuh"

namespace gemcut::recurrent {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;

template <typename T>
struct Stage {
  Vectors<T> queries, keys;
  Couplings<T> couplings;
};

template <typename T>
class Scan {
  using Values = uint32_t[kTokenTiles][4];  // a lane's two, for each of its tokens

 public:
  GEMCUT_DEVICE Scan(const gemcut_recurrence& r, const gemcut_run& run)
      : r_(r),
        run_(run),
        slots_(r),
        column_((blockIdx.y * kWarps + threadIdx.x / kWarp) * 16 + threadIdx.x % kWarp / 4 * 2) {}

  GEMCUT_DEVICE void run(Stage<T>* stages) {
    if (run_.source >= 0)
      each_pair(run_.source, [](float& a, float& b, float2& kept) { a = kept.x, b = kept.y; });
    gemcut_chunk chunk = chunk_at(0), next = chunk_at(1);
    wait_for_previous_kernel();
    let_next_kernel_start();

    Values values;
    fetch(stages[0], values, chunk, 0);
#pragma unroll 1
    for (int index = 0; index < run_.chunks; ++index) {
      const gemcut_chunk after_next = chunk_at(index + 2);
      const int end = chunk.first + chunk.tokens, target = r_.targets[end - 1];
      Tile changes[kTokenTiles];
      widen(values, changes);
      wait_for_copies();
      __syncthreads();  // this chunk has landed, and everyone is done with the other stage
      if (index + 1 < run_.chunks) fetch(stages[(index + 1) % 2], values, next, index + 1);

      Stage<T>& stage = stages[index % 2];
      Tile outputs[kTokenTiles];
      read_state(stage, changes, outputs);
      if (is_delta(r_)) {
        Tile solved[kTokenTiles];
        add_coupled(solved, changes, stage.couplings.changes);
#pragma unroll
        for (int tile = 0; tile < kTokenTiles; ++tile) changes[tile] = solved[tile];
      }
      add_coupled(outputs, changes, stage.couplings.outputs);
      write(outputs, chunk);
      update_state(stage, changes);
      if (target >= 0) store(target, end - run_.first);
      chunk = next, next = after_next;
    }
  }

 private:
  GEMCUT_DEVICE gemcut_chunk chunk_at(int index) const {
    return r_.chunks[run_.first_chunk + min(index, run_.chunks - 1)];
  }

  GEMCUT_DEVICE bool exists() const { return column_ < r_.value_size; }

  GEMCUT_DEVICE void fetch(Stage<T>& stage, Values& values, const gemcut_chunk& chunk, int index) const {
    const int offset = blockIdx.x / group_of(r_) * r_.key_size, channels = channels_of(r_);
    stage.queries.template copy<kThreads>(r_, chunk, r_.query_channel + offset);
    stage.keys.template copy<kThreads>(r_, chunk, r_.key_channel + offset);
    constexpr int kPieces = sizeof(stage.couplings) / 16;
    const uint4* couplings = Couplings<T>::of(r_, run_.first_chunk + index, blockIdx.x);
#pragma unroll
    for (int first = 0; first < kPieces; first += kThreads) {
      const int i = first + threadIdx.x;
      copy_if<16>(i < kPieces, reinterpret_cast<uint4*>(&stage.couplings) + i, couplings + i);
    }

    const T* from = static_cast<const T*>(r_.convolved) + int64_t(chunk.first) * channels + r_.value_channel +
                    blockIdx.x * r_.value_size + column_;
#pragma unroll
    for (int i = 0; i < kTokenTiles * 4; ++i) {
      const int token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      values[i / 4][i % 4] =
          exists() && token < chunk.tokens ? *reinterpret_cast<const uint32_t*>(from + token * channels) : 0;
    }
  }

  static GEMCUT_DEVICE void widen(const Values& values, Tile (&tiles)[kTokenTiles]) {
#pragma unroll
    for (int i = 0; i < kTokenTiles * 4; ++i) {
      const float2 pair = Pair<T>::widen(values[i / 4][i % 4]);
      float* sums = tiles[i / 4].halves[i / 2 % 2];
      sums[i % 2] = pair.x, sums[i % 2 + 2] = pair.y;
    }
  }

  // outputs = diag(d) Q S, and for Gated DeltaNet changes -= diag(d) K S.
  GEMCUT_DEVICE void read_state(const Stage<T>& stage, Tile (&changes)[kTokenTiles],
                                Tile (&outputs)[kTokenTiles]) {
    const float excess = excess_over_range(), shrink = __frcp_rn(excess);
    uint4 operands[kDimTiles];
#pragma unroll
    for (int step = 0; step < kDimTiles; ++step) {
      Tile shrunk = state_[step];
      if constexpr (Pair<T>::kHalf)
        shrunk.each_column([&](float& a, float& b, int) { a *= shrink, b *= shrink; });
      operands[step] = shrunk.operand<T>();
    }
    auto multiply = [&](Tile(&sums)[kTokenTiles], const Vectors<T>& vectors) {
#pragma unroll
      for (int i = 0; i < kDimTiles * kTokenTiles; ++i) {
        const int step = i / kTokenTiles, tile = i % kTokenTiles;
        sums[tile].add_product<T>(operands[step], vectors.square(tile, step));
      }
      scale_tokens(sums, stage.couplings.decays, excess);
    };
    if (is_delta(r_)) {
      Tile recalled[kTokenTiles];
      multiply(recalled, stage.keys);
#pragma unroll
      for (int i = 0; i < kTokenTiles * 8; ++i)
        changes[i / 8].halves[i / 4 % 2][i % 4] -= recalled[i / 8].halves[i / 4 % 2][i % 4];
    }
    multiply(outputs, stage.queries);
  }

  // A state may outgrow float16 while the outputs do not. This is the power of two to divide it by first.
  GEMCUT_DEVICE float excess_over_range() {
    if constexpr (!Pair<T>::kHalf) return 1;
    float peak = 1 << 14;
#pragma unroll
    for (Tile& tile : state_)
      tile.each_column([&](float a, float b, int) { peak = fmaxf(peak, fmaxf(fabsf(a), fabsf(b))); });
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 1));  // a quad holds the whole of its two columns
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 2));
    return __uint_as_float(__float_as_uint(peak) & 0x7f800000) / (1 << 14);
  }

  // sums += matrix times changes.
  static GEMCUT_DEVICE void add_coupled(Tile (&sums)[kTokenTiles], const Tile (&changes)[kTokenTiles],
                                        const Triangle<T>& matrix) {
#pragma unroll
    for (int from = 0; from < kTokenTiles; ++from) {
      const uint4 operand = changes[from].operand<T>();
#pragma unroll
      for (int to = from; to < kTokenTiles; ++to) sums[to].add_product<T>(operand, matrix.operands(to, from));
    }
  }

  GEMCUT_DEVICE void update_state(const Stage<T>& stage, Tile (&changes)[kTokenTiles]) {
    const float decay = stage.couplings.decays[kChunk - 1];
#pragma unroll
    for (Tile& tile : state_) tile.each_column([&](float& a, float& b, int) { a *= decay, b *= decay; });
    scale_tokens(changes, stage.couplings.carried, 1);
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const uint4 operand = changes[tile].operand<T>();
#pragma unroll
      for (int step = 0; step < kDimTiles; ++step) {
        const uint4 k = stage.keys.template square<true>(tile, step);
        state_[step].add_product<T>(operand, {k.x, k.z, k.y, k.w});
      }
    }
  }

  static GEMCUT_DEVICE void scale_tokens(Tile (&tiles)[kTokenTiles], const float* factors, float common) {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      tiles[tile].each_column([&](float& a, float& b, int token) {
        const float factor = factors[tile * 16 + token] * common;
        a *= factor, b *= factor;
      });
    }
  }

  GEMCUT_DEVICE void write(Tile (&outputs)[kTokenTiles], const gemcut_chunk& chunk) const {
    const int width = r_.heads * r_.value_size;
    T* to = static_cast<T*>(r_.out) + int64_t(chunk.first) * width + blockIdx.x * r_.value_size + column_;
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      outputs[tile].each_column([&](float a, float b, int token) {
        if (exists() && tile * 16 + token < chunk.tokens)
          *reinterpret_cast<uint32_t*>(to + (tile * 16 + token) * width) = Pair<T>::round(a, b);
      });
    }
  }

  // The state after the run's first `tokens`. The convolution's history is kept here, when its readers are
  // done.
  GEMCUT_DEVICE void store(int slot, int tokens) {
    each_pair(slot, [](float a, float b, float2& kept) { kept = {a, b}; });
    const Role role = Role(threadIdx.x / kWarp);
    if (blockIdx.y > 0 || role > kValue || !Head<T>(r_, blockIdx.x).keeps(role)) return;
    const Channels<T> channels(r_, run_, role, blockIdx.x);
#pragma unroll 1
    for (int token = tokens - kTaps; token < tokens; ++token)
      channels.keep(slot, token, channels.input(token));
  }

  // Calls visit(a, b, kept) with this lane's two columns in each of its rows, and their place in a slot.
  template <typename Visit>
  GEMCUT_DEVICE void each_pair(int slot, Visit visit) {
    float* first = slots_.state(slot, blockIdx.x) + column_;
#pragma unroll
    for (int step = 0; step < kDimTiles; ++step) {
      state_[step].each_column([&](float& a, float& b, int row) {
        if (exists() && step * 16 + row < r_.key_size)
          visit(a, b, *reinterpret_cast<float2*>(first + (step * 16 + row) * r_.value_size));
      });
    }
  }

  const gemcut_recurrence& r_;
  const gemcut_run run_;
  const Slots slots_;
  const int column_;  // the first of this lane's two
  Tile state_[kDimTiles];
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    recurrent_scan_kernel(const __grid_constant__ gemcut_recurrence r) {
  extern __shared__ __align__(16) uint8_t memory[];
  const gemcut_run run = r.runs[blockIdx.z];
  if (run.tokens == 0) return wait_for_previous_kernel();
  Scan<T>(r, run).run(reinterpret_cast<Stage<T>*>(memory));
}

}  // namespace
}  // namespace gemcut::recurrent

int gemcut_recurrent_scan(gemcut_queue queue, const gemcut_recurrence* r) {
  using namespace gemcut;
  using namespace gemcut::recurrent;
  if (r->run_count < 1 || r->run_count > 65535) return GEMCUT_BAD_ARGUMENT;
  return launch(queue, *r, [&](const Launcher& launcher, auto tag) {
    using T = typename decltype(tag)::Type;
    const dim3 grid(r->heads, ceil_div(r->value_size, 16 * kWarps), r->run_count);
    return launcher.run<recurrent_scan_kernel<T>>(grid, kThreads, 2 * sizeof(Stage<T>), 1, *r);
  });
}

#else

int gemcut_recurrent_scan(gemcut_queue, const gemcut_recurrence*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
