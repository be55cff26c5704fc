// Decoding in a recurrent layer: the convolution, the update of the state and the gated norm in one launch.
//
// A block takes one head of one run. Its state is copied to shared memory while the previous kernel still
// runs; a warp has 16 of its rows, and a lane four columns. The state is multiplied by the query and the key
// in one pass, before its update, since q (S + k u^T) = q S + (q . k) u. A run of several tokens is a draft,
// which leaves the state after each in a slot of its own. Needs sm_80.
#include "layer.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

namespace gemcut::recurrent {
namespace {

constexpr int kWarps = 8, kRows = kDim / kWarps;
constexpr int kThreads = (kWarps + 3) * kWarp;

// Two blocks fit an SM of Hopper's, and one fits beside a block of the decode matmul.
struct Shared {
  float4 state[kWarps][kRows][kWarp];
  float4 convolved[3][kWarp];         // by role
  float4 products[2][kWarps][kWarp];  // of the query and the key with each warp's rows of the state
};

// This thread's part of a head's state. No other thread touches it, so it needs no barrier.
class State {
 public:
  GEMCUT_DEVICE State(const gemcut_recurrence& r, Shared& shared, int source)
      : shared_(shared),
        slots_(r),
        row_fours_(r.value_size / 4),
        rows_(lane() < row_fours_ ? r.key_size - warp() * kRows : 0) {
    const float4* from = address(max(source, 0));
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      copy_16_bytes(&row(i), i < rows_ ? from + i * row_fours_ : address(0), source >= 0 && i < rows_);
  }

  // Leaves this warp's part of the query's and the key's products in shared memory.
  GEMCUT_DEVICE void multiply() const {
    float4 by_query = {}, by_key = {};
#pragma unroll 4
    for (int i = 0; i < kRows; ++i)
      by_query = by_query + row(i) * factor(kQuery, i), by_key = by_key + row(i) * factor(kKey, i);
    shared_.products[kQuery][warp()][lane()] = by_query, shared_.products[kKey][warp()][lane()] = by_key;
  }

  GEMCUT_DEVICE void update(float decay, const float4& change, int target, bool is_last) const {
    float4* to = address(max(target, 0));
#pragma unroll 4
    for (int i = 0; i < kRows; ++i) {
      const float4 updated = row(i) * decay + change * factor(kKey, i);
      if (target >= 0 && i < rows_) to[i * row_fours_] = updated;
      if (!is_last) row(i) = updated;
    }
  }

 private:
  static GEMCUT_DEVICE int warp() { return threadIdx.x / kWarp; }
  static GEMCUT_DEVICE int lane() { return threadIdx.x % kWarp; }
  GEMCUT_DEVICE float4& row(int i) const { return shared_.state[warp()][i][lane()]; }

  GEMCUT_DEVICE float factor(Role role, int i) const {
    return reinterpret_cast<const float*>(shared_.convolved[role] + warp() * kRows / 4)[i];
  }

  // Of its first row. A thread that has none gets an address that is at least inside the slot.
  GEMCUT_DEVICE float4* address(int slot) const {
    return reinterpret_cast<float4*>(slots_.state(slot, blockIdx.x)) +
           (rows_ > 0 ? warp() * kRows * row_fours_ + lane() : 0);
  }

  Shared& shared_;
  const Slots slots_;
  const int row_fours_, rows_;
};

GEMCUT_DEVICE void sync_both_roles() { sync_team<kThreads>(0); }

// The warps that hold the state.
template <typename T>
GEMCUT_DEVICE void walk_state(const gemcut_recurrence& r, const gemcut_run& run, Shared& shared) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const bool writes = warp == 0 && 4 * lane < r.value_size;
  const Head<T> head(r, blockIdx.x);
  const State state(r, shared, run.source);
  const float4 gain = writes && r.finishes ? reinterpret_cast<const float4*>(r.gains)[lane] : float4{};
  wait_for_previous_kernel();
  let_next_kernel_start();

#pragma unroll 1
  for (int row = run.first; row < run.first + run.tokens; ++row) {
    const int target = r.targets[row];
    const bool is_last = row + 1 == run.first + run.tokens;
    const float4 gate = writes && r.finishes ? load_four(head.gates(row) + 4 * lane) : float4{};
    const Rates rates = head.rates(row);
    const float decay = expf(rates.log_decay);
    wait_for_copies();
    sync_both_roles();  // the token has been convolved

    state.multiply();
    const float overlap =
        sum_over_lanes<kWarp>(dot(shared.convolved[kQuery][lane], shared.convolved[kKey][lane]));
    sync_both_roles();  // every warp has its products

    auto total = [&](Role role) {
      float4 sum = {};
#pragma unroll
      for (const auto& products : shared.products[role]) sum = sum + products[lane];
      return sum;
    };
    const float4 value = shared.convolved[kValue][lane];
    const float4 change = (is_delta(r) ? value + total(kKey) * -decay : value) * rates.strength;
    if (warp == 0) {
      float4 out = total(kQuery) * decay + change * overlap + value * head.skip();
      if (r.finishes) {
        const float mean = __fdividef(sum_over_lanes<kWarp>(dot(out, out)), r.value_size);
        out = out * rsqrtf(mean + r.epsilon) * gain * silu(gate);
      }
      T* to = static_cast<T*>(r.out) + (int64_t(row) * r.heads + blockIdx.x) * r.value_size;
      if (writes) reinterpret_cast<uint2*>(to)[lane] = round_four<T>(out);
    }
    state.update(decay, change, target, is_last);
    if (!is_last) sync_both_roles();  // the next may be convolved
  }
}

// Three more warps, which convolve the query, the key and the value.
template <typename T>
GEMCUT_DEVICE void walk_inputs(const gemcut_recurrence& r, const gemcut_run& run, Shared& shared) {
  const Role role = Role(threadIdx.x / kWarp - kWarps);
  const bool keeps = Head<T>(r, blockIdx.x).keeps(role);
  const Channels<T> channels(r, run, role, blockIdx.x);
  const Filter filter(r, channels);
  float4 window[kTaps];
#pragma unroll
  for (int i = 1; i < kTaps; ++i) window[i] = channels.input(i - kTaps);
  wait_for_previous_kernel();
  let_next_kernel_start();

#pragma unroll 1
  for (int token = 0; token < run.tokens; ++token) {
#pragma unroll
    for (int i = 1; i < kTaps; ++i) window[i - 1] = window[i];
    window[kTaps - 1] = channels.own_input(token);
    const int target = r.targets[run.first + token];
    float4 convolved = filter(window);
    if (is_delta(r) && role != kValue) convolved = convolved * length_factor(r, role, convolved);
    if (token > 0) sync_both_roles();
    shared.convolved[role][threadIdx.x % kWarp] = convolved;
    sync_both_roles();
    sync_both_roles();  // these warps have no part in the products, but racecheck wants them at every barrier

    // In place, the newest input takes the one row of the history that no block of the group reads.
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      if (keeps && target >= 0 && (target != run.source || i == kTaps - 1))
        channels.keep(target, token + i + 1 - kTaps, window[i]);
    }
  }
}

// With more registers it could not start beside a block of the decode matmul.
template <typename T>
__global__ void __maxnreg__(72) recurrent_step_kernel(const __grid_constant__ gemcut_recurrence r) {
  extern __shared__ __align__(16) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const gemcut_run run = r.runs[blockIdx.y];
  // A grid that ended without any block waiting would let the next kernel overtake the previous one.
  if (run.tokens == 0) return wait_for_previous_kernel();
  threadIdx.x < kWarps* kWarp ? walk_state<T>(r, run, shared) : walk_inputs<T>(r, run, shared);
}

}  // namespace
}  // namespace gemcut::recurrent

int gemcut_recurrent_step(gemcut_queue queue, const gemcut_recurrence* r) {
  using namespace gemcut;
  using namespace gemcut::recurrent;
  if (r->run_count < 1 || r->run_count > 65535 || (r->finishes && r->kind != GEMCUT_DELTA_NET))
    return GEMCUT_BAD_ARGUMENT;
  return launch(queue, *r, [&](const Launcher& launcher, auto tag) {
    const dim3 grid(r->heads, r->run_count);
    return launcher.run<recurrent_step_kernel<typename decltype(tag)::Type>>(grid, kThreads, sizeof(Shared),
                                                                             1, *r);
  });
}

#else

int gemcut_recurrent_step(gemcut_queue, const gemcut_recurrence*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
