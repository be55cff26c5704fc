// The PTX instructions that only the tiled kernel names.
#pragma once

#include "ptx.cuh"

namespace gemcut::tiled {

// __syncthreads() among the `threads` threads that name this team, which is less than 15.
GEMCUT_DEVICE void sync_team(int team, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "r"(threads) : "memory");
}

// An asynchronous copy under a predicate, which unlike a branch can be scheduled among the multiplies.
template <int kBytes>
GEMCUT_DEVICE void copy_if(bool wanted, void* to, const void* from) {
#define GEMCUT_COPY(cache)                                                \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async." cache \
               ".shared.global [%1], [%2], %3; }" ::"r"(int(wanted)),     \
               "r"(shared_address(to)), "l"(from), "n"(kBytes)            \
               : "memory")
  if constexpr (kBytes == 16) {
    GEMCUT_COPY("cg");
  } else {
    GEMCUT_COPY("ca");  // smaller copies cannot bypass L1
  }
#undef GEMCUT_COPY
}

// Makes a group of this thread's asynchronous copies since the last group. It may be empty.
GEMCUT_DEVICE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's `newest` groups, at most kMost. The instruction takes only a constant.
template <int kMost>
GEMCUT_DEVICE void wait_for_copy_groups(int newest) {
  if constexpr (kMost > 0) {
    if (newest < kMost) return wait_for_copy_groups<kMost - 1>(newest);
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(kMost) : "memory");
}

}  // namespace gemcut::tiled
