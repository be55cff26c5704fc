// What the two Hopper kernels share: a block that loads slices of K into a ring and writes patches of y,
// around a `Math` class that multiplies.
//
//   math warpgroups   each has a part of the patch
//   the weight warp   loads codes and scales, and does not wait for the previous kernel
//   the x warp        waits for the previous kernel, then loads x
//
// A block stays on its multiprocessor, and takes one patch after another. Each leaves through shared
// memory, by tensor copies that run on while the next patch begins. Two blocks may form a pair, each of
// which loads half of their x for both.
//
// Where there are too few patches, a cluster takes one only and splits K between its blocks, and
// between teams of warpgroups in each. They add up through distributed shared memory. Every sum has a fixed
// order, and there is no scratch memory.
//
// A Math has
//   Value             the type of y
//   kPart             its share of a patch
//   kOutputScale      a power of two that its sums lack
//   multiply(sums, ring, first_slice, end_slice)
#pragma once

#include "problem.cuh"
#include "ring.cuh"

namespace gemcut::hopper {

struct Header {
  float scales[kMaxOutputs], biases[kMaxOutputs];  // the factors: what the patch's outputs get last
  Barrier factors_full, factors_free, inbox_full;
  RingBarriers ring;
};
static_assert(sizeof(Header) <= kHeaderBytes, "the header outgrew its place");

template <typename Math>
class Block {
  using T = typename Math::Value;
  static constexpr Part kPart = Math::kPart;
  static constexpr bool kW8a8 = kPart.w8a8;
  static constexpr int kQuads = kPart.quads();
  using Sums = float[4 * kQuads];

  struct Place {
    int token, output;
  };

 public:
  GEMCUT_DEVICE Block(const Problem& problem, uint8_t* shared)
      : p_(problem),
        t_(problem.call.tiling),
        g_(problem.geometry),
        header_(*reinterpret_cast<Header*>(shared)),
        stages_(shared + kHeaderBytes) {}

  GEMCUT_DEVICE void run() {
    init_barriers();
    if (const int loader = warp_ - 4 * t_.groups * t_.teams; loader >= 0) {
      if constexpr (kPart.moves_registers()) shrink_registers<kPart.most_groups() == 2 ? 40 : 32>();
      if (loader == 0) load_weights();
      if (loader == 1) load_inputs();
      if (t_.split > 1) cluster_wait();
    } else {
      if constexpr (kPart.moves_registers()) grow_registers<kPart.registers()>();
      multiply();
    }
  }

 private:
  GEMCUT_DEVICE void init_barriers() {
    const int i = threadIdx.x;
    if (i == 0) {
      prefetch_map(p_.codes), prefetch_map(p_.records), prefetch_map(p_.x);
      if (kW8a8) prefetch_map(p_.x_scales);
      if (g_.streams) prefetch_map(p_.y);
    }
    if (i == 1 * kWarp) init_all(header_.ring.full, 2);
    // Every thread of one team, and a lane of each math warp of the other block in a pair.
    if (i == 2 * kWarp) init_all(header_.ring.free, t_.groups * (kGroupThreads + (t_.pair - 1) * 4));
    if (i == 3 * kWarp) {
      header_.factors_full.init(kWarp), header_.factors_free.init(math_threads()), header_.inbox_full.init(1);
      header_.inbox_full.arrive_and_expect(p_.shares[rank()].inbox_bytes);
    }
    publish_barriers();
    __syncthreads();
    // Nothing may be sent to a block whose barriers are not ready.
    if (gridDim.x > 1) cluster_arrive();
    if (t_.pair == 2) cluster_wait();
  }

  // Both loaders loop as whole warps, which keeps their state in uniform registers. A lone lane needs
  // 300 cycles a slice, more than the math does.
  GEMCUT_DEVICE void load_weights() {
    const gemcut_weight& weight = p_.call.weight;
    // Weights that are read once should not push x, or a key-value cache, out of L2.
    const uint64_t policy = g_.patch_rows == 1 ? kEvictFirst : kEvictNormal;
    const int slice_words = kPart.depth() * (weight.format == GEMCUT_FP8 ? 2 : 1);  // of 8 bytes, in a strip
    Ring ring(header_.ring, stages_, p_);
    uint32_t lap = 0;
    for (int patch = first_patch(); patch < g_.patches(); patch += gridDim.y * gridDim.z, lap ^= 1) {
      const Place origin = patch_origin(patch);
      const int strip = origin.output / kStrip;
#pragma unroll 1
      for (int slice = first_slice_; slice < end_slice_; ++slice, ring.advance()) {
        const int3 codes = kW8a8 ? int3{0, strip, slice * kTileSteps} : int3{slice * slice_words, strip, 0};
        const unsigned record = unsigned(slice) / (kTile / kPart.depth()) * weight.record_bytes;
        const int3 records = {int(record / 16 * 4), strip, 0};  // a box starts on 16 bytes
        ring.wait_until_free();
        if (StreamingCopy::takes_part()) {
          load_box(ring.stage() + g_.codes, p_.codes, codes, ring.full(), policy);
          load_box(ring.stage() + g_.records, p_.records, records, ring.full());
          ring.full().arrive_and_expect(g_.weight_load_bytes);
        }
      }
      header_.factors_free.wait(lap ^ 1);
      load_factors(origin.output);
      header_.factors_full.arrive();
    }
  }

  GEMCUT_DEVICE void load_factors(int first) const {
    const gemcut_matmul& call = p_.call;
    if (call.bias != nullptr) wait_for_previous_kernel();
#pragma unroll 2
    for (int i = lane_; i < t_.outputs; i += kWarp) {
      const bool has_bias = call.bias != nullptr && first + i < call.weight.n;
      // Adding -0 changes nothing, not even the sign of a zero.
      header_.biases[i] = has_bias ? load_as_float(call.bias, call.bias_type, first + i) : -0.f;
      header_.scales[i] = output_scale<Math>(call.weight, first + i);
    }
  }

  GEMCUT_DEVICE void load_inputs() {
    const int own_rows = t_.pair == 2 ? rank() * g_.box_tokens : 0;
    const bool in_one = kPart.x_halves() == 2 && p_.x_in_one, is_pair = kPart.x_halves() == 1 && t_.pair == 2;
    Ring ring(header_.ring, stages_, p_);
    for (int patch = first_patch(); patch < g_.patches(); patch += gridDim.y * gridDim.z) {
      const int token = patch_origin(patch).token;
      // Never before the previous kernel has ended: with its blocks gone, the next one's spread evenly.
      const bool is_last = patch + gridDim.y * gridDim.z >= g_.patches();
      const int hand_over = is_last ? max(end_slice_ - 1 - t_.lead, first_slice_) : -1;
      wait_for_previous_kernel();
#pragma unroll 1
      for (int slice = first_slice_; slice < end_slice_; ++slice, ring.advance()) {
        uint8_t* to = ring.stage() + own_rows * kSwizzleBytes;
        const int3 at = {in_one ? 0 : slice * kPart.depth(), token + own_rows, in_one ? 2 * slice : 0};
        ring.wait_until_free();
        if (StreamingCopy::takes_part()) {
          is_pair ? load_box_for_pair(to, p_.x, at, ring.full()) : load_box(to, p_.x, at, ring.full());
          if (kPart.x_halves() == 2 && !in_one)
            load_box(to + g_.box_tokens * kSwizzleBytes, p_.x, {at.x + kTile / 2, at.y, 0}, ring.full());
          if (kW8a8) load_box(ring.stage() + g_.x_scales, p_.x_scales, {token, slice, 0}, ring.full());
          ring.full().arrive_and_expect(g_.x_load_bytes);
        }
        if (slice == hand_over) let_next_kernel_start();
      }
    }
  }

  GEMCUT_DEVICE void multiply() {
    RingReader ring(header_.ring, stages_, p_, team_, lane_);
    const Math math(p_, 4 * group_ + warp_ % 4, lane_);
    uint32_t lap = 0;
    for (int patch = first_patch(); patch < g_.patches(); patch += gridDim.y * gridDim.z, lap ^= 1) {
      Sums sums = {};
      math.multiply(sums, ring, first_slice_ + team_, end_slice_);
      if (!g_.streams) return add_up_and_write(sums, patch_origin(patch));
      header_.factors_full.wait(lap);
      stream_out(sums, patch_origin(patch));
    }
    wait_until_stores_have_read();
    if (t_.pair == 2)
      cluster_arrive(), cluster_wait();  // the other block may still arrive on this one's barriers
  }

  GEMCUT_DEVICE void stream_out(Sums& sums, Place origin) const {
    constexpr int kRowBytes = kPart.box_outputs() * 2, kBoxBytes = kPart.tokens * kRowBytes;
    const Place part = part_origin();
    uint8_t* boxes = stages_ + g_.after + group_ * kPart.y_bytes();
    // The row that this lane points at. Weights as the A operand give sums that must be transposed.
    const int near = lane_ / 8 % 2 * 8, far = lane_ / 16 * 8;
    const Place row = {lane_ % 8 + (kW8a8 ? near : far), kW8a8 ? far : near};
    const int swizzle = row.token * kRowBytes / 128 % (kRowBytes / 16) * 16;

    if (has_factors()) {  // in a loop of their own, since no load moves across the stores below
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i) sums[i] = finished(sums[i], i / 4, i % 4);
    }
    header_.factors_free.arrive();
    wait_until_stores_have_read();
    g_.after == 0 ? sync_first(math_threads()) : sync_group(group_);
#pragma unroll
    for (int square = 0; square < kQuads / 2; ++square) {
      auto pair = [&](int i) {
        return Pair<T>::round(sums[8 * square + 2 * i], sums[8 * square + 2 * i + 1]);
      };
      const Place at = square_origin(square);
      uint8_t* line = boxes + at.output * 2 / kRowBytes * kBoxBytes + (at.token + row.token) * kRowBytes;
      store_matrices<!kW8a8>(line + ((at.output * 2 % kRowBytes + row.output * 2) ^ swizzle),
                             {pair(0), pair(1), pair(2), pair(3)});
    }
    publish_shared();
    sync_group(group_);
    if (warp_ % 4 != 0 || lane_ != 0) return;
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
        reinterpret_cast<float4*>(stages_ + g_.after) + group_ * kGroupThreads + threadIdx.x % kGroupThreads;
    if (t_.split > 1) cluster_wait();
    if (g_.after == 0 && t_.split > 1) cluster_arrive(), cluster_wait();
    if (g_.after == 0 && t_.split == 1) sync_first(math_threads());

    float4* place = inbox + (team_ * t_.split + rank()) * threads;
    int block = 0;
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const float4 quad = in_transit({sums[4 * q], sums[4 * q + 1], sums[4 * q + 2], sums[4 * q + 3]});
      block == rank() ? void(*place = quad) : send(block, place, quad, header_.inbox_full);
      if (++block == t_.split) block = 0, place += g_.parties * threads;
    }
    header_.factors_full.wait(0);
    if (t_.teams > 1) sync_first(math_threads());
    header_.inbox_full.wait(0);

    const Place part = part_origin(),
                corner = {origin.token + part.token + lane_ / 4, origin.output + part.output + lane_ % 4 * 2};
#pragma unroll 1
    for (unsigned own = team_, q; (q = own * t_.split + rank()) < kQuads; own += t_.teams) {
      const float4* terms = inbox + own * g_.parties * threads;
      float4 total = terms[0];
#pragma unroll 1
      for (int party = 1; party < g_.parties; ++party) total = total + terms[party * threads];
      total = in_transit(total);
      const uint32_t top = Pair<T>::round(finished(total.x, q, 0), finished(total.y, q, 1));
      const uint32_t bottom = Pair<T>::round(finished(total.z, q, 2), finished(total.w, q, 3));
      const Place square = square_origin(q / 2);
      const int token = corner.token + square.token, output = corner.output + square.output, half = q % 2 * 8;
      if constexpr (kW8a8) {
        write_pair(top, token, output + half), write_pair(bottom, token + 8, output + half);
      } else {
        write_pair(transposed(top), token + half, output),
            write_pair(transposed(bottom), token + half, output + 8);
      }
    }
  }

  // Its own inverse. A 16-byte store pins the sums to register banks, and in their natural order each would
  // share one with the wgmma result that w8a8 adds to it, which slows the whole loop by 3%.
  static GEMCUT_DEVICE float4 in_transit(const float4& q) { return kW8a8 ? float4{q.y, q.x, q.w, q.z} : q; }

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
    const int inside = kW8a8 ? q % 2 * 8 + lane_ % 4 * 2 + i % 2 : i / 2 * 8 + lane_ / 4;
    const int output = part_origin().output + square_origin(q / 2).output + inside;
    return sum * header_.scales[output] + header_.biases[output];
  }

  // Patches go down a band of rows, then along it, so that blocks running together share x and weights.
  GEMCUT_DEVICE Place patch_origin(unsigned patch) const {
    unsigned row = 0, column = patch;
    if (g_.patch_rows > 1) {
      const unsigned band_patches = t_.band * g_.patch_columns, first_row = patch / band_patches * t_.band;
      const unsigned rows = min(t_.band, g_.patch_rows - first_row), inside = patch % band_patches;
      row = first_row + inside % rows, column = inside / rows;
    }
    return {int(row) * t_.tokens, int(t_.pair == 2 ? 2 * column + rank() : column) * t_.outputs};
  }

  // Of this warpgroup's part, in the patch.
  GEMCUT_DEVICE Place part_origin() const {
    return kW8a8 ? Place{group_ * kPart.tokens, 0} : Place{0, group_ * kPart.outputs};
  }

  // Of the 16 x 16 square in which a pair of this warp's quads lies, in the part.
  GEMCUT_DEVICE Place square_origin(int square) const {
    constexpr int kAcross = kPart.outputs / 16;
    return kW8a8 ? Place{square / kAcross * kGroupRows + warp_ % 4 * 16, square % kAcross * 16}
                 : Place{square * 16, warp_ % 4 * 16};
  }

  GEMCUT_DEVICE int math_threads() const { return t_.groups * t_.teams * kGroupThreads; }
  static GEMCUT_DEVICE int rank() { return blockIdx.x; }
  static GEMCUT_DEVICE int first_patch() { return blockIdx.z * gridDim.y + blockIdx.y; }

  const Problem& p_;
  const gemcut_tiling& t_;
  const Geometry& g_;
  Header& header_;
  uint8_t* const stages_;
  const int lane_ = threadIdx.x % kWarp;
  const int warp_ = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);  // so the compiler knows it is uniform
  const int team_ = (warp_ >= 4 * t_.groups) + (warp_ >= 8 * t_.groups) + (warp_ >= 12 * t_.groups);
  const int group_ = warp_ / 4 - team_ * t_.groups;
  const int first_slice_ = p_.shares[rank()].first_slice, end_slice_ = p_.shares[rank()].end_slice;
};

}  // namespace gemcut::hopper
