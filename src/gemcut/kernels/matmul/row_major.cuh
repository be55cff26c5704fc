// A block's product of up to 16 rows of x with one strip of a plain 16-bit weight, read where it lies.
//
// The warps take turns along K, 32 inputs each. A lane loads eight neighbouring inputs and gives four to each
// of two mma. That is not the order in which the instruction counts them, but it is the same for both
// operands. Each thread copies through shared memory just what it will multiply, so the ring needs no
// barrier; loads straight into registers would be limited to the few KiB that are left of L1.
#pragma once

#include "../common/launch.cuh"
#include "../formats/tile.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

namespace gemcut::row_major {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kMaxRows = kThreads / kStrip;  // a thread finishes one output of one row
constexpr int kDepth = kWarps * 32;          // inputs in a stage

__host__ __device__ constexpr int stages(int row_tiles) { return 8 / row_tiles; }
constexpr int shared_bytes(int rows) { return stages(ceil_div(rows, 8)) * (kStrip + rows) * kDepth * 2; }

// Calls body(Tag<T>(), Constant<row tiles>()).
template <typename Body>
int with_type_and_rows(int type, int rows, Body body) {
  return with_type(type,
                   [&](auto tag) { return rows <= 8 ? body(tag, Constant<1>()) : body(tag, Constant<2>()); });
}

GEMCUT_DEVICE int own_row() { return threadIdx.x / kStrip; }
GEMCUT_DEVICE int own_output() { return threadIdx.x % kStrip; }

// The second half of an RMS norm, for this thread's row: see gemcut_fusion.
GEMCUT_DEVICE float row_factor(const float* squares, const float* factor, float epsilon, int width, int row) {
  if (squares == nullptr) return 1;
  const int quads = width / (4 * kStrip);
  const float gains_factor = *factor;
  float sum = 0;
#pragma unroll 4
  for (int i = own_output(); i < quads; i += kStrip) {
    const float4 part = reinterpret_cast<const float4*>(squares)[int64_t(row) * quads + i];
    sum += (part.x + part.y) + (part.z + part.w);
  }
  return gains_factor * rsqrtf(__fdividef(sum_over_lanes<kStrip>(sum), width) + epsilon);
}

template <typename T, int kRowTiles>
class Product {
  static constexpr int kStages = stages(kRowTiles);

 public:
  // Starts on the weights, whose row i is weight_row(i), and then waits for the previous kernel.
  template <typename WeightRow>
  GEMCUT_DEVICE Product(WeightRow weight_row, const T* x, int rows, int k, uint4* shared)
      : top_(weight_row(lane_ / 4) + column_),
        bottom_(weight_row(lane_ / 4 + 8) + column_),
        x_(x + int64_t(lane_ / 4) * k + column_),
        rows_(rows),
        k_(k),
        shared_(shared) {
#pragma unroll
    for (int i = 0; i < kStages; ++i) copy_weights(i, i * kDepth);
    wait_for_previous_kernel();
    let_next_kernel_start();
#pragma unroll
    for (int i = 0; i < kStages; ++i) copy_inputs(i, i * kDepth);
  }

  // For own_row() and own_output().
  GEMCUT_DEVICE float sum() const {
    float sums[kRowTiles][4] = {};
#pragma unroll 2
    for (int at = 0, stage = 0; at < k_; at += kDepth, stage = (stage + 1) % kStages) {
      wait_for_copy_groups<kStages - 1>(kStages - 1);
      const uint4 a = *weights(stage, 0), b = *weights(stage, 1);
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        const uint4 x = has_row(r) ? *inputs(stage, r) : uint4{};
        mma<T>(sums[r], {a.x, b.x, a.y, b.y}, {x.x, x.y});
        mma<T>(sums[r], {a.z, b.z, a.w, b.w}, {x.z, x.w});
      }
      copy_weights(stage, at + kStages * kDepth);
      copy_inputs(stage, at + kStages * kDepth);
    }
    __syncthreads();  // the partial sums take the ring's place
    auto partials = reinterpret_cast<float (*)[kMaxRows][kStrip]>(shared_);
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
      for (int e = 0; e < 4; ++e)
        partials[warp_][r * 8 + lane_ % 4 * 2 + e % 2][e / 2 * 8 + lane_ / 4] = sums[r][e];
    }
    __syncthreads();
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp)
      total += partials[warp][own_row() % (8 * kRowTiles)][own_output()];
    return total;
  }

 private:
  GEMCUT_DEVICE bool has_row(int r) const { return r * 8 + lane_ / 4 < rows_; }
  GEMCUT_DEVICE uint4* weights(int stage, int i) const {
    return shared_ + stage * (kStrip + rows_) * (kDepth / 8) + i * kThreads + threadIdx.x;
  }
  GEMCUT_DEVICE uint4* inputs(int stage, int r) const {
    return shared_ + (stage * (kStrip + rows_) + kStrip) * (kDepth / 8) + warp_ * 4 * rows_ + r * kWarp +
           lane_;
  }

  // What lies past the end of K becomes zero.
  GEMCUT_DEVICE void copy_weights(int stage, int at) const {
    if (at >= k_) return;
    copy_16_bytes(weights(stage, 0), top_ + at, at + column_ < k_);
    copy_16_bytes(weights(stage, 1), bottom_ + at, at + column_ < k_);
  }

  GEMCUT_DEVICE void copy_inputs(int stage, int at) const {
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      if (at < k_ && has_row(r))
        copy_16_popular_bytes(inputs(stage, r), x_ + int64_t(r * 8) * k_ + at, at + column_ < k_);
    }
    close_copy_group();
  }

  const int lane_ = threadIdx.x % kWarp, warp_ = threadIdx.x / kWarp;
  const int column_ = warp_ * 32 + lane_ % 4 * 8;  // this thread's first of a stage
  const T *const top_, *const bottom_, *const x_;
  const int rows_, k_;
  uint4* const shared_;
};

}  // namespace gemcut::row_major

#endif
