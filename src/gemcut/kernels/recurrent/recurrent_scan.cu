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
static_assert(kWarps * 16 == Values::kColumns, "a block takes one part of a head's values");

template <typename T>
struct Stage {
  Vectors<T> vectors[2];  // by role
  Couplings<T> couplings;
};

template <typename T>
class Scan {
  using OwnValues = uint2[kChunk / 8];  // a lane's two columns, for two tokens of every eight

 public:
  GEMCUT_DEVICE Scan(const gemcut_recurrence& r, const gemcut_run& run)
      : r_(r),
        run_(run),
        slots_(r),
        key_head_(blockIdx.x / group_of(r)),
        column_((blockIdx.y * kWarps + threadIdx.x / kWarp) * 16 + threadIdx.x % kWarp / 4 * 2) {}

  GEMCUT_DEVICE void run(Stage<T>* stages) {
    if (run_.source >= 0) load();
    gemcut_chunk chunk = chunk_at(0);
    wait_for_previous_kernel();
    let_next_kernel_start();

    OwnValues values;
    fetch(stages[0], values, 0);
#pragma unroll 1
    for (int index = 0; index < run_.chunks; ++index) {
      const gemcut_chunk next = chunk_at(index + 1);
      const int end = chunk.first + chunk.tokens, target = r_.targets[end - 1];
      Tile changes[kTokenTiles];
      widen(values, changes);
      wait_for_copies();
      __syncthreads();  // this chunk has landed, and everyone is done with the other stage
      if (index + 1 < run_.chunks) fetch(stages[(index + 1) % 2], values, index + 1);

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
      if (exists()) chunk.tokens == kChunk ? write<true>(outputs, chunk) : write<false>(outputs, chunk);
      update_state(stage, changes);
      if (target >= 0) store(target, end - run_.first);
      chunk = next;
    }
  }

 private:
  GEMCUT_DEVICE gemcut_chunk chunk_at(int index) const {
    return r_.chunks[run_.first_chunk + min(index, run_.chunks - 1)];
  }

  GEMCUT_DEVICE bool exists() const { return column_ < r_.value_size; }

  GEMCUT_DEVICE void fetch(Stage<T>& stage, OwnValues& values, int index) const {
    const int chunk = run_.first_chunk + index;
    copy_object<kThreads>(stage.vectors, Vectors<T>::of(r_, chunk, key_head_));
    copy_object<kThreads>(stage.couplings, Couplings<T>::of(r_, chunk, blockIdx.x));
    const Values& all = Values::of(r_, chunk, blockIdx.x)[blockIdx.y];
#pragma unroll
    for (int i = 0; i < kChunk / 8; ++i)
      values[i] = reinterpret_cast<const uint2*>(all.pairs[i])[threadIdx.x];
  }

  static GEMCUT_DEVICE void widen(const OwnValues& values, Tile (&tiles)[kTokenTiles]) {
#pragma unroll
    for (int i = 0; i < kChunk / 8; ++i) {
      const float2 even = Pair<T>::widen(values[i].x), odd = Pair<T>::widen(values[i].y);
      float* sums = tiles[i / 2].halves[i % 2];
      sums[0] = even.x, sums[1] = odd.x, sums[2] = even.y, sums[3] = odd.y;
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
      multiply(recalled, stage.vectors[kKey]);
#pragma unroll
      for (int i = 0; i < kTokenTiles * 8; ++i)
        changes[i / 8].halves[i / 4 % 2][i % 4] -= recalled[i / 8].halves[i / 4 % 2][i % 4];
    }
    multiply(outputs, stage.vectors[kQuery]);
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
        const uint4 k = stage.vectors[kKey].template square<true>(tile, step);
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

  // The stores of a whole chunk need no branch each.
  template <bool kIsWhole>
  GEMCUT_DEVICE void write(Tile (&outputs)[kTokenTiles], const gemcut_chunk& chunk) const {
    const int width = r_.heads * r_.value_size;
    T* to = static_cast<T*>(r_.out) + int64_t(chunk.first) * width + blockIdx.x * r_.value_size + column_;
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      outputs[tile].each_column([&](float a, float b, int token) {
        if (kIsWhole || tile * 16 + token < chunk.tokens)
          *reinterpret_cast<uint32_t*>(to + (tile * 16 + token) * width) = Pair<T>::round(a, b);
      });
    }
  }

  // Without a branch, so that all the loads are in flight together: what does not exist reads the first row.
  GEMCUT_DEVICE void load() {
    const float* first = slots_.state(run_.source, blockIdx.x);
    each_pair([&](float& a, float& b, int place) {
      const float2 kept = *reinterpret_cast<const float2*>(first + max(place, 0));
      a = place < 0 ? 0 : kept.x, b = place < 0 ? 0 : kept.y;
    });
  }

  // The state after the run's first `tokens`. The convolution's history is kept here, when its readers are
  // done.
  GEMCUT_DEVICE void store(int slot, int tokens) {
    float* first = slots_.state(slot, blockIdx.x);
    each_pair([&](float a, float b, int place) {
      if (place >= 0) *reinterpret_cast<float2*>(first + place) = {a, b};
    });
    const Role role = Role(threadIdx.x / kWarp);
    if (blockIdx.y > 0 || role > kValue || !Head<T>(r_, blockIdx.x).keeps(role)) return;
    const Channels<T> channels(r_, run_, role, blockIdx.x);
    float4 inputs[kTaps];
#pragma unroll
    for (int i = 0; i < kTaps; ++i) inputs[i] = channels.input(tokens - kTaps + i);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) channels.keep(slot, tokens - kTaps + i, inputs[i]);
  }

  // Calls visit(a, b, place) with this lane's two columns in each of its rows, and their place in a state or
  // -1.
  template <typename Visit>
  GEMCUT_DEVICE void each_pair(Visit visit) {
#pragma unroll
    for (int step = 0; step < kDimTiles; ++step) {
      state_[step].each_column([&](float& a, float& b, int row) {
        visit(a, b,
              exists() && step * 16 + row < r_.key_size ? (step * 16 + row) * r_.value_size + column_ : -1);
      });
    }
  }

  const gemcut_recurrence& r_;
  const gemcut_run run_;
  const Slots slots_;
  const int key_head_;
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
    const dim3 grid(r->heads, ceil_div(r->value_size, Values::kColumns), r->run_count);
    return launcher.run<recurrent_scan_kernel<T>>(grid, kThreads, 2 * sizeof(Stage<T>), 1, *r);
  });
}

#else

int gemcut_recurrent_scan(gemcut_queue, const gemcut_recurrence*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
