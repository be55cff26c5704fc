// What the Hopper kernels for dense layers share: a block that loads slices of K into a ring and writes
// patches of y, around a `Math` class that multiplies.
//
//   math warpgroups   each has a part of the patch
//   the weight warp   loads codes and scales, and does not wait for the previous kernel
//   the x warp        waits for the previous kernel, then loads x
//
// A patch is a block's output tile ("tile" is kept for the packed weight's). Blocks are persistent, and take
// one patch after another. Two may form a pair, each of which loads half of their x for both by TMA
// multicast. Where there are too few patches, a cluster takes one only, with split-K between its blocks and
// between teams of warpgroups in each. Every sum has a fixed order, and there is no scratch memory.
//
// A Math has
//   Value             the type of y
//   kPart             its share of a patch
//   kOutputScale      a power of two that its sums lack
//   multiply(sums, ring, first_slice, end_slice)
#pragma once

#include "output.cuh"
#include "ring.cuh"

namespace gemcut::hopper {

struct Header {
  OutputState output;
  RingBarriers ring;
};
static_assert(sizeof(Header) <= kHeaderBytes, "the header outgrew its place");

template <typename Math>
class Block {
  static constexpr Part kPart = Math::kPart;

 public:
  GEMCUT_DEVICE Block(const Problem& problem, uint8_t* shared)
      : p_(problem),
        t_(problem.call.tiling),
        g_(problem.geometry),
        header_(*reinterpret_cast<Header*>(shared)),
        stages_(shared + kHeaderBytes),
        seat_(t_),
        output_(problem, seat_, header_.output, stages_) {}

  GEMCUT_DEVICE void run() {
    init_barriers();
    if (const int loader = seat_.warp - 4 * t_.groups * t_.teams; loader >= 0) {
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
      if (kPart.x_is_fp8()) prefetch_map(p_.x_scales);
      if (g_.streams) prefetch_map(p_.y);
    }
    if (i == 1 * kWarp) init_all(header_.ring.full, 2);
    // Every thread of one team, and a lane of each math warp of the other block in a pair.
    if (i == 2 * kWarp) init_all(header_.ring.free, t_.groups * (kGroupThreads + (t_.pair - 1) * 4));
    if (i == 3 * kWarp) output_.init_barriers();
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
    const int slice_words =
        kPart.depth() * (has_byte_codes(weight.format) ? 2 : 1);  // of 8 bytes, in a strip
    Ring ring(header_.ring, stages_, p_);
    uint32_t lap = 0;
    for (int patch = first_patch(); patch < g_.patches(); patch += gridDim.y * gridDim.z, lap ^= 1) {
      const Place origin = patch_origin(patch);
      const int strip = origin.output / kStrip;
#pragma unroll 1
      for (int slice = first_slice_; slice < end_slice_; ++slice, ring.advance()) {
        const int3 codes =
            kPart.x_is_a() ? int3{0, strip, slice * kTileSteps} : int3{slice * slice_words, strip, 0};
        const unsigned record = unsigned(slice) / (kTile / kPart.depth()) * weight.record_bytes;
        const int3 records = {int(record / 16 * 4), strip, 0};  // a box starts on 16 bytes
        ring.wait_until_free();
        if (StreamingCopy::takes_part()) {
          load_box(ring.stage() + g_.codes, p_.codes, codes, ring.full(), policy);
          load_box(ring.stage() + g_.records, p_.records, records, ring.full());
          ring.full().arrive_and_expect(g_.weight_load_bytes);
        }
      }
      output_.load_factors(origin.output, lap);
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
          if (kPart.x_is_fp8())
            load_box(ring.stage() + g_.x_scales, p_.x_scales, {token, slice, 0}, ring.full());
          ring.full().arrive_and_expect(g_.x_load_bytes);
        }
        if (slice == hand_over) let_next_kernel_start();
      }
    }
  }

  GEMCUT_DEVICE void multiply() {
    RingReader ring(header_.ring, stages_, p_, seat_.team, seat_.lane);
    const Math math(p_, 4 * seat_.group + seat_.warp % 4, seat_.lane);
    uint32_t lap = 0;
    for (int patch = first_patch(); patch < g_.patches(); patch += gridDim.y * gridDim.z, lap ^= 1) {
      typename Output<Math>::Sums sums = {};
      math.multiply(sums, ring, first_slice_ + seat_.team, end_slice_);
      if (!g_.streams) return output_.add_up_and_write(sums, patch_origin(patch));
      output_.stream(sums, patch_origin(patch), lap);
    }
    wait_until_stores_have_read();
    // The other block of a pair may still arrive on this one's barriers.
    if (t_.pair == 2) cluster_arrive(), cluster_wait();
  }

  // Patches go down a band of rows, then along it, so that blocks running together share x and weights.
  GEMCUT_DEVICE Place patch_origin(unsigned patch) const {
    unsigned row = 0, column = patch;
    if (g_.patch_rows > 1) {
      const unsigned band_patches = t_.band * g_.patch_columns, first_row = patch / band_patches * t_.band;
      const unsigned rows = min(t_.band, g_.patch_rows - first_row), inside = patch % band_patches;
      row = first_row + inside % rows, column = inside / rows;
    }
    return {min(int(row) * t_.tokens, g_.last_token),
            int(t_.pair == 2 ? 2 * column + rank() : column) * t_.outputs};
  }

  static GEMCUT_DEVICE int first_patch() { return blockIdx.z * gridDim.y + blockIdx.y; }

  const Problem& p_;
  const gemcut_tiling& t_;
  const Geometry& g_;
  Header& header_;
  uint8_t* const stages_;
  const Seat seat_;
  const Output<Math> output_;
  const int first_slice_ = p_.shares[rank()].first_slice, end_slice_ = p_.shares[rank()].end_slice;
};

}  // namespace gemcut::hopper
