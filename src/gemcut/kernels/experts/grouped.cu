// Experts for many tokens on Ampere and later, by mma.sync, once sort.cu has put the pairs into groups of one
// expert each.
//
// A block multiplies one group by eight strips, two to a warp: a gate's strip and its up's, or else two
// neighbours. It is small, so that several share a multiprocessor and cover each other's start and end; an
// expert's K may be only a few tiles. Blocks that share x are neighbours in the grid, and those that share
// weights come next, so that either is read again from L2.
//
// Up gathers its rows of x, and writes `inner` in sorted order. Down reads that, and writes `parts` likewise.
// K is never split, so a pair's bits do not depend on its group.
#include <algorithm>

#include "projection.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

namespace gemcut::experts {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kBlockStrips = 2 * kWarps;
constexpr int kMaxStages = 4;
constexpr int kRowChunks = kTileRowBytes / kChunk;
constexpr int kRowBytes = kTileRowBytes + kChunk;            // + kChunk spreads rows over banks
constexpr int kResultRowFloats = kBlockStrips * kStrip + 4;  // + 4 likewise
static_assert(kThreads / kRowChunks == 8, "the block copies eight rows at a time");
static_assert(kResultRowFloats * sizeof(float) <= 2 * kRowBytes, "the results fit into two stages");

__host__ __device__ constexpr int blocks_at_once(int rows) { return rows == GEMCUT_NARROW_ROWS ? 4 : 2; }

struct Schedule {
  int output_strips;  // of a block
  int output_blocks, stage_bytes, stages;

  Schedule(const Projection& p, const Device& device)
      : output_strips(kBlockStrips >> p.is_gated),
        output_blocks(ceil_div(p.strips, output_strips)),
        stage_bytes(p.call.group_rows * kRowBytes + kBlockStrips * p.strip_bytes) {
    const int room = device.shared_bytes / blocks_at_once(p.call.group_rows) - 1024;
    stages = std::clamp(room / stage_bytes, 2, kMaxStages);
  }
};

// From rows of the block's strips, in which the gate's come first. A thread takes eight outputs at a time.
template <typename T>
GEMCUT_DEVICE void write_results(const Projection& p, const gemcut_group& group, int first_strip,
                                 const float* results) {
  const int row_chunks = 2 * p.strips, block_chunks = 2 * kBlockStrips >> p.is_gated;
  const int chunk = threadIdx.x & (block_chunks - 1);
  if (2 * first_strip + chunk >= row_chunks) return;
  uint4* out = static_cast<uint4*>(p.is_down ? p.call.parts : p.call.inner) + 2 * first_strip + chunk;
#pragma unroll 1
  for (int row = threadIdx.x / block_chunks; row < group.rows; row += kThreads / block_chunks) {
    const float* own =
        static_cast<const float*>(__builtin_assume_aligned(results + row * kResultRowFloats + 8 * chunk, 16));
    out[int64_t(group.first + row) * row_chunks] = Eight<T>::rounded([&](int i) {
      return p.is_down
                 ? own[i]
                 : activate(p.call.activation, p.is_gated, own[i], own[i + p.is_gated * kWarps * kStrip]);
    });
  }
}

template <typename Format, int kRows>
class Block {
  using T = typename Format::Value;
  static constexpr int kRowTiles = kRows / 8;
  static constexpr int kSteps = kTileSteps / 2;  // at a time, for the registers' sake
  using Sums = float[2][kRowTiles][4];

 public:
  GEMCUT_DEVICE Block(const Projection& projection, const Schedule& schedule, const gemcut_group& group,
                      uint8_t* shared)
      : p_(projection), s_(schedule), group_(group), shared_(shared), strips_{strip(0), strip(1)} {}

  GEMCUT_DEVICE void run() {
    const int ahead = s_.stages - 1;
#pragma unroll 1
    for (int tile = 0; tile < ahead; ++tile) copy_weights(stage(tile), tile);
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      const int row = group_.first + min(r * 8 + own_row_, group_.rows - 1);
      x_rows_[r] = p_.is_down ? row : p_.call.sorted[row];
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    const PendingAffine affine(p_.stack(lane_ / kStrip), group_.expert,
                               (first_strip_ + output_strip(lane_ / kStrip)) * kStrip + lane_ % kStrip);
#pragma unroll 1
    for (int tile = 0; tile < ahead; ++tile) copy_inputs(stage(tile), tile);

    Sums sums = {};
    uint8_t* spent = stage(ahead);
    Cursor cursor;
#pragma unroll 1
    for (int tile = 0; tile < p_.tiles; ++tile, cursor.advance(s_.stages)) {
      wait_for_copy_groups<kMaxStages - 2>(ahead - 1);
      __syncthreads();  // this tile's stage is whole, and nobody reads `spent`
      copy_weights(spent, tile + ahead);
      copy_inputs(spent, tile + ahead);
      spent = stage(cursor.index);
#pragma unroll(kRowTiles <= 2 ? 2 : 1)
      for (int half = 0; half < 2; ++half) multiply_half(sums, spent, tile, half);
    }
    __syncthreads();  // everyone is done with the stages
    share_results(sums, affine.value(p_.stack(lane_ / kStrip), Format::kOutputScale));
    __syncthreads();
    write_results<T>(p_, group_, first_strip_, reinterpret_cast<const float*>(shared_));
  }

 private:
  // The warp's strip i, counting from the block's first output.
  GEMCUT_DEVICE int output_strip(int i) const { return p_.is_gated ? warp_ : 2 * warp_ + i; }

  // One past the last repeats the last, and its results are dropped.
  GEMCUT_DEVICE Strip<Format> strip(int i) const {
    return {p_.stack(i).weight,
            group_.expert * p_.strips + min(first_strip_ + output_strip(i), p_.strips - 1)};
  }

  GEMCUT_DEVICE uint8_t* stage(int index) const { return shared_ + index * s_.stage_bytes; }
  GEMCUT_DEVICE int strip_offset(int i) const { return kRows * kRowBytes + (2 * warp_ + i) * p_.strip_bytes; }

  GEMCUT_DEVICE void copy_weights(uint8_t* to, int tile) const {
    if (tile >= p_.tiles) return;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      strips_[i].copy(to + strip_offset(i), to + strip_offset(i) + Format::kTileBytes, tile);
  }

  // Rows past the group's last stay as they are. Each is a column of the mma, whose sums are dropped.
  GEMCUT_DEVICE void copy_inputs(uint8_t* to, int tile) const {
    const int column = tile * kTile + own_chunk_ * 8;
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      const int row = r * 8 + own_row_;
      if (tile < p_.tiles && row < group_.rows) {
        copy_16_bytes(to + row * kRowBytes + own_chunk_ * kChunk,
                      p_.x + int64_t(x_rows_[r]) * p_.columns + column, column < p_.columns);
      }
    }
    close_copy_group();
  }

  GEMCUT_DEVICE void multiply_half(Sums& sums, const uint8_t* from, int tile, int half) const {
    uint2 inputs[kRowTiles][kSteps];
    const uint8_t* own = from + lane_ % 8 * kRowBytes + (half * 2 * kSteps + lane_ / 8) * kChunk;
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
      for (int step = 0; step < kSteps; step += 2)
        load_matrices(inputs[r][step], inputs[r][step + 1], own + r * 8 * kRowBytes + 2 * step * kChunk);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint8_t* codes = from + strip_offset(i);
      const uint8_t* record = codes + Format::kTileBytes + Strip<Format>::record_offset(p_.weight(), tile);
      multiply_steps(sums[i], read_tile<Format>(p_.weight(), codes, record, lane_, half), inputs);
    }
  }

  // A lane has two outputs of two rows in each mma. They are turned in shared memory, to be written as lines.
  GEMCUT_DEVICE void share_results(const Sums& sums, const Affine& affine) const {
    float* own = reinterpret_cast<float*>(shared_) + lane_ % 4 * 2 * kResultRowFloats + lane_ / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int strip = p_.is_gated ? i * kWarps + warp_ : output_strip(i);
      const Affine outputs[] = {affine.of_lane(i * kStrip + lane_ / 4),
                                affine.of_lane(i * kStrip + 8 + lane_ / 4)};
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
        for (int e = 0; e < 4; ++e)
          own[(r * 8 + e % 2) * kResultRowFloats + strip * kStrip + e / 2 * 8] =
              outputs[e / 2](sums[i][r][e]);
      }
    }
  }

  const Projection& p_;
  const Schedule& s_;
  const gemcut_group group_;
  uint8_t* const shared_;
  const int lane_ = threadIdx.x % kWarp, warp_ = pin(threadIdx.x / kWarp);
  const int own_row_ = threadIdx.x / kRowChunks,
            own_chunk_ = threadIdx.x % kRowChunks;  // when rows are copied
  const int first_strip_ = blockIdx.x % s_.output_blocks * s_.output_strips;
  const Strip<Format> strips_[2];
  int x_rows_[kRowTiles];  // that this thread copies
};

template <typename Format, int kRows>
__global__ void __launch_bounds__(kThreads, blocks_at_once(kRows))
    grouped_kernel(const __grid_constant__ Projection p, const __grid_constant__ Schedule s) {
  extern __shared__ __align__(128) uint8_t shared[];
  if (!p.is_down) wait_for_previous_kernel();
  const gemcut_group group = group_at(p.call, blockIdx.x / s.output_blocks);
  if (group.rows == 0) return wait_for_previous_kernel();
  Block<Format, kRows>(p, s, group, shared).run();
}

}  // namespace
}  // namespace gemcut::experts

int gemcut_experts_grouped(gemcut_queue queue, const gemcut_experts* call) {
  using namespace gemcut;
  using namespace gemcut::experts;
  const bool has_size = call->group_rows == GEMCUT_NARROW_ROWS || call->group_rows == GEMCUT_WIDE_ROWS;
  if (!is_valid_for_groups(*call) || !has_size) return GEMCUT_BAD_ARGUMENT;
  return launch_both(queue, *call, [](const Launcher& launcher, const Projection& p) {
    const Schedule s(p, launcher.device());
    const int blocks = p.call.group_count * s.output_blocks, bytes = s.stages * s.stage_bytes;
    return p.with_its_format([&](auto tag) {
      using Format = typename decltype(tag)::Type;
      return p.call.group_rows == GEMCUT_NARROW_ROWS
                 ? launcher.run<grouped_kernel<Format, GEMCUT_NARROW_ROWS>>(blocks, kThreads, bytes, 1, p, s)
                 : launcher.run<grouped_kernel<Format, GEMCUT_WIDE_ROWS>>(blocks, kThreads, bytes, 1, p, s);
    });
  });
}

#else

int gemcut_experts_grouped(gemcut_queue, const gemcut_experts*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
