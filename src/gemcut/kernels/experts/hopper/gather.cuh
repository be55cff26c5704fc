// One warp's copying of a group's rows of x into a stage. TMA cannot gather, so this is by cp.async.
//
// wgmma reads x in atoms of 8 rows x 128 bytes, whose 16-byte chunks are swizzled by the row. A tile of
// 16-bit inputs has two atoms for each 8 rows, one after the other. Rows past the group's last stay as they
// are: each is a column of the product, whose sums are dropped.
#pragma once

#include "ring.cuh"

namespace gemcut::experts {

template <bool kFp8>
class Gather {
  static constexpr int kAtoms = kFp8 ? 1 : 2;

 public:
  GEMCUT_DEVICE Gather(const Problem& problem, int* sources) : p_(problem), sources_(sources) {}

  // Eight lanes copy a row, so a lane has every fourth row, and finds four of those side by side in
  // `sources`.
  GEMCUT_DEVICE void aim(const Phase& phase, const gemcut_group& group) {
    x_ = reinterpret_cast<const uint8_t*>(phase.projection.x) + lane_ % 8 * kChunk;
    row_bytes_ = phase.x_row_bytes, rows_ = group.rows;
    int sources[ceil_div(GEMCUT_WGMMA_ROWS, kWarp)];
#pragma unroll
    for (int i = 0; i < ceil_div(GEMCUT_WGMMA_ROWS, kWarp); ++i) {
      sources[i] = group.first + i * kWarp + lane_;
      if (!phase.projection.is_down && i * kWarp + lane_ < rows_)
        sources[i] = __ldcg(p_.call().sorted + sources[i]);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < ceil_div(GEMCUT_WGMMA_ROWS, kWarp); ++i) {
      if (i * kWarp + lane_ < rows_) sources_[i * kWarp + place(lane_)] = sources[i];
    }
    __syncwarp();
  }

  GEMCUT_DEVICE void copy(uint8_t* stage, int tile) const {
    const int column = tile * kAtoms * kSwizzleBytes, bytes_left = row_bytes_ - column - lane_ % 8 * kChunk;
    const int own_row = lane_ / 8;
    const uint8_t* x = x_ + column;
    uint8_t* to = stage + own_row * kSwizzleBytes;
#pragma unroll 1
    for (int first = 0; first < rows_; first += 16, to += 2 * kAtoms * kAlignment) {
      const uint4 sources = *reinterpret_cast<const uint4*>(sources_ + first + 4 * own_row);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint8_t* chunk = to + i / 2 * kAtoms * kAlignment + i % 2 * 4 * kSwizzleBytes +
                         (lane_ % 8 ^ (i % 2 * 4 + own_row)) * kChunk;
        const uint8_t* from = x + uint64_t(word(sources, i)) * unsigned(row_bytes_);
#pragma unroll
        for (int atom = 0; atom < kAtoms; ++atom)
          copy_16_bytes_if(first + own_row + 4 * i < rows_, chunk + atom * kAlignment,
                           from + atom * kSwizzleBytes, atom * kSwizzleBytes < bytes_left);
      }
    }
    if constexpr (kFp8) {
      const float* scales = p_.scales + int64_t(tile) * p_.scale_stride;
#pragma unroll
      for (int row = 0; row < GEMCUT_W8A8_ROWS; row += kWarp)
        copy_if<4>(row + lane_ < rows_, stage + p_.x_scales + (row + lane_) * sizeof(float),
                   scales + sources_[row + place(lane_)]);
    }
  }

 private:
  static GEMCUT_DEVICE int place(unsigned row) { return row / 16 * 16 + row % 4 * 4 + row / 4 % 4; }

  const Problem& p_;
  int* const sources_;  // the row of x that each of the group's is
  const unsigned lane_ = threadIdx.x % kWarp;
  const uint8_t* x_ = nullptr;
  int row_bytes_ = 0, rows_ = 0;
};

}  // namespace gemcut::experts
