// The tiled kernel: y = x W^T + bias for many rows of x, on GPUs that have mma.sync but no wgmma.
//
// Weights are the 16-row operand of mma.m16n8k16 and tokens the 8-column one. A block computes 32 or 64
// rows of up to 256 outputs. Its eight warps form 2, 4 or 8 teams, which take turns along K, half a tile
// at a time. More teams make narrower blocks, so that a small layer still fills the GPU.
//
//                  0    64   128  192  256 ... K
//                  +----+----+----+----+             Two teams: warps 0-3 and warps 4-7.
//     1-4 strips   | w0 | w4 | w0 | w4 |
//     1-4 strips   | w1 | w5 | w1 | w5 |             A stage: one such column of weights, and the
//     1-4 strips   | w2 | w6 | w2 | w6 |             same 64 inputs of the block's rows of x.
//     1-4 strips   | w3 | w7 | w3 | w7 |
//                  +----+----+----+----+
//
// Each team fills a ring of stages with cp.async. A warp holds a stage's x in registers while it unpacks
// and multiplies its strips one by one, and during the last strip it takes the next stage's. At the end the
// teams' sums meet in shared memory, which also transposes them so that the stores of y are coalesced.
//
// Split-K: narrow blocks read x so often that L2 becomes the limit. So where wide ones are too few, several
// share K and leave float32 sums in scratch memory, which a second kernel adds up.
//
// Only the rows are a template parameter; the rest of the shape costs a few uniform branches a stage.
// Every sum has a fixed order. Needs sm_80; overlap needs sm_90.
#include "../formats/all.cuh"
#include "../formats/rounded.cuh"
#include "multiply.cuh"
#include "tiled_schedule.cuh"

namespace gemcut::tiled {
namespace {

#ifndef GEMCUT_NO_WARP_BF16_MMA

constexpr int kSteps = kDepth / 16;
// Blocks go down a band of this many row blocks before they move along N. Those that run together then
// cover a near square of y, and find most of each other's x and weights in L2.
constexpr int kBand = 16;

struct Problem {
  gemcut_matmul call;
  Schedule schedule;
  const uint16_t* x;
  void* y;
  float* scratch;  // [split, m, n in whole strips], or null if K is not split
  int64_t x_step;  // from the rows that a warp copies to its next eight
};

struct Header {
  float scales[kHeaderBytes / 8], biases[kHeaderBytes / 8];  // of the block's outputs
};

__host__ __device__ inline int padded_outputs(const gemcut_weight& weight) {
  return ceil_div(weight.n, kStrip) * kStrip;
}

// Where a chunk of x lies within eight rows of a stage. Each row has it in other banks, for ldmatrix.
GEMCUT_DEVICE int swizzled(int row, int chunk) { return row * kLineBytes + (chunk ^ row) * kChunk; }

template <typename Format, int kRows>
class Block {
  using T = typename Format::Value;
  static constexpr int kRowTiles = kRows / 8;
  static constexpr int kStrips = most_warp_strips(kRows, 16 * Format::kStepsPerScale);
  static constexpr int kCodeBytes = Format::kTileBytes / 2;  // of a strip in a stage
  using Inputs = uint2[kRowTiles][kSteps];                   // B operands of one stage
  using Sums = float[kRowTiles][4];

 public:
  GEMCUT_DEVICE Block(const Problem& problem, uint8_t* shared)
      : p_(problem), weight_(problem.call.weight), schedule_(problem.schedule), shared_(shared) {
    const unsigned band_blocks = kBand * schedule_.output_blocks;
    const unsigned above = blockIdx.x / band_blocks * kBand, place = blockIdx.x % band_blocks;
    const unsigned height = min(kBand, schedule_.row_blocks - int(above));
    first_row_ = int64_t(above + place % height) * kRows;
    rows_ = min(int64_t(kRows), p_.call.m - first_row_);
    first_output_ = place / height * outputs();

    const unsigned fewest = unsigned(schedule_.strips) / schedule_.team_warps;
    const int with_more = schedule_.strips - fewest * schedule_.team_warps;
    strips_before_ = member_ * fewest + min(member_, with_more);
    const int first_strip = first_output_ / kStrip + strips_before_;
    strips_ = min(int(fewest) + (member_ < with_more), ceil_div(weight_.n, kStrip) - first_strip);

    const int64_t strip = first_strip + line(), row = first_row_ + member_ * 8 + line();
    codes_ = weight_.codes + (strip * weight_.k + first_column()) * (kCodeBytes / kDepth) + chunk() * kChunk;
    record_ = weight_.scales + strip * weight_.strip_scale_bytes +
              first_column() / kTile * weight_.record_bytes + chunk() * kChunk;
    x_ = p_.x + row * p_.call.x_stride + first_column() + chunk() * 8;
  }

  GEMCUT_DEVICE void run() {
    uint8_t* const ring = shared_ + kHeaderBytes + team_ * schedule_.stages * schedule_.stage_bytes;
#pragma unroll 1
    for (int i = 0; i < schedule_.stages; ++i)
      copy_weights(ring + i * schedule_.stage_bytes, left_ - i * stride());
    wait_for_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < schedule_.stages; ++i) copy_inputs(ring + i * schedule_.stage_bytes);
    fetch_header();

    Sums sums[kStrips] = {};
    if constexpr (kStrips < kWarpStrips) {  // which has no registers for two strips at once
      multiply<1, kStrips>(sums, ring);
    } else if (schedule_.strips >= (kStrips - 1) * schedule_.team_warps) {
      multiply<kStrips - 1, kStrips>(sums, ring);
    } else {
      multiply<1, kStrips - 1>(sums, ring);
    }
    wait_for_copies();  // the last ones write only zeros, but to where the sums go
    if (threadIdx.x == 0) let_next_kernel_start();

    __syncthreads();  // everyone is done with the stages
#pragma unroll
    for (int first = 0; first < kRows; first += kRoundRows) {
      share_sums(sums, first);
      __syncthreads();
      write_outputs(first);
      __syncthreads();
    }
  }

 private:
  // Every warp multiplies kSure strips, and up to kMost if it has them. Only with no branch between two
  // strips can one be unpacked while the other multiplies. Stages past the end of K add zeros.
  template <int kSure, int kMost>
  GEMCUT_DEVICE void multiply(Sums (&sums)[kStrips], uint8_t* ring) {
    Inputs inputs;
    wait_for_copy_groups<kMaxStages - 1>(schedule_.stages - 1);
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) read_inputs(inputs, ring, step);
    uint8_t *stage = ring, *const last = ring + (schedule_.stages - 1) * schedule_.stage_bytes;
#pragma unroll 1
    for (int round = rounds(); round > 0; --round) {
      uint8_t* const next = stage == last ? ring : stage + schedule_.stage_bytes;
#pragma unroll
      for (int i = kMost - 1; i > 0; --i) {
        if (i < kSure || i < strips_) multiply_steps(sums[i], read_strip(stage, i), inputs);
      }
      // One strip is kept for after the barrier, so that the tensor cores have work while x is read.
      const Format kept = read_strip(stage, 0);
      static_assert(kMaxStages <= 3, "that wait counts to one");
      wait_for_copy_groups_inline(schedule_.stages - 2);
      __syncthreads();  // `next` is whole, and nobody reads `stage`
      copy_weights(stage, left_);
      multiply_steps(sums[0], kept, inputs, [&](int step) {
        if (step % 2 == 1) read_inputs(inputs, next, step - 1);
      });
      copy_inputs(stage);
      stage = next;
    }
  }

  // Eight lanes copy a line of 128 bytes, and a warp four: one of each of its strips, or four rows of x.
  GEMCUT_DEVICE int line() const { return unsigned(lane_) / 8; }
  GEMCUT_DEVICE int chunk() const { return unsigned(lane_) % 8; }

  // The warp's own strips, for its team's next stage, from which `left` inputs remain.
  GEMCUT_DEVICE void copy_weights(uint8_t* stage, int left) {
    const bool is_own = line() < strips_;
    uint8_t* to = stage_strip(stage, line()) + chunk() * kChunk;
#pragma unroll
    for (int at = 0; at < kCodeBytes; at += kLineBytes)
      copy_if<kChunk>(is_own && left > 0, to + at, codes_ + at);
    const int bytes = is_own ? schedule_.strip_bytes - kCodeBytes - chunk() * kChunk : 0;
    // Past the end of K any codes will do, but leftover bytes could make a scale NaN.
    if constexpr (std::is_same_v<Format, Fp8<T>>) {  // its record is one float
      copy_4_bytes_if(bytes > 0, to + kCodeBytes, record_, left > 0);
    } else {
      constexpr int kMost = Format::kStepsPerScale == kTileSteps ? kLineBytes : kMostRecordBytes;
#pragma unroll
      for (int at = 0; at < kMost; at += kLineBytes)
        copy_16_bytes_if(at < bytes, to + kCodeBytes + at, record_ + at, left > 0);
    }
    codes_ += unsigned(schedule_.teams * kCodeBytes);
    record_ += unsigned(schedule_.teams) / 2 * weight_.record_bytes;
  }

  // The warp's share of x for that stage, eight rows at a time, which closes the stage's group of copies.
  // What lies past the end of x becomes zero.
  GEMCUT_DEVICE void copy_inputs(uint8_t* stage) {
    const int rows = left_ > x_margin_ ? rows_ - line() : 0;
    const uint16_t* from = x_;
    int first = member_ * 8;
    auto copy_eight = [&] {
      uint8_t* to = stage + first * kLineBytes;
      copy_16_bytes(to + swizzled(line(), chunk()), from, first < rows);
      copy_16_bytes(to + swizzled(line() + 4, chunk()), from + 4 * p_.call.x_stride, first + 4 < rows);
      from += p_.x_step, first += schedule_.team_warps * 8;
    };
#pragma unroll
    for (int i = 0; i < kRows / (8 * kWarps / kFewestTeams); ++i) copy_eight();
#pragma unroll 1
    while (first < rows_) copy_eight();
    close_copy_group();
    x_ += unsigned(stride()), left_ -= stride();
  }

  // Early, because a trip to memory at the end would hold up the whole multiprocessor.
  GEMCUT_DEVICE void fetch_header() const {
    const int i = threadIdx.x, output = first_output_ + i;
    if (i >= outputs() || output >= weight_.n) return;
    header().scales[i] = output_scale<Format>(weight_, output);
    // Adding -0 changes nothing, not even the sign of a zero.
    const bool has_bias = p_.call.bias != nullptr && blockIdx.y == 0;
    header().biases[i] = has_bias ? load_as_float(p_.call.bias, p_.call.bias_type, output) : -0.f;
  }

  // This step and the next. Rows past m and strips past n hold anything, and their sums are dropped.
  GEMCUT_DEVICE void read_inputs(Inputs& inputs, const uint8_t* stage, int step) const {
    const uint8_t* from = stage + swizzled(lane_ % 8u, 2 * step + lane_ / 8u);
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r)
      load_matrices(inputs[r][step], inputs[r][step + 1], from + r * 8 * kLineBytes);
  }

  GEMCUT_DEVICE Format read_strip(uint8_t* stage, int i) const {
    const uint8_t* codes = stage_strip(stage, i);
    return Format(weight_, {{codes, codes}, codes + kCodeBytes, team_ % 2 != 0}, lane_);
  }

  GEMCUT_DEVICE void share_sums(const Sums (&sums)[kStrips], int first) const {
    float* to = partial_row(warp_, lane_ % 4 * 2) + lane_ / 4;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if (strip >= strips_) break;
#pragma unroll
      for (int r = 0; r < kRoundRows / 8; ++r) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          to[(r * 8 + i % 2) * kPartialRowFloats + strip * kStrip + i / 2 * 8] =
              sums[strip][first / 8 + r][i];
        }
      }
    }
  }

  // A warp adds up the same strips that it multiplied, two rows at a time and four outputs to a lane.
  GEMCUT_DEVICE void write_outputs(int first) const {
    const int in_warp = lane_ % 16 * 4, in_block = strips_before_ * kStrip + in_warp;
    const int output = first_output_ + in_block, n = weight_.n;
    if (in_warp >= strips_ * kStrip || output >= n) return;
    const float4 scale = *reinterpret_cast<const float4*>(header().scales + in_block);
    const float4 bias = *reinterpret_cast<const float4*>(header().biases + in_block);
#pragma unroll 1
    for (int row = team_ * 2 + lane_ / 16; row < min(kRoundRows, rows_ - first); row += schedule_.teams * 2) {
      auto part = [&](int warp) {
        return *reinterpret_cast<const float4*>(partial_row(warp, row) + in_warp);
      };
      float4 sum = part(member_);
#pragma unroll 1
      for (int warp = member_ + schedule_.team_warps; warp < kWarps; warp += schedule_.team_warps) {
        sum = sum + part(warp);
      }
      const float values[4] = {fmaf(sum.x, scale.x, bias.x), fmaf(sum.y, scale.y, bias.y),
                               fmaf(sum.z, scale.z, bias.z), fmaf(sum.w, scale.w, bias.w)};
      const int64_t token = first_row_ + first + row;
      if (p_.scratch == nullptr) {
        store_four(static_cast<T*>(p_.y) + token * n, output, n, values);
      } else {
        float* to = p_.scratch + (blockIdx.y * p_.call.m + token) * padded_outputs(weight_) + output;
        *reinterpret_cast<float4*>(to) = {values[0], values[1], values[2], values[3]};
      }
    }
  }

  GEMCUT_DEVICE uint8_t* stage_strip(uint8_t* stage, int i) const {
    return stage + kRows * kLineBytes + (strips_before_ + i) * schedule_.strip_bytes;
  }
  GEMCUT_DEVICE float* partial_row(int warp, int row) const {
    return reinterpret_cast<float*>(shared_ + kHeaderBytes) + (warp * kRoundRows + row) * kPartialRowFloats;
  }
  GEMCUT_DEVICE Header& header() const { return *reinterpret_cast<Header*>(shared_); }
  GEMCUT_DEVICE int rounds() const { return ceil_div(end_ - blockIdx.y * schedule_.columns, stride()); }
  GEMCUT_DEVICE int stride() const { return schedule_.teams * kDepth; }
  GEMCUT_DEVICE int outputs() const { return schedule_.strips * kStrip; }
  GEMCUT_DEVICE int first_column() const { return blockIdx.y * schedule_.columns + team_ * kDepth; }

  const Problem& p_;
  const gemcut_weight& weight_;
  const Schedule& schedule_;
  uint8_t* const shared_;
  const int lane_ = threadIdx.x % kWarp;
  // The last four count backwards, so that a warp with a strip more shares its scheduler with one that has
  // not. It is pinned so that the compiler knows it is uniform.
  const int warp_ = pin(threadIdx.x / kWarp ^ (threadIdx.x < 4 * kWarp ? 0 : 3));
  const int team_ = warp_ * schedule_.teams / kWarps;
  const int member_ = warp_ - team_ * schedule_.team_warps;
  const int end_ = min(weight_.k, int(blockIdx.y + 1) * schedule_.columns);  // of the block's share of K
  int64_t first_row_;
  int rows_, first_output_;
  int strips_before_;               // this warp's, in the block
  int strips_;                      // this warp's; none, or fewer, past the end of the weight
  const uint8_t *codes_, *record_;  // what this lane copies next
  const uint16_t* x_;
  int left_ = end_ - first_column();  // inputs from there to the end
  // With no more than these left, this lane's chunk lies past the end of x.
  const int x_margin_ = max(end_ - p_.call.x_columns, 0) + chunk() * 8;
};

template <typename Format, int kRows>
__global__ void __launch_bounds__(kThreads, 1) tiled_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(128) uint8_t shared[];
  Block<Format, kRows>(problem, shared).run();
}

// After a split. A thread takes four outputs of a row.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    add_up_kernel(const float4* scratch, T* y, int m, int n, int split) {
  const int quads = ceil_div(n, kStrip) * (kStrip / 4), quad = blockIdx.y * kThreads + threadIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (4 * quad >= n) return;
  const float4* from = scratch + int64_t(blockIdx.x) * quads + quad;
  float4 parts[kMaxSplit];
#pragma unroll
  for (int i = 0; i < kMaxSplit; ++i)
    parts[i] = i < split ? from[int64_t(i) * m * quads] : float4{-0.f, -0.f, -0.f, -0.f};
  float4 sum = parts[0];
#pragma unroll
  for (int i = 1; i < kMaxSplit; ++i) sum = sum + parts[i];
  store_four(y + int64_t(blockIdx.x) * n, 4 * quad, n, {sum.x, sum.y, sum.z, sum.w});
}

int add_up(const Launcher& launcher, const Problem& p) {
  const int m = p.call.m, n = p.call.weight.n;
  return with_type(p.call.type, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    return launcher.run<add_up_kernel<T>>(dim3(m, ceil_div(n, 4 * kThreads)), kThreads, 0, 1,
                                          reinterpret_cast<const float4*>(p.scratch), static_cast<T*>(p.y), m,
                                          n, p.schedule.split);
  });
}

template <typename Format>
int run(const Launcher& launcher, const Problem& problem) {
  const Schedule& schedule = problem.schedule;
  const dim3 grid(schedule.patches(), schedule.split);
  const int bytes = schedule.shared_bytes();
  return schedule.rows == 32 ? launcher.run<tiled_kernel<Format, 32>>(grid, kThreads, bytes, 1, problem)
                             : launcher.run<tiled_kernel<Format, 64>>(grid, kThreads, bytes, 1, problem);
}

int launch(const Launcher& launcher, const Problem& problem) {
  const gemcut_matmul& call = problem.call;
  return with_format(call.weight, call.type, [&](auto tag) {
    using Format = typename decltype(tag)::Type;
    using T = typename Format::Value;
    constexpr int kGroup = 16 * Format::kStepsPerScale;
    if constexpr (std::is_same_v<Format, Int4<T, kGroup>>) {
      if (rounds_scales(call)) return run<RoundedInt4<T, kGroup>>(launcher, problem);
    }
    return run<Format>(launcher, problem);
  });
}

#endif  // GEMCUT_NO_WARP_BF16_MMA

bool is_valid(const gemcut_matmul& call, const void* x, const void* y) {
  return is_valid_input(call, x) && uintptr_t(y) % 8 == 0 && call.m >= 0 && call.m <= INT32_MAX &&
         call.weight.record_bytes <= kMostRecordBytes && !has_fusion(call);
}

}  // namespace
}  // namespace gemcut::tiled

using namespace gemcut;
using namespace gemcut::tiled;

int gemcut_tiled_split(const gemcut_matmul* call, const void* x, float* scratch, void* y, void* stream) {
  if (!is_valid(*call, x, y) || uintptr_t(scratch) % 16 != 0) return GEMCUT_BAD_ARGUMENT;
  if (call->m == 0) return 0;
  const Launcher launcher({stream, call->device, call->overlap});
  if (launcher.status() != 0) return launcher.status();
#ifndef GEMCUT_NO_WARP_BF16_MMA
  if (launcher.device().code >= 80) {
    const gemcut_tiling t =
        call->tiling.tokens ? call->tiling : choose_tiling(*call, launcher.device(), false);
    if (!is_compiled(t, *call) || (t.split > 1) != (scratch != nullptr)) return GEMCUT_BAD_ARGUMENT;
    const Schedule schedule(*call, t, launcher.device());
    if (!schedule.fits(call->weight) || schedule.patches() > INT32_MAX) return GEMCUT_BAD_ARGUMENT;
    const Problem problem{*call, schedule, static_cast<const uint16_t*>(x),
                          y,     scratch,  schedule.team_warps * 8 * call->x_stride};
    const int status = launch(launcher, problem);
    return status != 0 || t.split == 1 ? status : add_up(launcher, problem);
  }
#endif
  return GEMCUT_UNSUPPORTED_DEVICE;
}

int gemcut_tiled(const gemcut_matmul* call, const void* x, void* y, void* stream) {
  return gemcut_tiled_split(call, x, nullptr, y, stream);
}

int gemcut_tiled_tiling(const gemcut_matmul* call, gemcut_tiling* tiling) {
  if (call->m < 1 || !is_known_format(call->weight.format)) return GEMCUT_BAD_ARGUMENT;
  const Launcher launcher({nullptr, call->device, 0});
  if (launcher.status() != 0) return launcher.status();
  *tiling = choose_tiling(*call, launcher.device(), true);
  return tiling->tokens != 0 ? 0 : GEMCUT_UNSUPPORTED_DEVICE;
}
