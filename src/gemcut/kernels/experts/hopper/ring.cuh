// What passes between the warps of a grouped kernel's block: a queue of items, and a ring of their tiles.
#pragma once

#include "../../common/ptx_sm90.cuh"
#include "problem.cuh"

namespace gemcut::experts {

// One with no rows says that the work is over.
struct alignas(16) Item {
  gemcut_group group;
  int group_index, phase, block;
};

constexpr int kQueueItems = 4;
constexpr int kTurnRowBytes = 2 * kStrip * 2 + kChunk;  // + kChunk spreads rows over banks

struct Header {
  uint8_t turns[kMathWarps][16 * kTurnRowBytes];  // in which each math warp transposes its results
  int sources[kInputWarps][GEMCUT_WGMMA_ROWS];    // of each x warp's Gather
  Item items[kQueueItems];
  // Of an item: the weight warp has posted it; the math warps have written its results; its place is free.
  Barrier posted[kQueueItems], written[kQueueItems], retired[kQueueItems];
  Barrier full[kMaxStages], free[kMaxStages];
};
static_assert(sizeof(Header) <= kHeaderBytes, "the header outgrew its place");

class Queue {
 public:
  GEMCUT_DEVICE explicit Queue(Header& header) : header_(header) {}

  GEMCUT_DEVICE void post(const Item& item) {
    header_.retired[own_.index].wait(own_.lap ^ 1);
    if (threadIdx.x % kWarp == 0) header_.items[own_.index] = item, header_.posted[own_.index].arrive();
    advance();
  }

  // Pinned, so that the compiler knows that the branches on it are uniform.
  GEMCUT_DEVICE Item read() const {
    header_.posted[own_.index].wait(own_.lap);
    const Item item = header_.items[own_.index];
    const gemcut_group& g = item.group;
    return {
        {g.expert, g.first, pin(g.rows), pin(g.expert_rows)}, item.group_index, pin(item.phase), item.block};
  }

  // A math warp ends an item with the first. The others end it with the last, and the signal warp waits
  // first.
  GEMCUT_DEVICE void mark_written() { header_.written[own_.index].arrive(), advance(); }
  GEMCUT_DEVICE void wait_until_written() const { header_.written[own_.index].wait(own_.lap); }
  GEMCUT_DEVICE void retire() { header_.retired[own_.index].arrive(), advance(); }

 private:
  GEMCUT_DEVICE void advance() { own_.advance(kQueueItems); }

  Header& header_;
  Cursor own_;
};

class Ring {
 public:
  GEMCUT_DEVICE Ring(const Problem& problem, uint8_t* shared)
      : p_(problem), header_(*reinterpret_cast<Header*>(shared)), stages_(shared + kHeaderBytes) {}

  GEMCUT_DEVICE void wait_until_free() const { header_.free[next_.index].wait(next_.lap ^ 1); }
  GEMCUT_DEVICE uint8_t* stage() const { return stages_ + next_.index * p_.stage_bytes; }
  GEMCUT_DEVICE Barrier& full() const { return header_.full[next_.index]; }
  GEMCUT_DEVICE void advance() { next_.advance(p_.stages); }

 protected:
  const Problem& p_;
  Header& header_;
  uint8_t* const stages_;
  Cursor next_;
};

// A math warp's side. It holds one stage, or two while the older one's last wgmmas run.
class RingReader : Ring {
 public:
  using Ring::Ring;

  const int lane = pin(threadIdx.x % kWarp, threadIdx.x % kWarp);

  // At its two strips of each stage.
  GEMCUT_DEVICE void aim(int first_strip, int distance) { first_strip_ = first_strip, distance_ = distance; }

  GEMCUT_DEVICE const uint8_t* take() {
    const uint8_t* taken = stage();
    full().wait(next_.lap);
    older_ = newer_, newer_ = next_.index;
    advance();
    return taken;
  }

  GEMCUT_DEVICE void release_older() const { header_.free[older_].arrive(); }
  GEMCUT_DEVICE void release() const { header_.free[newer_].arrive(); }

  // Of its strip i, in the stage that holds this tile.
  template <typename Format>
  GEMCUT_DEVICE const uint8_t* codes(const uint8_t* stage, int i) const {
    return stage + p_.codes + (first_strip_ + i * distance_) * Format::kTileBytes;
  }
  template <typename Format>
  GEMCUT_DEVICE const uint8_t* record(const uint8_t* stage, int i, int tile) const {
    const int strip = first_strip_ + i * distance_;
    return stage + p_.records + strip * p_.record_pitch + Strip<Format>::record_offset(p_.weight(), tile);
  }
  template <typename Format>
  GEMCUT_DEVICE Format weights(const uint8_t* stage, int i, int tile, bool second_half = false) const {
    return read_tile<Format>(p_.weight(), codes<Format>(stage, i), record<Format>(stage, i, tile), lane,
                             second_half);
  }

  GEMCUT_DEVICE int group_rows() const { return p_.call().group_rows; }
  GEMCUT_DEVICE const float* x_scales(const uint8_t* stage) const {
    return reinterpret_cast<const float*>(stage + p_.x_scales);
  }

 private:
  int first_strip_ = 0, distance_ = 0, older_ = 0, newer_ = 0;
};

// The first kCount of a strip's sums, for a group that is narrower than the widest.
template <int kCount, int kMost>
GEMCUT_DEVICE float (&first_of(float (&sums)[kMost])) [kCount] {
  static_assert(kCount <= kMost, "no group is that wide");
  return reinterpret_cast<float (&)[kCount]>(sums);
}

// Calls body(Constant<width>()) for the first of these widths that holds `rows`, or else for the last.
template <int kWidth, int... kWider, typename Body>
GEMCUT_DEVICE void with_width(int rows, Body body) {
  if constexpr (sizeof...(kWider) > 0) {
    if (rows > kWidth) return with_width<kWider...>(rows, body);
  }
  body(Constant<kWidth>());
}

}  // namespace gemcut::experts
