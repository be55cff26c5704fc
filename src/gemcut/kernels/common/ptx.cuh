// Every PTX instruction that the kernels name. Where Hopper has a better one, the choice is made here.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "guards.cuh"

#define GEMCUT_DEVICE __device__ __forceinline__

namespace gemcut {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

GEMCUT_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// That lane's value, kept in a register. The compiler would otherwise work it out again at each use in a
// hot loop, often from special registers that are slow to read.
GEMCUT_DEVICE int pin(int value, int lane = 0) { return __shfl_sync(kAllLanes, value, lane); }

GEMCUT_DEVICE uint8_t* pin_shared(uint8_t* pointer, int lane = 0) {
  return static_cast<uint8_t*>(__cvta_shared_to_generic(uint32_t(pin(shared_address(pointer), lane))));
}

// __byte_perm, but a selector digit with its top bit set fills its byte with the source's sign.
GEMCUT_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// exp2f without its care for subnormal results, which costs three more instructions.
GEMCUT_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// fmaxf, but a NaN wins.
GEMCUT_DEVICE float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

GEMCUT_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// ---- Programmatic dependent launch. Before the wait a kernel may read only what no running kernel writes,
// and may write nothing. What it reads afterwards must not be `__restrict__`: such loads get hoisted.

GEMCUT_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

GEMCUT_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// ---- Synchronisation

GEMCUT_DEVICE void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

GEMCUT_DEVICE void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// __syncthreads() for the block's first `threads` threads.
GEMCUT_DEVICE void sync_first(int threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }

// __syncthreads() among the kThreads threads that name this team, which is less than 14.
template <int kThreads>
GEMCUT_DEVICE void sync_team(int team) {
  asm volatile("bar.sync %0, %1;" ::"r"(team + 2), "n"(kThreads) : "memory");
}

// Counts as one of them, and goes on.
template <int kThreads>
GEMCUT_DEVICE void arrive_in_team(int team) {
  asm volatile("bar.arrive %0, %1;" ::"r"(team + 2), "n"(kThreads) : "memory");
}

#ifndef GEMCUT_NO_WARP_BF16_MMA

// ---- Tensor cores

// sums[16 x 8] += a[16 x 16] b[16 x 8]
template <typename T>
GEMCUT_DEVICE void mma(float (&sums)[4], const uint4& a, const uint2& b) {
#define GEMCUT_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<T, half>) {
    GEMCUT_MMA("f16");
  } else {
    GEMCUT_MMA("bf16");
  }
#undef GEMCUT_MMA
}

// Four 8 x 8 matrices of 16-bit values; lane i points at row i % 8 of matrix i / 8.
GEMCUT_DEVICE void load_matrices(uint2& first, uint2& second, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(first.x), "=r"(first.y), "=r"(second.x), "=r"(second.y)
               : "r"(shared_address(row))
               : "memory");
}

// The same into one value, with each matrix transposed if asked.
template <bool kTransposed>
GEMCUT_DEVICE uint4 load_four_matrices(const void* row) {
  uint4 m;
#define GEMCUT_LOAD(how)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)                              \
               : "r"(shared_address(row))                                                \
               : "memory")
  if constexpr (kTransposed) {
    GEMCUT_LOAD(".trans");
  } else {
    GEMCUT_LOAD("");
  }
#undef GEMCUT_LOAD
  return m;
}

template <bool kTransposed>
GEMCUT_DEVICE uint2 load_two_matrices(const void* row) {
  uint2 m;
#define GEMCUT_LOAD(how)                                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x2" how ".shared.b16 {%0, %1}, [%2];" \
               : "=r"(m.x), "=r"(m.y)                                            \
               : "r"(shared_address(row))                                        \
               : "memory")
  if constexpr (kTransposed) {
    GEMCUT_LOAD(".trans");
  } else {
    GEMCUT_LOAD("");
  }
#undef GEMCUT_LOAD
  return m;
}

// ---- Barriers in shared memory, and the asynchronous copies that complete on them

struct Barrier {
  uint64_t state;

  GEMCUT_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  GEMCUT_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Whether the phase of this parity is over. On a new barrier, parity 1 counts as over.
  GEMCUT_DEVICE bool is_over(uint32_t parity) {
    uint32_t over;
    asm volatile(
        "{ .reg .pred over; mbarrier.test_wait.parity.shared.b64 over, [%1], %2; selp.b32 %0, 1, 0, over; }"
        : "=r"(over)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return over;
  }

  GEMCUT_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred over; again:\n"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared.b64 over, [%0], %1;\n"
#else
        "mbarrier.test_wait.parity.shared.b64 over, [%0], %1;\n"
#endif
        "@!over bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

  // Arrives when this thread's `copy_16_bytes` calls so far have landed.
  GEMCUT_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Hopper and later.
  GEMCUT_DEVICE void arrive_and_expect(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
};

// By one lane of a warp. An address that differs between lanes would make it a loop, with a fence in
// every round, which takes over a microsecond.
template <int kCount>
GEMCUT_DEVICE void init_all(Barrier (&barriers)[kCount], int arrivals) {
#pragma unroll
  for (Barrier& barrier : barriers) barrier.init(arrivals);
}

// A place in a ring, and the parity of the lap.
struct Cursor {
  int index = 0;
  uint32_t lap = 0;

  GEMCUT_DEVICE void advance(int size) {
    if (++index == size) index = 0, lap ^= 1;
  }
};

// cp.async. It writes zeros, and reads nothing, where `present` is false.
GEMCUT_DEVICE void copy_16_bytes(void* to, const void* from, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
}

// The same under a predicate.
GEMCUT_DEVICE void copy_16_bytes_if(bool wanted, void* to, const void* from, bool present) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(
          shared_address(to)),
      "l"(from), "r"(present ? 16 : 0), "r"(int(wanted))
      : "memory");
}

GEMCUT_DEVICE void copy_4_bytes_if(bool wanted, void* to, const void* from, bool present) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.ca.shared.global [%0], [%1], 4, %2; }" ::"r"(
          shared_address(to)),
      "l"(from), "r"(present ? 4 : 0), "r"(int(wanted))
      : "memory");
}

// copy_16_bytes through L1, for what every warp of the GPU reads: one slice of L2 would have to serve them
// all.
GEMCUT_DEVICE void copy_16_popular_bytes(void* to, const void* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
}

// A cp.async under a predicate, which unlike a branch can be scheduled among the multiplies.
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

// The same for 0 or 1, under a predicate, which unlike a branch can be scheduled among the multiplies.
GEMCUT_DEVICE void wait_for_copy_groups_inline(int newest) {
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %0, 0; @p cp.async.wait_group 0; cp.async.wait_group 1; }" ::"r"(newest)
      : "memory");
}

GEMCUT_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Copies of data that is read once, by TMA or else cp.async. Of a warp, the kLanes lanes that take part make
// every call together, and a barrier counts kLanes arrivals for each commit.
class StreamingCopy {
 public:
#if __CUDA_ARCH__ >= 900
  static constexpr int kLanes = 1;

  // With `lane == 0` instead, the compiler wraps each copy in a loop over the active lanes.
  static GEMCUT_DEVICE bool takes_part() {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
  }

  // So that the weights do not push x and the key-value cache out of L2.
  GEMCUT_DEVICE StreamingCopy() {
    asm volatile("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy_));
  }

  // Before copies into memory that other threads have loaded from. They may arrive on a barrier with those
  // loads still under way, and only a proxy fence orders the copy engine after them.
  GEMCUT_DEVICE void follow_loads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  template <int kMostBytes>
  GEMCUT_DEVICE void add(uint8_t* to, const uint8_t* from, int bytes, Barrier& done) {
    asm volatile(
#if __CUDA_ARCH__ >= 1000  // on sm_120 the form that may reach another block is a call into the driver
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
#else
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
#endif
        " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(policy_)
        : "memory");
    bytes_ += bytes;
  }

  GEMCUT_DEVICE void commit(Barrier& done) { done.arrive_and_expect(bytes_), bytes_ = 0; }
  GEMCUT_DEVICE void finish() {}

 private:
  uint64_t policy_;
  int bytes_ = 0;
#else
  static constexpr int kLanes = kWarp;

  static GEMCUT_DEVICE bool takes_part() { return true; }

  GEMCUT_DEVICE void follow_loads() {}

  // Unrolled, because cp.async holds its address register for long, and constant offsets share one.
  template <int kMostBytes>
  GEMCUT_DEVICE void add(uint8_t* to, const uint8_t* from, int bytes, Barrier&) {
    const int own = threadIdx.x % kWarp * 16;
#pragma unroll
    for (int at = 0; at < kMostBytes; at += kWarp * 16)
      copy_if<16>(at < bytes - own, to + own + at, from + own + at);
  }

  GEMCUT_DEVICE void commit(Barrier& done) { done.arrive_after_copies(); }
  GEMCUT_DEVICE void finish() { wait_for_copies(); }  // a thread's copies must not outlive it
#endif
};

// Shows freshly initialised barriers to the copy engine and to the rest of the cluster.
GEMCUT_DEVICE void publish_barriers() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

// Stores to `to` in the shared memory of the cluster's block `rank`; counts on that block's `done`.
GEMCUT_DEVICE void send(int rank, float4* to, const float4& value, Barrier& done) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [done]; }" ::
          "r"(shared_address(to)),
      "r"(shared_address(&done)), "r"(rank), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
#endif
}

#endif  // Ampere and later

}  // namespace gemcut
