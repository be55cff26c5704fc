// The chunked form of the recurrence, which turns 64 steps into a few matrix products.
//
// Let d_i be the decay from the chunk's start through token i, and s_i the strength of its update. With the
// chunk's queries, keys and values as the rows of Q, K and V, and the state S at its start:
//   U   = W (V - diag(d) K S)     the changes that the tokens make; in Mamba U = V
//   out = diag(d) Q S + P U
//   S  <- d_last S + K^T diag(c) U
// W, P, d and c do not depend on S, so all chunks compute theirs at once. They are the chunk's couplings:
//   W = (I + A)^-1 diag(s), where A_ij = s_i (k_i . k_j) d_i / d_j for j < i
//   P_ij = (q_i . k_j) d_i / d_j for j <= i, and c_j = d_last / d_j
// Mamba's P and c take the factor s_j, and its P has `skip` on the diagonal.
#pragma once

#include "layer.cuh"

namespace gemcut::recurrent {

constexpr int kTokenTiles = kChunk / 16, kDimTiles = kDim / 16;

// A lower-triangular 64 x 64 matrix: ten tiles of 16 x 16, each as the four 8 x 8 matrices that ldmatrix
// takes.
template <typename T>
struct Triangle {
  T tiles[kTokenTiles * (kTokenTiles + 1) / 2][4][8][8];

  GEMCUT_DEVICE T& at(int i, int j) {
    return tiles[tile(i / 16, j / 16)][i / 8 % 2 * 2 + j / 8 % 2][i % 8][j % 8];
  }

  // B operands for the tile's transpose: x and y make its rows 0-7, and z and w its rows 8-15.
  GEMCUT_DEVICE uint4 operands(int row_tile, int column_tile) const {
    return load_four_matrices<false>(tiles[tile(row_tile, column_tile)][0][0] + threadIdx.x % kWarp * 8);
  }

 private:
  static GEMCUT_DEVICE int tile(int row, int column) { return row * (row + 1) / 2 + column; }
};

// The next three are laid out in scratch memory as their readers want them, with zeros for the tokens past a
// chunk's end and the dimensions past a head's. So the scan, whose time is its latency, computes no
// addresses.

template <typename T>
struct alignas(16) Couplings {
  Triangle<T> changes;  // W
  Triangle<T> outputs;  // P
  float decays[kChunk];
  float carried[kChunk];

  static GEMCUT_DEVICE Couplings* of(const gemcut_recurrence& r, int chunk, int head) {
    static_assert(sizeof(Couplings) == GEMCUT_COUPLINGS_BYTES, "the caller allocates these");
    return static_cast<Couplings*>(r.couplings) + int64_t(chunk) * r.heads + head;
  }
};

// 64 columns of a head's values.
struct alignas(16) Values {
  static constexpr int kColumns = 64;
  uint32_t pairs[kChunk / 8][kColumns / 2][8];  // of neighbouring columns, for eight tokens at a time

  static GEMCUT_DEVICE Values* of(const gemcut_recurrence& r, int chunk, int head) {
    static_assert(sizeof(Values) == GEMCUT_VALUES_BYTES, "the caller allocates these");
    return static_cast<Values*>(r.convolved_values) +
           (int64_t(chunk) * r.heads + head) * ceil_div(r.value_size, kColumns);
  }
};

// A key head's queries or keys.
template <typename T>
struct alignas(16) Vectors {
  T rows[kChunk][kDim + 8];  // + 8 spreads rows over the banks of shared memory

  // Its queries, which its keys follow.
  static GEMCUT_DEVICE Vectors* of(const gemcut_recurrence& r, int chunk, int key_head) {
    static_assert(sizeof(Vectors) == GEMCUT_VECTORS_BYTES, "the caller allocates these");
    return static_cast<Vectors*>(r.vectors) + (int64_t(chunk) * r.key_heads + key_head) * 2;
  }

  // 16 tokens x 16 dimensions as 8 x 8 matrices: x and y are tokens 0-7, and x and z are dimensions 0-7.
  template <bool kTransposed = false>
  GEMCUT_DEVICE uint4 square(int token_tile, int dim_tile) const {
    const unsigned lane = threadIdx.x % kWarp;
    return load_four_matrices<kTransposed>(
        &rows[token_tile * 16 + lane / 16 * 8 + lane % 8][dim_tile * 16 + lane / 8 % 2 * 8]);
  }
};

// By a whole block: starts to copy an object to shared memory.
template <int kThreads, typename Object>
GEMCUT_DEVICE void copy_object(Object& to, const void* from) {
  constexpr int kPieces = sizeof(Object) / 16;
#pragma unroll
  for (int first = 0; first < kPieces; first += kThreads) {
    copy_if<16>(first + kThreads <= kPieces || first + threadIdx.x < kPieces,
                reinterpret_cast<uint4*>(&to) + threadIdx.x + first,
                static_cast<const uint4*>(from) + threadIdx.x + first);
  }
}

// A warp's 16 x 16 sums. Element e of half h is in row lane / 4 + e / 2 * 8 and column 8 h + lane % 4 * 2 + e
// % 2.
struct Tile {
  float halves[2][4] = {};

  // Adds a times the transpose of b, which comes as from `square`.
  template <typename T>
  GEMCUT_DEVICE void add_product(const uint4& a, const uint4& b) {
    mma<T>(halves[0], a, {b.x, b.y});
    mma<T>(halves[1], a, {b.z, b.w});
  }

  // An MMA's result is already in the order of its A operand.
  template <typename T>
  GEMCUT_DEVICE uint4 operand() const {
    return {Pair<T>::round(halves[0][0], halves[0][1]), Pair<T>::round(halves[0][2], halves[0][3]),
            Pair<T>::round(halves[1][0], halves[1][1]), Pair<T>::round(halves[1][2], halves[1][3])};
  }

  // Calls visit(upper, lower, column) with this lane's two sums in each of its columns.
  template <typename Visit>
  GEMCUT_DEVICE void each_column(Visit visit) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      visit(halves[i / 2][i % 2], halves[i / 2][i % 2 + 2], i / 2 * 8 + int(threadIdx.x % 4) * 2 + i % 2);
  }
};

}  // namespace gemcut::recurrent
