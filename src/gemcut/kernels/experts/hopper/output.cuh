// How a math warp's sums become its group's rows of `inner` or of `parts`, both of which are in sorted order.
#pragma once

#include "ring.cuh"

namespace gemcut::experts {

// Calls body(Constant<index>()), since only a constant can index registers.
template <int kFirst, int kEnd, typename Body>
GEMCUT_DEVICE void with_constant(int index, Body body) {
  if constexpr (kFirst + 1 == kEnd) {
    body(Constant<kFirst>());
  } else {
    constexpr int kMiddle = (kFirst + kEnd) / 2;
    index < kMiddle ? with_constant<kFirst, kMiddle>(index, body) : with_constant<kMiddle, kEnd>(index, body);
  }
}

template <typename T>
class Output {
 public:
  // Before the sums are made, so that scales and biases arrive meanwhile. Each lane fetches one output's.
  GEMCUT_DEVICE Output(const Projection& projection, const Item& item, int warp, uint8_t* turn)
      : p_(projection),
        first_row_(item.group.first),
        rows_(item.group.rows),
        strip_((item.block * kMathWarps + warp) << !projection.is_gated),
        turn_(turn),
        affine_(own_stack(), item.group.expert,
                strip_ * kStrip + (projection.is_gated ? lane() % kStrip : lane())) {}

  // Sum 4 r + e of a strip is of token 8 r + lane % 4 * 2 + e % 2, and of output lane / 4 + e / 2 * 8.
  template <int kCount>
  GEMCUT_DEVICE void write(const float (&sums)[2][kCount], float output_scale) const {
    const Affine own = affine_.value(own_stack(), output_scale);
    Affine affines[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) affines[i / 2][i % 2] = own.of_lane(8 * i + lane() / 4);
    const gemcut_activation f = p_.call.activation;
    // One loop serves every square of 16 tokens. Unrolled, it would be most of the kernel's code.
#pragma unroll 1
    for (int square = 0; 16 * square < rows_; ++square) {
      float values[2][8];
      with_constant<0, kCount / 8>(square, [&](auto own) {
#pragma unroll
        for (int i = 0; i < 16; ++i)
          values[i / 8][i % 8] = affines[i / 8][i / 2 % 2](sums[i / 8][8 * decltype(own)::value + i % 8]);
      });
      if (p_.is_gated) {
        put(0, [&](int e) { return activate(f, true, values[0][e], values[1][e]); });
        store<1>(square);
        continue;
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        p_.is_down ? put(i, [&](int e) { return values[i][e]; })
                   : put(i, [&](int e) { return activate(f, false, values[i][e], 0); });
      }
      store<2>(square);
    }
  }

 private:
  static GEMCUT_DEVICE int lane() { return threadIdx.x % kWarp; }
  GEMCUT_DEVICE const gemcut_stack& own_stack() const { return p_.stack(lane() / kStrip); }

  // Rounds a square of strip i, and leaves it with a token to a row.
  template <typename Value>
  GEMCUT_DEVICE void put(int i, Value value) const {
    const int token = lane() % 8 + lane() / 16 * 8, chunk = 2 * i + lane() / 8 % 2;
    hopper::store_matrices<true>(turn_ + token * kTurnRowBytes + chunk * kChunk, Eight<T>::rounded(value));
  }

  template <int kStrips>
  GEMCUT_DEVICE void store(int square) const {
    constexpr int kChunks = 2 * kStrips;
    const int chunk = 2 * strip_ + lane() % kChunks, row_chunks = 2 * p_.strips;
    uint4* out = static_cast<uint4*>(p_.is_down ? p_.call.parts : p_.call.inner) + chunk;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const int token = i * 8 + lane() / kChunks, row = 16 * square + token;
      const uint4 values =
          *reinterpret_cast<const uint4*>(turn_ + token * kTurnRowBytes + lane() % kChunks * kChunk);
      if (row < rows_ && chunk < row_chunks) out[int64_t(first_row_ + row) * row_chunks] = values;
    }
    __syncwarp();
  }

  const Projection& p_;
  const int first_row_, rows_;
  const int strip_;  // the warp's first of the result
  uint8_t* const turn_;
  const PendingAffine affine_;
};

}  // namespace gemcut::experts
