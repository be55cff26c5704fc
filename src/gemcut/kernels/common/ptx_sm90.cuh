// The PTX instructions that only the Hopper kernels name: tensor copies, wgmma and clusters.
#pragma once

#include <cuda.h>

#include "numbers.cuh"

namespace gemcut::hopper {

// ---- Warpgroups

template <int kRegisters>
GEMCUT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
GEMCUT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- Clusters

GEMCUT_DEVICE uint32_t address_in_block(int rank, const void* own) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}

GEMCUT_DEVICE void arrive_in_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// ---- Counters by which the blocks of one launch wait for each other's results

// Adds one, after this thread's writes and those that it has synchronised with.
GEMCUT_DEVICE void count_up(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

GEMCUT_DEVICE void wait_for_count(const int* counter, int wanted) {
  for (int count;;) {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    if (count == wanted) return;
  }
}

// ---- Tensor copies (TMA). A box is named by its first element, fastest axis first. What lies outside the
// tensor loads as zero and is not stored.

// The encodings that `createpolicy.fractional` gives.
constexpr uint64_t kEvictNormal = 0x1000000000000000;
constexpr uint64_t kEvictFirst = 0x12f0000000000000;

GEMCUT_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

GEMCUT_DEVICE void load_box(void* to, const CUtensorMap& map, int3 at, Barrier& done,
                            uint64_t policy = kEvictNormal) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&done)), "l"(policy)
      : "memory");
}

// Multicast to the same place in both blocks of a pair, counting on each one's `done`.
GEMCUT_DEVICE void load_box_for_pair(void* to, const CUtensorMap& map, int3 at, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&done)), "h"(uint16_t(0b11))
      : "memory");
}

GEMCUT_DEVICE void store_box(const void* from, const CUtensorMap& map, int3 at) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];"
      "cp.async.bulk.commit_group;" ::"r"(shared_address(from)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z)
      : "memory");
}

GEMCUT_DEVICE void wait_until_stores_have_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// A proxy fence: shows this thread's writes to shared memory to TMA and wgmma.
GEMCUT_DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Four 8 x 8 matrices of 16-bit values; lane i points at row i % 8 of matrix i / 8.
template <bool kTransposed>
GEMCUT_DEVICE void store_matrices(void* row, const uint4& values) {
#define GEMCUT_STORE(how)                                                        \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" how                               \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), \
               "r"(values.x), "r"(values.y), "r"(values.z), "r"(values.w)        \
               : "memory")
  if constexpr (kTransposed) {
    GEMCUT_STORE(".trans");
  } else {
    GEMCUT_STORE("");
  }
#undef GEMCUT_STORE
}

// An 8 x 8 matrix of 16-bit values, two to a lane.
GEMCUT_DEVICE uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// ---- wgmma

// An operand in shared memory, K fastest, made of cores of 8 rows x 16 bytes.
struct Operand {
  uint32_t low, high;

  // Rows of 128 bytes, as a swizzled tensor copy leaves them.
  static GEMCUT_DEVICE Operand swizzled(const void* start) {
    return {shared_address(start) / 16 % 0x4000, 1 << 30 | 1024 / 16};
  }
  // The same for a matrix that is several such rows wide: each 8 x 128 bytes is contiguous, the next along a
  // row follows it, and the next 8 rows start `group_bytes` later. It may also be read transposed.
  static GEMCUT_DEVICE Operand swizzled(const void* start, int group_bytes) {
    return {shared_address(start) / 16 % 0x4000 | 1024 / 16 << 16, uint32_t(1 << 30 | group_bytes / 16)};
  }
  // Each core is contiguous, and so are the cores of one 16 bytes of K.
  static GEMCUT_DEVICE Operand cores(const void* start, int rows) {
    return {shared_address(start) / 16 % 0x4000 | rows << 16, 128 / 16};
  }
  GEMCUT_DEVICE Operand after(unsigned bytes) const { return {low + bytes / 16, high}; }
  GEMCUT_DEVICE uint64_t bits() const { return uint64_t(high) << 32 | low; }
};

// Comes between writing registers and the wgmma that takes them.
GEMCUT_DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GEMCUT_DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
GEMCUT_DEVICE void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Stops the compiler from moving work on these registers across the fence or wait beside this call.
template <int kCount>
GEMCUT_DEVICE void hold(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

GEMCUT_DEVICE void hold(uint4& a) { asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory"); }

GEMCUT_DEVICE void hold(Operand& operand) { asm volatile("" : "+r"(operand.low)::"memory"); }

// An instruction names each of its registers, so every width needs its own text. Operands 0 to 6 are
// declared as outputs only so that they come first, and have the same numbers at every width.
// clang-format off
#define GEMCUT_NAMES_16 "%7, %8, %9, %10, %11, %12, %13, %14"
#define GEMCUT_NAMES_32 GEMCUT_NAMES_16 ", %15, %16, %17, %18, %19, %20, %21, %22"
#define GEMCUT_NAMES_48 GEMCUT_NAMES_32 ", %23, %24, %25, %26, %27, %28, %29, %30"
#define GEMCUT_NAMES_64 GEMCUT_NAMES_48 ", %31, %32, %33, %34, %35, %36, %37, %38"
#define GEMCUT_NAMES_80 GEMCUT_NAMES_64 ", %39, %40, %41, %42, %43, %44, %45, %46"
#define GEMCUT_NAMES_96 GEMCUT_NAMES_80 ", %47, %48, %49, %50, %51, %52, %53, %54"
#define GEMCUT_NAMES_112 GEMCUT_NAMES_96 ", %55, %56, %57, %58, %59, %60, %61, %62"
#define GEMCUT_NAMES_128 GEMCUT_NAMES_112 ", %63, %64, %65, %66, %67, %68, %69, %70"
#define GEMCUT_NAMES_144 GEMCUT_NAMES_128 ", %71, %72, %73, %74, %75, %76, %77, %78"
#define GEMCUT_NAMES_160 GEMCUT_NAMES_144 ", %79, %80, %81, %82, %83, %84, %85, %86"
#define GEMCUT_NAMES_176 GEMCUT_NAMES_160 ", %87, %88, %89, %90, %91, %92, %93, %94"
#define GEMCUT_NAMES_192 GEMCUT_NAMES_176 ", %95, %96, %97, %98, %99, %100, %101, %102"
#define GEMCUT_NAMES_208 GEMCUT_NAMES_192 ", %103, %104, %105, %106, %107, %108, %109, %110"
#define GEMCUT_NAMES_224 GEMCUT_NAMES_208 ", %111, %112, %113, %114, %115, %116, %117, %118"
#define GEMCUT_NAMES_240 GEMCUT_NAMES_224 ", %119, %120, %121, %122, %123, %124, %125, %126"
#define GEMCUT_NAMES_256 GEMCUT_NAMES_240 ", %127, %128, %129, %130, %131, %132, %133, %134"

#define GEMCUT_SUMS_16(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
                          "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define GEMCUT_SUMS_32(i) GEMCUT_SUMS_16(i), GEMCUT_SUMS_16(i + 8)
#define GEMCUT_SUMS_48(i) GEMCUT_SUMS_32(i), GEMCUT_SUMS_16(i + 16)
#define GEMCUT_SUMS_64(i) GEMCUT_SUMS_32(i), GEMCUT_SUMS_32(i + 16)
#define GEMCUT_SUMS_80(i) GEMCUT_SUMS_64(i), GEMCUT_SUMS_16(i + 32)
#define GEMCUT_SUMS_96(i) GEMCUT_SUMS_64(i), GEMCUT_SUMS_32(i + 32)
#define GEMCUT_SUMS_112(i) GEMCUT_SUMS_96(i), GEMCUT_SUMS_16(i + 48)
#define GEMCUT_SUMS_128(i) GEMCUT_SUMS_64(i), GEMCUT_SUMS_64(i + 32)
#define GEMCUT_SUMS_144(i) GEMCUT_SUMS_128(i), GEMCUT_SUMS_16(i + 64)
#define GEMCUT_SUMS_160(i) GEMCUT_SUMS_128(i), GEMCUT_SUMS_32(i + 64)
#define GEMCUT_SUMS_176(i) GEMCUT_SUMS_160(i), GEMCUT_SUMS_16(i + 80)
#define GEMCUT_SUMS_192(i) GEMCUT_SUMS_128(i), GEMCUT_SUMS_64(i + 64)
#define GEMCUT_SUMS_256(i) GEMCUT_SUMS_128(i), GEMCUT_SUMS_128(i + 64)

#define GEMCUT_WGMMA_OF(n, kind, operands)                                                         \
  if constexpr (2 * kCount == n)                                                                   \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %6, 0;\n"                                     \
                 "wgmma.mma_async.sync.aligned.m64n" #n kind " {" GEMCUT_NAMES_##n "}, " operands "; }" \
                 : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w), "+l"(a_bits), "+l"(b_bits), "+r"(add), \
                   GEMCUT_SUMS_##n(0))
#define GEMCUT_WGMMA(...)                                                                          \
  GEMCUT_WGMMA_OF(16, __VA_ARGS__); else GEMCUT_WGMMA_OF(32, __VA_ARGS__);                         \
  else GEMCUT_WGMMA_OF(48, __VA_ARGS__); else GEMCUT_WGMMA_OF(64, __VA_ARGS__);                    \
  else GEMCUT_WGMMA_OF(80, __VA_ARGS__); else GEMCUT_WGMMA_OF(96, __VA_ARGS__);                    \
  else GEMCUT_WGMMA_OF(112, __VA_ARGS__); else GEMCUT_WGMMA_OF(128, __VA_ARGS__);                  \
  else GEMCUT_WGMMA_OF(144, __VA_ARGS__); else GEMCUT_WGMMA_OF(160, __VA_ARGS__);                  \
  else GEMCUT_WGMMA_OF(176, __VA_ARGS__); else GEMCUT_WGMMA_OF(192, __VA_ARGS__);                  \
  else GEMCUT_WGMMA_OF(256, __VA_ARGS__); else static_assert(kCount == 0, "list this width")
// clang-format on

// sums[64 x 2 kCount] = a[64 x 16] b^T, plus their old values if `add`.
template <typename T, int kCount>
GEMCUT_DEVICE void wgmma(float (&sums)[kCount], uint4 a, Operand b, int add) {
  uint64_t a_bits = 0, b_bits = b.bits();
  if constexpr (std::is_same_v<T, half>) {
    GEMCUT_WGMMA("k16.f32.f16.f16", "{%0, %1, %2, %3}, %5, add, 1, 1, 0");
  } else {
    GEMCUT_WGMMA("k16.f32.bf16.bf16", "{%0, %1, %2, %3}, %5, add, 1, 1, 0");
  }
}

// The same with b as it lies, and not transposed: sums += a b.
template <typename T, int kCount>
GEMCUT_DEVICE void wgmma_untransposed(float (&sums)[kCount], uint4 a, Operand b) {
  uint64_t a_bits = 0, b_bits = b.bits();
  int add = 1;
  if constexpr (std::is_same_v<T, half>) {
    GEMCUT_WGMMA("k16.f32.f16.f16", "{%0, %1, %2, %3}, %5, add, 1, 1, 1");
  } else {
    GEMCUT_WGMMA("k16.f32.bf16.bf16", "{%0, %1, %2, %3}, %5, add, 1, 1, 1");
  }
}

// a b^T with a in shared memory too.
template <typename T, int kCount>
GEMCUT_DEVICE void wgmma_shared(float (&sums)[kCount], Operand first, Operand b, int add) {
  uint4 a = {};
  uint64_t a_bits = first.bits(), b_bits = b.bits();
  if constexpr (std::is_same_v<T, half>) {
    GEMCUT_WGMMA("k16.f32.f16.f16", "%4, %5, add, 1, 1, 0, 0");
  } else {
    GEMCUT_WGMMA("k16.f32.bf16.bf16", "%4, %5, add, 1, 1, 0, 0");
  }
}

// The same for 32 inputs in E4M3. It keeps only about 14 bits of the sums.
template <int kCount>
GEMCUT_DEVICE void wgmma_e4m3(float (&sums)[kCount], Operand first, Operand b, int add) {
  uint4 a = {};
  uint64_t a_bits = first.bits(), b_bits = b.bits();
  GEMCUT_WGMMA("k32.f32.e4m3.e4m3", "%4, %5, add, 1, 1");
}

// The same with a in registers.
template <int kCount>
GEMCUT_DEVICE void wgmma_e4m3(float (&sums)[kCount], uint4 a, Operand b, int add) {
  uint64_t a_bits = 0, b_bits = b.bits();
  GEMCUT_WGMMA("k32.f32.e4m3.e4m3", "{%0, %1, %2, %3}, %5, add, 1, 1");
}

}  // namespace gemcut::hopper
