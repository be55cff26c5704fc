// What Hopper's grouped kernels share: a persistent block that takes one item after another, around a
// `Math` class that multiplies. An item is one group of sorted pairs times 16 strips of its expert, along all
// of K.
//
//   the weight warp   takes the next item, posts it, and loads its codes and scales by TMA
//   two x warps       gather the group's rows of x, by cp.async, into the swizzle that wgmma reads
//   eight math warps  have two strips each: a gate's and its up's, or else two neighbours
//   the signal warp   tells the other blocks when an item's results are written
//
// The ring runs on from one item into the next, since an expert's K may be only a few tiles. Items differ in
// cost, so blocks draw tickets for them. One launch can do both projections: all of up's items come first,
// and one of down's waits until its group's are counted as done. That cannot deadlock, since only a running
// block draws a ticket. Down's short items then fill the gaps that up's last long ones leave.
//
// K is never split, and a pair's bits do not depend on its place in a group.
//
// A Math has
//   Value   the type of the results
//   kFp8    whether x is E4M3 with scales, and not 16-bit
//   multiply(ring, group, tiles, output)
#pragma once

#include "gather.cuh"
#include "output.cuh"
#include "ring.cuh"

namespace gemcut::experts {

template <typename Math>
class Block {
  static constexpr int kMathThreads = kMathWarps * kWarp;

 public:
  GEMCUT_DEVICE Block(const Problem& problem, uint8_t* shared)
      : p_(problem), call_(problem.call()), shared_(shared), header_(*reinterpret_cast<Header*>(shared)) {}

  GEMCUT_DEVICE void run() {
    init_barriers();
    if (warp_ >= kMathWarps) {
      hopper::shrink_registers<40>();
      warp_ == kMathWarps ? load_weights() : warp_ == kMathWarps + 1 ? signal() : load_inputs();
    } else {
      hopper::grow_registers<232>();
      multiply();
    }
  }

 private:
  GEMCUT_DEVICE void init_barriers() {
    const int i = threadIdx.x;
    if (i == 0) {
      for (int map = 0; map < 2 * p_.phase_count; ++map) {
        const Phase& phase = p_.phases[map / 2];
        hopper::prefetch_map(phase.codes[map % 2]), hopper::prefetch_map(phase.records[map % 2]);
      }
    }
    if (i == 1 * kWarp) init_all(header_.full, 1 + kWarp);
    if (i == 2 * kWarp) init_all(header_.free, kMathThreads);
    if (i == 3 * kWarp) init_all(header_.posted, 1), init_all(header_.written, kMathThreads);
    if (i == 4 * kWarp) init_all(header_.retired, (1 + kInputWarps) * kWarp);
    publish_barriers();
    __syncthreads();
  }

  GEMCUT_DEVICE void load_weights() {
    const bool is_down_alone = p_.phases[0].projection.is_down;
    if (!is_down_alone) wait_for_previous_kernel();
    let_next_kernel_start();
    unsigned* const tickets =
        reinterpret_cast<unsigned*>(call_.counters) + (is_down_alone ? kDownTickets : kUpTickets);
    // The compiler makes atomicAdd one for the warp, with a shuffle that would wait for it at once.
    auto draw = [&] { return lane_ == 0 ? atomicInc(tickets, UINT32_MAX) : 0; };
    int ticket = draw();
    const int groups = __ldcg(call_.counters + kGroupsInUse);

    Ring ring(p_, shared_);
    Queue queue(header_);
    for (Item item = look_up(pin(ticket), groups), next; queue.post(item), item.group.rows != 0;
         item = next) {
      // Each of the two trips to memory hides behind a tile. A ticket drawn sooner would spoil the balance.
      const int tiles = p_.phases[item.phase].projection.tiles, late = max(tiles - 2, 0);
      load_tiles(ring, item, 0, late);
      ticket = draw();
      load_tiles(ring, item, late, tiles - 1);
      next = look_up(pin(ticket), groups);
      load_tiles(ring, item, tiles - 1, tiles);
    }
  }

  // Items that share x are neighbours, and those that share weights come next, so either is read again from
  // L2.
  GEMCUT_DEVICE Item look_up(unsigned ticket, int groups) const {
    const unsigned first_items = groups * p_.phases[0].blocks;
    const int phase = p_.phase_count == 2 && ticket >= first_items;
    ticket -= phase * first_items;
    const int index = ticket / p_.phases[phase].blocks;
    return {index < groups ? group_at(call_, index) : gemcut_group{}, index, phase,
            int(ticket - index * p_.phases[phase].blocks)};
  }

  GEMCUT_DEVICE void load_tiles(Ring& ring, const Item& item, int first, int end) const {
    const Phase& phase = p_.phases[item.phase];
    const gemcut_group& group = item.group;
    // Weights that are read once should not push x, or a key-value cache, out of L2.
    const uint64_t policy = group.rows == group.expert_rows ? hopper::kEvictFirst : hopper::kEvictNormal;
    const int box_bytes = (p_.records - p_.codes) / 2;
#pragma unroll 1
    for (int tile = first; tile < end; ++tile, ring.advance()) {
      const int word = tile * (box_bytes / (8 * kMathWarps));
      const int record = unsigned(tile * p_.weight().record_bytes) / kChunk * 4;  // a box starts on 16 bytes
      ring.wait_until_free();
      if (!StreamingCopy::takes_part()) continue;
      hopper::publish_shared();  // TMA must not overtake the math warps' last loads from the stage
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int strip = (phase.projection.is_gated ? item.block : 2 * item.block + i) * kMathWarps;
        hopper::load_box(ring.stage() + p_.codes + i * box_bytes, phase.codes[i], {word, strip, group.expert},
                         ring.full(), policy);
        hopper::load_box(ring.stage() + p_.records + i * kMathWarps * p_.record_pitch, phase.records[i],
                         {record, strip, group.expert}, ring.full());
      }
      ring.full().arrive_and_expect(p_.weight_bytes);
    }
  }

  // The x warps take turns with the tiles, since a warp is slow to get its copies away.
  GEMCUT_DEVICE void load_inputs() {
    const int own = warp_ - kMathWarps - 2;
    Gather<Math::kFp8> gather(p_, header_.sources[own]);
    Ring ring(p_, shared_);
    Queue queue(header_);
    for (int i = 0; i < own; ++i) ring.advance();
    wait_for_previous_kernel();
    int tile = own;
    for (Item item; item = queue.read(), item.group.rows != 0; queue.retire()) {
      const Phase& phase = p_.phases[item.phase];
      gather.aim(phase, item.group);
      if (item.phase == 1) hopper::wait_for_count(done(item), p_.phases[0].blocks);
#pragma unroll 1
      for (; tile < phase.projection.tiles; tile += kInputWarps) {
        ring.wait_until_free();
        gather.copy(ring.stage(), tile);
        ring.full().arrive_after_copies();
        for (int i = 0; i < kInputWarps; ++i) ring.advance();
      }
      tile -= phase.projection.tiles;
    }
    wait_for_copies();  // a thread's copies must not outlive it
  }

  GEMCUT_DEVICE void multiply() {
    Queue queue(header_);
    RingReader ring(p_, shared_);
    for (Item item; item = queue.read(), item.group.rows != 0; queue.mark_written()) {
      const Projection& projection = p_.phases[item.phase].projection;
      const Output<typename Math::Value> output(projection, item, warp_, header_.turns[warp_]);
      ring.aim(projection.is_gated ? warp_ : 2 * warp_, projection.is_gated ? kMathWarps : 1);
      Math::multiply(ring, item.group, projection.tiles, output);
      __syncwarp();  // or the compiler keeps this loop's state out of the uniform registers
    }
  }

  // A release to the whole GPU takes a microsecond, which the math warps cannot spare.
  GEMCUT_DEVICE void signal() {
    Queue queue(header_);
    for (Item item; item = queue.read(), item.group.rows != 0; queue.retire()) {
      queue.wait_until_written();
      if (item.phase + 1 < p_.phase_count && lane_ == 0) hopper::count_up(done(item));
    }
  }

  // Counts the items that have written their part of the group's rows of `inner`.
  GEMCUT_DEVICE int* done(const Item& item) const {
    return call_.counters + GEMCUT_COUNTERS + item.group_index;
  }

  const Problem& p_;
  const gemcut_experts& call_;
  uint8_t* const shared_;
  Header& header_;
  const int lane_ = threadIdx.x % kWarp, warp_ = pin(threadIdx.x / kWarp);
};

}  // namespace gemcut::experts
