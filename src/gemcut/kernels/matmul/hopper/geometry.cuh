// What follows from a tiling: each warpgroup's part, the places in shared memory, and the work.
#pragma once

#include <algorithm>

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

// The piece of a patch that one warpgroup multiplies.
struct Part {
  bool w8a8;  // groups are stacked along tokens; otherwise they stand side by side along outputs
  int tokens, outputs;

  bool operator==(const Part& other) const { return tokens == other.tokens && outputs == other.outputs; }

  // A thread's sums come in fours: its share of 16 rows and 8 columns of the instruction.
  __host__ __device__ constexpr int quads() const { return tokens * outputs / (4 * kGroupThreads); }

  // What a math thread needs, as one of the few counts that share a multiprocessor out evenly.
  __host__ __device__ constexpr int registers() const {
    const int sums = 4 * quads(), needed = w8a8 ? sums + outputs / 2 + 30 : sums + 48;
    return needed < 96 ? 96 : needed <= 112 ? 112 : needed <= 160 ? 160 : 232;
  }
  __host__ __device__ constexpr int most_groups() const { return at_most(4, 480 / registers()); }
  // Giving registers to the math warps takes a whole warpgroup of loaders, of which two warps work.
  __host__ __device__ constexpr bool moves_registers() const { return registers() > 96; }
  __host__ __device__ constexpr int threads(int groups) const {
    return groups * kGroupThreads + (moves_registers() ? kGroupThreads : 2 * kWarp);
  }
  // Inputs in a stage. With many tokens, whole tiles would leave room for too few stages.
  __host__ __device__ constexpr int depth() const { return !w8a8 && tokens > 128 ? kTile / 2 : kTile; }
  __host__ __device__ constexpr int x_halves() const { return depth() * (w8a8 ? 1 : 2) / kSwizzleBytes; }
  // y leaves in boxes of this many outputs.
  __host__ __device__ constexpr int box_outputs() const { return at_most(64, outputs & -outputs); }
  __host__ __device__ constexpr int y_bytes() const { return tokens * outputs * 2; }
};

constexpr Part kWgmmaParts[] = {{false, 16, 64},  {false, 32, 64},  {false, 48, 64},  {false, 64, 64},
                                {false, 80, 64},  {false, 96, 64},  {false, 128, 64}, {false, 144, 64},
                                {false, 176, 64}, {false, 192, 64}, {false, 256, 64}};
constexpr Part kW8a8Parts[] = {{true, 64, 64},  {true, 64, 80},   {true, 64, 96},  {true, 64, 112},
                               {true, 64, 128}, {true, 64, 160},  {true, 64, 192}, {true, 128, 80},
                               {true, 128, 96}, {true, 128, 112}, {true, 128, 128}};

template <int kCount>
bool is_one_of(const Part (&parts)[kCount], const Part& part) {
  return std::find(parts, parts + kCount, part) != parts + kCount;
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

  Geometry(const gemcut_matmul& call, const gemcut_tiling& t, bool w8a8) {
    auto aligned = [](int bytes, int unit) { return ceil_div(bytes, unit) * unit; };
    const gemcut_weight& weight = call.weight;
    const int strips = t.outputs / kStrip;
    part = {w8a8, w8a8 ? t.tokens / t.groups : t.tokens, w8a8 ? t.outputs : t.outputs / t.groups};

    record_pitch = weight.record_bytes ? aligned(weight.record_bytes, 16) : weight.strip_scale_bytes;
    codes = t.tokens * part.depth() * (w8a8 ? 1 : 2);
    records = codes + code_bytes(weight.format, t.outputs * part.depth());
    x_scales = records + aligned(strips * record_pitch, 128);
    const int x_scale_bytes = w8a8 ? t.tokens * sizeof(float) : 0;
    stage_bytes = aligned(x_scales + x_scale_bytes, kAlignment);
    // Filling rows past the end with zeros is slower than loading them. Their sums are dropped anyway.
    box_tokens = t.pair == 1 ? std::min<int64_t>(t.tokens, (call.m + 7) / 8 * 8) : t.tokens / 2;
    x_load_bytes = codes / t.tokens * box_tokens * t.pair + x_scale_bytes;
    weight_load_bytes = records - codes + strips * record_pitch;

    streams = t.teams == 1 && t.split == 1 && weight.n % 8 == 0;
    patch_rows = (call.m + t.tokens - 1) / t.tokens, patch_columns = ceil_div(weight.n, t.outputs * t.pair);
    // Where loads are the limit, the last patch moves up to avoid zeros too. The rows that it shares
    // get the same bits twice. x's scales must start on 16 bytes.
    last_token = w8a8 || !streams ? aligned(std::max<int64_t>(call.m - t.tokens, 0), 4) : INT32_MAX;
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
inline int most_stages(gemcut_tiling t, const gemcut_matmul& call, bool w8a8, int bytes) {
  t.stages = 1;
  const Geometry g(call, t, w8a8);
  const int beside_ring = g.after != 0 ? g.shared_bytes - g.stage_bytes : kHeaderBytes;
  return std::min(kMaxStages, (bytes - beside_ring) / g.stage_bytes) / t.teams * t.teams;
}

inline bool fits(const gemcut_tiling& t, const gemcut_matmul& call, bool w8a8, const Device& device) {
  if (t.groups < 1 || t.teams < 1 || t.tokens < 1 || t.tokens > 256 || t.outputs < 1 ||
      t.outputs > kMaxOutputs)
    return false;
  if (t.pair < 1 || t.pair > 2 || t.band < 1 || t.lead < 0 || (w8a8 ? t.tokens : t.outputs) % t.groups)
    return false;
  const Geometry g(call, t, w8a8);
  if (!w8a8 && t.tokens > kMostTokensScaledLate && must_scale_late(call)) return false;
  if (!(w8a8 ? is_one_of(kW8a8Parts, g.part) : is_one_of(kWgmmaParts, g.part))) return false;
  if (t.groups * t.teams > g.part.most_groups() || g.shared_bytes > device.shared_bytes) return false;
  if (t.pair == 2 && g.part.x_halves() == 2) return false;
  if (t.stages < 2 * t.teams || t.stages > kMaxStages || t.stages % t.teams != 0) return false;
  if (g.streams) return t.clusters >= 1 && t.clusters <= g.patches();
  return t.split >= 1 && t.split <= std::min(kMaxSplit, g.slices / t.teams) && t.pair == 1 &&
         t.clusters == g.patches();
}

}  // namespace gemcut::hopper
