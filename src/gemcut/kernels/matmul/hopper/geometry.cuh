// What follows from a tiling: each warpgroup's part, the places in shared memory, and the work.
#pragma once

#include <algorithm>
#include <iterator>

#include "../../common/launch.cuh"
#include "../../formats/tile.cuh"

namespace gemcut::hopper {

constexpr int kGroupThreads = 4 * kWarp;
constexpr int kGroupRows = 64;  // of wgmma's A operand
constexpr int kMaxStages = 16;
constexpr int kMaxSplit = 8;
constexpr int kMaxOutputs = 256;
constexpr int kSwizzleBytes = 128;             // a row of x in shared memory
constexpr int kAlignment = 8 * kSwizzleBytes;  // at which the swizzle repeats
constexpr int kHeaderBytes = 3 * kAlignment;
constexpr int kMostOwnRoomBytes = 16 * 1024;

enum class Kernel : uint8_t {
  kWgmma = GEMCUT_KERNEL_WGMMA,
  kW8a8 = GEMCUT_KERNEL_W8A8,
  kW4a8 = GEMCUT_KERNEL_W4A8
};

// The piece of a patch that one warpgroup multiplies.
struct Part {
  Kernel kernel;
  int tokens, outputs;

  bool operator==(const Part& other) const {
    return kernel == other.kernel && tokens == other.tokens && outputs == other.outputs;
  }

  __host__ __device__ constexpr bool x_is_fp8() const { return kernel != Kernel::kWgmma; }
  // Whether x is wgmma's 64-row A operand, and groups are stacked along tokens. Otherwise the weights are,
  // unpacked in registers, and groups stand side by side along outputs.
  __host__ __device__ constexpr bool x_is_a() const { return kernel == Kernel::kW8a8; }

  // A thread's sums come in fours: its share of 16 rows and 8 columns of the instruction.
  __host__ __device__ constexpr int quads() const { return tokens * outputs / (4 * kGroupThreads); }

  // What a math thread needs, as one of the few counts that share a multiprocessor out evenly.
  __host__ __device__ constexpr int registers() const {
    const int sums = 4 * quads();
    const int needed = sums + (x_is_a() ? outputs / 2 + 30 : x_is_fp8() ? sums / 2 + 48 : 48);
    return needed < 96 ? 96 : needed <= 112 ? 112 : needed <= 160 ? 160 : 232;
  }
  __host__ __device__ constexpr int most_groups() const { return at_most(4, 480 / registers()); }
  // Giving registers to the math warps takes a whole warpgroup of loaders, of which two warps work.
  __host__ __device__ constexpr bool moves_registers() const { return registers() > 96; }
  __host__ __device__ constexpr int threads(int groups) const {
    return groups * kGroupThreads + (moves_registers() ? kGroupThreads : 2 * kWarp);
  }
  __host__ __device__ constexpr int most_threads() const { return threads(most_groups()); }
  // Inputs in a stage. With many tokens, whole tiles would leave room for too few stages.
  __host__ __device__ constexpr int depth() const { return !x_is_fp8() && tokens > 128 ? kTile / 2 : kTile; }
  __host__ __device__ constexpr int x_row_bytes() const { return depth() * (x_is_fp8() ? 1 : 2); }
  __host__ __device__ constexpr int x_halves() const { return x_row_bytes() / kSwizzleBytes; }
  // y leaves in boxes of this many outputs.
  __host__ __device__ constexpr int box_outputs() const { return at_most(64, outputs & -outputs); }
  __host__ __device__ constexpr int y_bytes() const { return tokens * outputs * 2; }
};

// Each kernel's instantiations.
__host__ __device__ constexpr Part wgmma_part(int tokens) { return {Kernel::kWgmma, tokens, kGroupRows}; }
__host__ __device__ constexpr Part w8a8_part(int tokens, int outputs) {
  return {Kernel::kW8a8, tokens, outputs};
}
__host__ __device__ constexpr Part w4a8_part(int tokens) { return {Kernel::kW4a8, tokens, kGroupRows}; }
constexpr Part kWgmmaParts[] = {wgmma_part(16),  wgmma_part(32),  wgmma_part(48),  wgmma_part(64),
                                wgmma_part(80),  wgmma_part(96),  wgmma_part(128), wgmma_part(144),
                                wgmma_part(176), wgmma_part(192), wgmma_part(256)};
constexpr Part kW8a8Parts[] = {w8a8_part(64, 64),   w8a8_part(64, 80),  w8a8_part(64, 96),
                               w8a8_part(64, 112),  w8a8_part(64, 128), w8a8_part(64, 160),
                               w8a8_part(64, 192),  w8a8_part(128, 80), w8a8_part(128, 96),
                               w8a8_part(128, 112), w8a8_part(128, 128)};
constexpr Part kW4a8Parts[] = {w4a8_part(128), w4a8_part(192), w4a8_part(256)};

inline bool is_compiled(const Part& part) {
  auto has = [&](const auto& parts) { return std::count(std::begin(parts), std::end(parts), part) != 0; };
  return has(kWgmmaParts) || has(kW8a8Parts) || has(kW4a8Parts);
}

// Up to here the wgmma kernel scales the float32 sums, and above it the weights.
constexpr int kMostTokensScaledLate = 32;

struct Geometry {
  Part part;
  // A stage holds x, then at these offsets the codes, their records and x's scales.
  int codes, records, x_scales, stage_bytes;
  int record_pitch;  // bytes from one strip's record to the next one's
  int box_tokens;    // rows of x that one copy brings
  int x_load_bytes, weight_load_bytes;
  bool streams;    // y goes by tensor copies. Otherwise it goes from registers, and a cluster takes one patch
  int parties;     // teams in all of a cluster's blocks, whose sums are added up
  int quad_bytes;  // one quad of each of a team's threads
  int after;       // room for y or for other parties' sums: past the ring, or 0 to take its place
  int patch_rows, patch_columns;  // a pair's two patches count as one
  int last_token;                 // at which a patch may start
  int slices;                     // of K, each a stage deep
  int shared_bytes;

  Geometry(const gemcut_matmul& call, const gemcut_tiling& t, Kernel kernel) {
    auto aligned = [](int bytes, int unit) { return ceil_div(bytes, unit) * unit; };
    const gemcut_weight& weight = call.weight;
    const int strips = t.outputs / kStrip;
    part = {kernel, t.tokens, t.outputs};
    (part.x_is_a() ? part.tokens : part.outputs) /= t.groups;

    record_pitch = weight.record_bytes ? aligned(weight.record_bytes, 16) : weight.strip_scale_bytes;
    codes = t.tokens * part.x_row_bytes();
    records = codes + code_bytes(weight.format, t.outputs * part.depth());
    x_scales = records + aligned(strips * record_pitch, 128);
    const int x_scale_bytes = part.x_is_fp8() ? t.tokens * sizeof(float) : 0;
    stage_bytes = aligned(x_scales + x_scale_bytes, kAlignment);
    // Filling rows past the end with zeros is slower than loading them. Their sums are dropped anyway.
    box_tokens = t.pair == 1 ? std::min<int64_t>(t.tokens, (call.m + 7) / 8 * 8) : t.tokens / 2;
    x_load_bytes = codes / t.tokens * box_tokens * t.pair + x_scale_bytes;
    weight_load_bytes = records - codes + strips * record_pitch;

    streams = t.teams == 1 && t.split == 1 && weight.n % 8 == 0;
    patch_rows = (call.m + t.tokens - 1) / t.tokens, patch_columns = ceil_div(weight.n, t.outputs * t.pair);
    // Where loads are the limit, the last patch moves up to avoid zeros too. The rows that it shares
    // get the same bits twice. x's scales must start on 16 bytes.
    last_token =
        part.x_is_fp8() || !streams ? aligned(std::max<int64_t>(call.m - t.tokens, 0), 4) : INT32_MAX;
    slices = ceil_div(weight.k, part.depth());
    parties = t.teams * t.split;
    quad_bytes = t.groups * kGroupThreads * sizeof(float4);
    const int after_bytes =
        streams ? t.groups * part.y_bytes() : ceil_div(part.quads(), t.split) * parties * quad_bytes;
    // Taking the ring's place means waiting until all are done with it.
    const bool has_own_room = streams ? t.clusters < patches() : after_bytes <= kMostOwnRoomBytes;
    after = has_own_room ? t.stages * stage_bytes : 0;
    shared_bytes = kHeaderBytes + std::max(t.stages * stage_bytes, after + after_bytes);
  }

  __host__ __device__ int patches() const { return patch_rows * patch_columns; }
};

// Whether scales must multiply the sums, since rounding them into float16 weights would lose the weights.
inline bool must_scale_late(const gemcut_matmul& call) {
  return call.type == GEMCUT_FLOAT16 && !call.weight.fits_float16 &&
         !traits(call.weight.format).scales_fold_exactly;
}

// Whether each FP8 tile's scale is the same for all of a part, which spares w8a8 a twentieth of its time.
inline bool has_one_scale(const gemcut_weight& weight, int outputs) {
  return 128 % outputs == 0 && (weight.record_bytes == 0 || weight.block_rows % outputs == 0);
}

// The deepest ring that leaves a block within `bytes`.
inline int most_stages(gemcut_tiling t, const gemcut_matmul& call, Kernel kernel, int bytes) {
  t.stages = 1;
  const Geometry g(call, t, kernel);
  const int beside_ring = g.after != 0 ? g.shared_bytes - g.stage_bytes : kHeaderBytes;
  return std::min(kMaxStages, (bytes - beside_ring) / g.stage_bytes) / t.teams * t.teams;
}

inline bool fits(const gemcut_tiling& t, const gemcut_matmul& call, Kernel kernel, const Device& device) {
  if (t.groups < 1 || t.teams < 1 || t.tokens < 1 || t.tokens > 256 || t.outputs < 1 ||
      t.outputs > kMaxOutputs)
    return false;
  if (t.pair < 1 || t.pair > 2 || t.band < 1 || t.lead < 0) return false;
  const Geometry g(call, t, kernel);
  if ((g.part.x_is_a() ? t.tokens : t.outputs) % t.groups != 0 || !is_compiled(g.part)) return false;
  if (kernel == Kernel::kWgmma && t.tokens > kMostTokensScaledLate && must_scale_late(call)) return false;
  if (t.groups * t.teams > g.part.most_groups() || g.shared_bytes > device.shared_bytes) return false;
  if (t.pair == 2 && g.part.x_halves() == 2) return false;
  if (t.stages < 2 * t.teams || t.stages > kMaxStages || t.stages % t.teams != 0) return false;
  if (g.streams) return t.clusters >= 1 && t.clusters <= g.patches();
  return t.split >= 1 && t.split <= std::min(kMaxSplit, g.slices / t.teams) && t.pair == 1 &&
         t.clusters == g.patches();
}

}  // namespace gemcut::hopper
