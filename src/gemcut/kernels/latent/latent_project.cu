// The two products of latent attention with its packed up-projection, head by head, for a few tokens.
//
// `absorb` folds a head's key rows into its queries, and `expand` applies its value rows to its result. In
// both a block takes up to 32 tokens, and unpacks its part of the weight while the previous kernel still
// runs. The weight is the MMAs' A operand, and tokens are the columns of B. Needs sm_80.
#include "../formats/all.cuh"
#include "../formats/expanded.cuh"
#include "latent.h"

#ifndef GEMCUT_NO_WARP_BF16_MMA

namespace gemcut::latent {
namespace {

constexpr int kTokenTiles = 4, kTokens = 8 * kTokenTiles;
constexpr int kLatentTiles = GEMCUT_LATENT_WIDTH / kTile;
constexpr int kMostKeyStrips = GEMCUT_MOST_KEY_SIZE / kStrip;

// A warp's tile of the weight as A operands, with the scales rounded in. A tile past the last is zero.
template <typename Format>
GEMCUT_DEVICE void unpack(const gemcut_weight& weight, int strip, int tile, uint4 (&operands)[kTileSteps]) {
  const int columns = weight.k - tile * kTile;
  if (columns <= 0) {
#pragma unroll
    for (uint4& operand : operands) operand = {};
    return;
  }
  expand_tile<Format>(weight, strip, tile, columns, [&](int step, const uint4& fragment) {
    operands[step] = step * 16 < columns ? fragment : uint4{};
  });
}

// For a warp's second tile, whose trip to memory would otherwise follow the first's.
template <typename Format>
GEMCUT_DEVICE void prefetch_tile(const gemcut_weight& weight, int strip, int tile) {
  const int64_t strip_bytes = int64_t(weight.k) * (Format::kTileBytes / kTile);
  const int at = tile * Format::kTileBytes + threadIdx.x % kWarp * (Format::kTileBytes / kWarp);
  if (at < strip_bytes) prefetch_to_l2(weight.codes + strip * strip_bytes + at);
  prefetch_to_l2(weight.scales + int64_t(strip) * weight.strip_scale_bytes + tile * weight.record_bytes);
}

// A B operand: 16 of one token's values, from `first` on. Those from `size` on are zero.
template <typename T>
GEMCUT_DEVICE uint2 load_column(const T* token, int first, int size) {
  const uint32_t* from = reinterpret_cast<const uint32_t*>(token + first) + threadIdx.x % 4;
  return {first < size ? from[0] : 0, first + 8 < size ? from[4] : 0};
}

GEMCUT_DEVICE int token_of(int tile, int column) { return blockIdx.z * kTokens + tile * 8 + column; }

// This lane's token of a B operand. Those past the last repeat it.
template <typename T>
GEMCUT_DEVICE const T* input_of(const gemcut_latent_projection& p, int tile) {
  const int token = min(token_of(tile, threadIdx.x % kWarp / 4), p.rows - 1);
  return static_cast<const T*>(p.x) + int64_t(token) * p.x_row_stride + blockIdx.y * p.x_head_stride;
}

GEMCUT_DEVICE int first_strip(const gemcut_latent_projection& p) {
  return blockIdx.y * ((p.key_size + p.value_size) / kStrip);
}

// A block takes 128 of a head's latent dimensions. The sum runs over the weight's rows, so the tiles are
// turned in shared memory, and then a warp takes 16 of the dimensions.
template <typename Format>
__global__ void __launch_bounds__(kTileSteps* kWarp)
    latent_absorb_kernel(const __grid_constant__ gemcut_latent_projection p) {
  using T = typename Format::Value;
  extern __shared__ __align__(16) uint8_t memory[];
  auto* squares =
      reinterpret_cast<uint32_t (*)[kTileSteps][4][kWarp]>(memory);  // by strip, as 8 x 8 matrices
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, strips = p.key_size / kStrip;
  let_next_kernel_start();  // attention's rotary embedding takes longer than this kernel
  if (warp + kTileSteps < strips)
    prefetch_tile<Format>(p.weight, first_strip(p) + warp + kTileSteps, blockIdx.x);
  for (int strip = warp; strip < strips; strip += kTileSteps) {
    uint4 operands[kTileSteps];
    unpack<Format>(p.weight, first_strip(p) + strip, blockIdx.x, operands);
#pragma unroll
    for (int i = 0; i < 4 * kTileSteps; ++i)
      squares[strip][i / 4][i % 4][lane] = word(operands[i / 4], i % 4);
  }
  __syncthreads();
  wait_for_previous_kernel();

#pragma unroll 1
  for (int tile = 0; tile < kTokenTiles && token_of(tile, 0) < p.rows; ++tile) {
    uint2 queries[kMostKeyStrips];
#pragma unroll
    for (int strip = 0; strip < kMostKeyStrips; ++strip)
      queries[strip] = load_column(input_of<T>(p, tile), strip * kStrip, p.key_size);
    float sums[4] = {};
#pragma unroll
    for (int strip = 0; strip < kMostKeyStrips; ++strip) {
      if (strip >= strips) continue;
      const uint4 turned = load_four_matrices<true>(squares[strip][warp][0] + 4 * lane);
      mma<T>(sums, {turned.x, turned.z, turned.y, turned.w}, queries[strip]);
    }
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const int token = token_of(tile, lane % 4 * 2 + e % 2),
                dimension = blockIdx.x * kTile + warp * 16 + e / 2 * 8 + lane / 4;
      if (token < p.rows && dimension < p.latent_size)
        static_cast<T*>(p.out)[(int64_t(blockIdx.y) * p.rows + token) * p.latent_size + dimension] =
            T(sums[e]);
    }
  }
}

// A block takes 16 of a head's values, and each warp a quarter of the latent.
template <typename Format>
__global__ void __launch_bounds__(kLatentTiles* kWarp)
    latent_expand_kernel(const __grid_constant__ gemcut_latent_projection p) {
  using T = typename Format::Value;
  __shared__ float4 parts[kTokenTiles][kLatentTiles][kWarp];
  static_assert(kTokenTiles == kLatentTiles, "each warp adds up one tile of tokens");
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  let_next_kernel_start();  // so that the output projection reads its weights during the attention
  uint4 operands[kTileSteps];
  unpack<Format>(p.weight, first_strip(p) + p.key_size / kStrip + blockIdx.x, warp, operands);
  wait_for_previous_kernel();

#pragma unroll 1
  for (int tile = 0; tile < kTokenTiles && token_of(tile, 0) < p.rows; ++tile) {
    float sums[4] = {};
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step)
      mma<T>(sums, operands[step],
             load_column(input_of<T>(p, tile), warp * kTile + step * 16, p.latent_size));
    parts[tile][warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
  }
  __syncthreads();

  const int token = token_of(warp, lane % 4 * 2);
  if (token >= p.rows) return;
  const float4 sum =
      (parts[warp][0][lane] + parts[warp][1][lane]) + (parts[warp][2][lane] + parts[warp][3][lane]);
  const int width = gridDim.y * p.value_size;
  T* out = static_cast<T*>(p.out) + int64_t(token) * width + blockIdx.y * p.value_size + blockIdx.x * kStrip +
           lane / 4;
  out[0] = T(sum.x), out[8] = T(sum.z);
  if (token + 1 < p.rows) out[width] = T(sum.y), out[width + 8] = T(sum.w);
}

// Checks a call, and runs body(launcher, Tag<Format>()).
template <typename Body>
int launch(const gemcut_queue& queue, const gemcut_latent_projection& p, Body body) {
  if (p.rows < 1 || p.heads < 1 || p.key_size < 1 || p.key_size > GEMCUT_MOST_KEY_SIZE ||
      p.key_size % kStrip != 0 || p.value_size < 1 || p.value_size % kStrip != 0 ||
      p.weight.n != p.heads * (p.key_size + p.value_size) || p.latent_size % 8 != 0 ||
      p.latent_size > p.weight.k || p.weight.k > GEMCUT_LATENT_WIDTH || uintptr_t(p.x) % 4 != 0 ||
      p.x_row_stride % 2 != 0 || p.x_head_stride % 2 != 0) {
    return GEMCUT_BAD_ARGUMENT;
  }
  const Launcher launcher(queue);
  if (launcher.status() != 0) return launcher.status();
  if (launcher.device().code < 80) return GEMCUT_UNSUPPORTED_DEVICE;
  return with_format(p.weight, p.type, [&](auto tag) { return body(launcher, tag); });
}

}  // namespace
}  // namespace gemcut::latent

int gemcut_latent_absorb(gemcut_queue queue, const gemcut_latent_projection* p) {
  using namespace gemcut;
  using namespace gemcut::latent;
  return launch(queue, *p, [&](const Launcher& launcher, auto tag) {
    const dim3 grid(ceil_div(p->latent_size, kTile), p->heads, ceil_div(p->rows, kTokens));
    return launcher.run<latent_absorb_kernel<typename decltype(tag)::Type>>(grid, kTileSteps * kWarp,
                                                                            p->key_size * kTile * 2, 1, *p);
  });
}

int gemcut_latent_expand(gemcut_queue queue, const gemcut_latent_projection* p) {
  using namespace gemcut;
  using namespace gemcut::latent;
  return launch(queue, *p, [&](const Launcher& launcher, auto tag) {
    const dim3 grid(p->value_size / kStrip, p->heads, ceil_div(p->rows, kTokens));
    return launcher.run<latent_expand_kernel<typename decltype(tag)::Type>>(grid, kLatentTiles * kWarp, 0, 1,
                                                                            *p);
  });
}

#else

int gemcut_latent_absorb(gemcut_queue, const gemcut_latent_projection*) { return GEMCUT_UNSUPPORTED_DEVICE; }
int gemcut_latent_expand(gemcut_queue, const gemcut_latent_projection*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
