// The ring of stages between a Hopper block's two loading warps and its math warps.
#pragma once

#include "../../common/ptx_sm90.cuh"
#include "problem.cuh"

namespace gemcut::hopper {

struct RingBarriers {
  Barrier full[kMaxStages], free[kMaxStages];
};

class Ring {
 public:
  GEMCUT_DEVICE Ring(RingBarriers& barriers, uint8_t* stages, const Problem& problem)
      : barriers_(barriers),
        stages_(stages),
        size_(problem.call.tiling.stages),
        stage_bytes_(problem.geometry.stage_bytes) {}

  GEMCUT_DEVICE void wait_until_free() const { barriers_.free[next_.index].wait(next_.lap ^ 1); }
  GEMCUT_DEVICE uint8_t* stage() const { return stages_ + next_.index * stage_bytes_; }
  GEMCUT_DEVICE Barrier& full() const { return barriers_.full[next_.index]; }
  GEMCUT_DEVICE void advance() { next_.advance(size_); }

 protected:
  RingBarriers& barriers_;
  uint8_t* const stages_;
  const int size_, stage_bytes_;
  Cursor next_;
};

// A team's side: every `teams`-th stage. It holds one, or two while the older one's last wgmmas run.
class RingReader : Ring {
 public:
  GEMCUT_DEVICE RingReader(RingBarriers& barriers, uint8_t* stages, const Problem& problem, int team,
                           int lane)
      : Ring(barriers, stages, problem), teams_(problem.call.tiling.teams) {
    next_.index = team;
    const bool tells_other = problem.call.tiling.pair == 2 && lane == 0;
    other_free_ = pin(tells_other ? address_in_block(blockIdx.x ^ 1, barriers.free) : 0, lane);
  }

  using Ring::stage;  // the one that `take` will give
  GEMCUT_DEVICE int stride() const { return teams_; }

  GEMCUT_DEVICE const uint8_t* take() {
    const uint8_t* taken = stage();
    if (!is_ready_) full().wait(next_.lap);
    is_ready_ = false;
    older_ = newer_, newer_ = next_.index;
    if ((next_.index += teams_) >= size_) next_.index -= size_, next_.lap ^= 1;
    return taken;
  }

  // Looks whether the next stage is full, at a time when that costs nothing, so that `take` need not.
  GEMCUT_DEVICE void peek() { is_ready_ = full().is_over(next_.lap); }

  GEMCUT_DEVICE void release_older() const { release(older_); }
  GEMCUT_DEVICE void release() const { release(newer_); }

 private:
  GEMCUT_DEVICE void release(int index) const {
    barriers_.free[index].arrive();
    if (other_free_ != 0) arrive_in_cluster(other_free_ + index * sizeof(Barrier));
  }

  const int teams_;
  uint32_t other_free_;  // the other block's barriers, if this lane arrives on them
  int older_ = 0, newer_ = 0;
  bool is_ready_ = false;
};

}  // namespace gemcut::hopper
