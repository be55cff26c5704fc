// The epilogue of a Hopper block. A whole patch is streamed: it goes through shared memory, by TMA stores
// that run on while the next patch begins. With split-K the parties' sums are added up through distributed
// shared memory and written from registers, and so is any patch whose rows are not aligned for TMA.
#pragma once

#include "../../common/ptx_sm90.cuh"
#include "problem.cuh"

namespace gemcut::hopper {

struct Place {
  int token, output;
};

// Where a thread sits in its block. Team and group mean nothing for the loaders, which come last.
struct Seat {
  int lane, warp, team, group;

  GEMCUT_DEVICE explicit Seat(const gemcut_tiling& t)
      : lane(threadIdx.x % kWarp),
        warp(pin(threadIdx.x / kWarp)),  // so the compiler knows it is uniform
        team((warp >= 4 * t.groups) + (warp >= 8 * t.groups) + (warp >= 12 * t.groups)),
        group(warp / 4 - team * t.groups) {}
};

GEMCUT_DEVICE int rank() { return blockIdx.x; }  // in the cluster

struct OutputState {
  float scales[kMaxOutputs], biases[kMaxOutputs];  // the factors: what the patch's outputs get last
  Barrier factors_full, factors_free, inbox_full;
};

template <typename Math>
class Output {
  using T = typename Math::Value;
  static constexpr Part kPart = Math::kPart;
  static constexpr bool kXIsA = kPart.x_is_a();
  static constexpr int kQuads = kPart.quads();

 public:
  using Sums = float[4 * kQuads];

  GEMCUT_DEVICE Output(const Problem& problem, const Seat& seat, OutputState& state, uint8_t* stages)
      : p_(problem),
        t_(problem.call.tiling),
        g_(problem.geometry),
        seat_(seat),
        state_(state),
        room_(stages + g_.after) {}

  GEMCUT_DEVICE void init_barriers() const {
    state_.factors_full.init(kWarp), state_.factors_free.init(math_threads()), state_.inbox_full.init(1);
    state_.inbox_full.arrive_and_expect(p_.shares[rank()].inbox_bytes);
  }

  // The weight warp, once a patch: a trip to memory at the end would cost as much as a small layer.
  GEMCUT_DEVICE void load_factors(int first, uint32_t lap) const {
    const gemcut_matmul& call = p_.call;
    state_.factors_free.wait(lap ^ 1);
    if (call.bias != nullptr) wait_for_previous_kernel();
#pragma unroll 2
    for (int i = seat_.lane; i < t_.outputs; i += kWarp) {
      const bool has_bias = call.bias != nullptr && first + i < call.weight.n;
      // Adding -0 changes nothing, not even the sign of a zero.
      state_.biases[i] = has_bias ? load_as_float(call.bias, call.bias_type, first + i) : -0.f;
      state_.scales[i] = output_scale<Math>(call.weight, first + i);
    }
    state_.factors_full.arrive();
  }

  GEMCUT_DEVICE void stream(Sums& sums, Place origin, uint32_t lap) const {
    constexpr int kRowBytes = kPart.box_outputs() * 2, kBoxBytes = kPart.tokens * kRowBytes;
    const Place part = part_origin();
    uint8_t* boxes = room_ + seat_.group * kPart.y_bytes();
    // The row that this lane points at. Weights as the A operand give sums that must be transposed.
    const int near = seat_.lane / 8 % 2 * 8, far = seat_.lane / 16 * 8;
    const Place row = {seat_.lane % 8 + (kXIsA ? near : far), kXIsA ? far : near};
    const int swizzle = row.token * kRowBytes / 128 % (kRowBytes / 16) * 16;

    state_.factors_full.wait(lap);
    if (has_factors()) {  // in a loop of their own, since no load moves across the stores below
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i) sums[i] = finished(sums[i], i / 4, i % 4);
    }
    state_.factors_free.arrive();
    wait_until_stores_have_read();
    g_.after == 0 ? sync_first(math_threads()) : sync_team<kGroupThreads>(seat_.group);
#pragma unroll
    for (int square = 0; square < kQuads / 2; ++square) {
      auto pair = [&](int i) {
        return Pair<T>::round(sums[8 * square + 2 * i], sums[8 * square + 2 * i + 1]);
      };
      const Place at = square_origin(square);
      uint8_t* line = boxes + at.output * 2 / kRowBytes * kBoxBytes + (at.token + row.token) * kRowBytes;
      store_matrices<!kXIsA>(line + ((at.output * 2 % kRowBytes + row.output * 2) ^ swizzle),
                             {pair(0), pair(1), pair(2), pair(3)});
    }
    publish_shared();
    sync_team<kGroupThreads>(seat_.group);
    if (seat_.warp % 4 != 0 || seat_.lane != 0) return;
#pragma unroll 1
    for (int box = 0; box < kPart.outputs / kPart.box_outputs(); ++box) {
      const int output = origin.output + part.output + box * kPart.box_outputs();
      store_box(boxes + box * kBoxBytes, p_.y, {output, origin.token + part.token, 0});
    }
  }

  // Block q % split finishes quad q. Every party puts it into that block's inbox, [q / split][party][thread].
  GEMCUT_DEVICE void add_up_and_write(const Sums& sums, Place origin) const {
    const int threads = t_.groups * kGroupThreads;
    float4* const inbox =
        reinterpret_cast<float4*>(room_) + seat_.group * kGroupThreads + threadIdx.x % kGroupThreads;
    if (t_.split > 1) cluster_wait();
    if (g_.after == 0 && t_.split > 1) cluster_arrive(), cluster_wait();
    if (g_.after == 0 && t_.split == 1) sync_first(math_threads());

    float4* place = inbox + (seat_.team * t_.split + rank()) * threads;
    int block = 0;
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const float4 quad = in_transit({sums[4 * q], sums[4 * q + 1], sums[4 * q + 2], sums[4 * q + 3]});
      block == rank() ? void(*place = quad) : send(block, place, quad, state_.inbox_full);
      if (++block == t_.split) block = 0, place += g_.parties * threads;
    }
    state_.factors_full.wait(0);
    if (t_.teams > 1) sync_first(math_threads());
    state_.inbox_full.wait(0);

    const Place part = part_origin();
    const Place corner = {origin.token + part.token + seat_.lane / 4,
                          origin.output + part.output + seat_.lane % 4 * 2};
#pragma unroll 1
    for (unsigned own = seat_.team, q; (q = own * t_.split + rank()) < kQuads; own += t_.teams) {
      const float4* terms = inbox + own * g_.parties * threads;
      float4 total = terms[0];
#pragma unroll 1
      for (int party = 1; party < g_.parties; ++party) total = total + terms[party * threads];
      total = in_transit(total);
      const uint32_t top = Pair<T>::round(finished(total.x, q, 0), finished(total.y, q, 1));
      const uint32_t bottom = Pair<T>::round(finished(total.z, q, 2), finished(total.w, q, 3));
      const Place square = square_origin(q / 2);
      const int token = corner.token + square.token, output = corner.output + square.output, half = q % 2 * 8;
      if constexpr (kXIsA) {
        write_pair(top, token, output + half);
        write_pair(bottom, token + 8, output + half);
      } else {
        write_pair(transposed(top), token + half, output);
        write_pair(transposed(bottom), token + half, output + 8);
      }
    }
  }

 private:
  // Its own inverse. A 16-byte store pins the sums to register banks, and in their natural order each would
  // share one with the wgmma result that w8a8 adds to it, which slows the whole loop by 3%.
  static GEMCUT_DEVICE float4 in_transit(const float4& q) { return kXIsA ? float4{q.y, q.x, q.w, q.z} : q; }

  GEMCUT_DEVICE void write_pair(uint32_t pair, int token, int output) const {
    const int n = p_.call.weight.n;
    if (token >= int(p_.call.m) || output >= n) return;
    uint16_t* to = static_cast<uint16_t*>(p_.y_values) + int64_t(token) * n + output;
    if (n % 2 == 0) {
      *reinterpret_cast<uint32_t*>(to) = pair;
    } else {
      to[0] = pair;
      if (output + 1 < n) to[1] = pair >> 16;
    }
  }

  GEMCUT_DEVICE bool has_factors() const {
    return Math::kOutputScale != 1 || p_.call.weight.row_scales != nullptr || p_.call.bias != nullptr;
  }

  // Sum i of this thread's quad q, scaled and with its bias.
  GEMCUT_DEVICE float finished(float sum, unsigned q, int i) const {
    const int inside = kXIsA ? q % 2 * 8 + seat_.lane % 4 * 2 + i % 2 : i / 2 * 8 + seat_.lane / 4;
    const int output = part_origin().output + square_origin(q / 2).output + inside;
    return sum * state_.scales[output] + state_.biases[output];
  }

  // Of this warpgroup's part, in the patch.
  GEMCUT_DEVICE Place part_origin() const {
    return kXIsA ? Place{seat_.group * kPart.tokens, 0} : Place{0, seat_.group * kPart.outputs};
  }

  // Of the 16 x 16 square in which a pair of this warp's quads lies, in the part.
  GEMCUT_DEVICE Place square_origin(int square) const {
    constexpr int kAcross = kPart.outputs / 16;
    return kXIsA ? Place{square / kAcross * kGroupRows + seat_.warp % 4 * 16, square % kAcross * 16}
                 : Place{square * 16, seat_.warp % 4 * 16};
  }

  GEMCUT_DEVICE int math_threads() const { return t_.groups * t_.teams * kGroupThreads; }

  const Problem& p_;
  const gemcut_tiling& t_;
  const Geometry& g_;
  const Seat seat_;
  OutputState& state_;
  uint8_t* const room_;
};

}  // namespace gemcut::hopper
