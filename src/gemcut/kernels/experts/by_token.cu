// Experts for a few tokens, with no sorting. A block makes one strip of outputs:
//
//   up     of one pair, from two streams of weights: the gate's strip and up's
//   down   of one token, from a stream for each of its choices, so that their sum needs no launch of its own
//
// A warp takes a part of one stream's K, through a ring of its own that holds both weights and x. So warps
// meet only once, at the end, and each has as many tiles on their way as its ring is deep. The token is all
// eight columns of the mma. Every sum has a fixed order.
#include <algorithm>

#include "projection.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

namespace gemcut::experts {
namespace {

constexpr int kUsualWarps = 8;
constexpr int kMostWarps = GEMCUT_MOST_CHOICES_BY_TOKEN;
constexpr int kMaxStages = 6;
constexpr int kPartialBytes = kMostWarps * kStrip * sizeof(float);

struct Schedule {
  int streams, parts, stages, stage_bytes;

  Schedule(const Projection& p, const Device& device)
      : streams(p.is_down ? p.call.top_k : 1 + p.is_gated),
        parts(std::clamp(kUsualWarps / streams, 1, p.tiles())),
        stage_bytes(p.strip_bytes + kTileRowBytes) {
    // A third of a multiprocessor, so that other blocks' loads cover this one's start and end.
    const int room = (device.shared_bytes / 3 - 1024 - kPartialBytes) / (warps() * stage_bytes);
    stages = std::clamp(std::min(ceil_div(p.tiles(), parts), room), 2, kMaxStages);
  }

  __host__ __device__ int warps() const { return streams * parts; }
  int shared_bytes() const { return kPartialBytes + warps() * stages * stage_bytes; }
};

// A warp's sums for its part of a stream: those of output lane / 4, and of the one 8 after it.
template <typename Format>
GEMCUT_DEVICE float2 multiply_part(const Projection& p, const Schedule& s, const Strip<Format>& strip,
                                   const uint16_t* x, int part, uint8_t* ring) {
  const int lane = threadIdx.x % kWarp;
  const int first = p.tiles() * part / s.parts, end = p.tiles() * (part + 1) / s.parts;
  auto copy_x = [&](uint8_t* stage, int tile) {
    const int column = tile * kTile + lane * 8;
    if (tile < end && lane < kTileRowBytes / kChunk)
      copy_16_bytes(stage + p.strip_bytes + lane * kChunk, x + column, column < p.columns);
    close_copy_group();
  };

  // The up launch knows x already, and its first tile should not wait for all the others.
#pragma unroll 1
  for (int i = 0; i < s.stages; ++i) {
    if (first + i < end) strip.copy(ring + i * s.stage_bytes, first + i);
    if (!p.is_down) copy_x(ring + i * s.stage_bytes, first + i);
  }
  if (p.is_down) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < s.stages; ++i) copy_x(ring + i * s.stage_bytes, first + i);
  }
  let_next_kernel_start();

  float sums[1][4] = {};
  Cursor cursor;
#pragma unroll 1
  for (int tile = first; tile < end; ++tile, cursor.advance(s.stages)) {
    uint8_t* stage = ring + cursor.index * s.stage_bytes;
    wait_for_copy_groups<kMaxStages - 1>(s.stages - 1);
    __syncwarp();
    uint2 inputs[1][kTileSteps];
#pragma unroll
    for (int step = 0; step < kTileSteps; step += 2)
      load_matrices(inputs[0][step], inputs[0][step + 1],
                    stage + p.strip_bytes + (2 * step + lane / 8) * kChunk);
    multiply_steps(sums, strip.read(stage, tile), inputs);
    __syncwarp();
    if (tile + s.stages < end) strip.copy(stage, tile + s.stages);
    copy_x(stage, tile + s.stages);
  }
  return {sums[0][0], sums[0][2]};
}

template <typename Format>
__global__ void __launch_bounds__(kMostWarps* kWarp, 2)
    by_token_kernel(const __grid_constant__ Projection p, const __grid_constant__ Schedule s) {
  using T = typename Format::Value;
  extern __shared__ __align__(128) uint8_t shared[];
  const gemcut_experts& call = p.call;
  const int warp = pin(threadIdx.x / kWarp), lane = threadIdx.x % kWarp;
  const int stream = warp / s.parts, part = warp % s.parts;
  const int row = blockIdx.x / strips(p.stack(0)), strip_index = blockIdx.x % strips(p.stack(0));
  const int pair = p.is_down ? row * call.top_k + stream : row;

  if (!p.is_down) wait_for_previous_kernel();
  float2 values = {};
  if (const int expert = expert_of(call, pair); expert != kNone) {
    const Strip<Format> strip(p, stream, expert, strip_index);
    const uint16_t* x = p.x + int64_t(p.is_down ? pair : pair / call.top_k) * p.columns;
    uint8_t* ring = shared + kPartialBytes + warp * s.stages * s.stage_bytes;
    const PendingFloat routing(call.routing, call.routing_type, pair);
    const float2 sums = multiply_part(p, s, strip, x, part, ring);
    Affine top = strip.affine(0), bottom = strip.affine(1);
    if (part != 0) top.bias = bottom.bias = 0;
    values = {top(sums.x), bottom(sums.y)};
    if (p.is_down) {
      const float share = routing.value(call.routing_type);
      values.x *= share, values.y *= share;
    }
  } else {
    wait_for_previous_kernel();
  }

  auto partials = reinterpret_cast<float (*)[kStrip]>(shared);
  if (lane % 4 == 0) partials[warp][lane / 4] = values.x, partials[warp][lane / 4 + 8] = values.y;
  __syncthreads();
  if (threadIdx.x >= kStrip) return;
  auto total = [&](int first, int end) {
    float sum = 0;
#pragma unroll 4
    for (int i = first; i < end; ++i) sum += partials[i][lane];
    return sum;
  };
  const int output = strip_index * kStrip + lane;
  if (p.is_down) {
    const int hidden = call.down.weight.n;
    if (output < hidden) static_cast<T*>(call.y)[int64_t(row) * hidden + output] = T(total(0, s.warps()));
  } else {
    const float inner = activate(p, total(0, s.parts), total(s.parts, s.warps()));
    static_cast<T*>(call.inner)[int64_t(blockIdx.x) * kStrip + lane] = T(inner);
  }
}

}  // namespace
}  // namespace gemcut::experts

int gemcut_experts_by_token(gemcut_queue queue, const gemcut_experts* call) {
  using namespace gemcut;
  using namespace gemcut::experts;
  if (!is_valid(*call) || call->top_k > kMostWarps) return GEMCUT_BAD_ARGUMENT;
  return launch_both(queue, *call, [](const Launcher& launcher, const Projection& p) {
    const Schedule schedule(p, launcher.device());
    const int blocks = p.call.tokens * (p.is_down ? 1 : p.call.top_k) * strips(p.stack(0));
    return p.with_its_format([&](auto tag) {
      return launcher.run<by_token_kernel<typename decltype(tag)::Type>>(
          blocks, schedule.warps() * kWarp, schedule.shared_bytes(), 1, p, schedule);
    });
  });
}

#else

int gemcut_experts_by_token(gemcut_queue, const gemcut_experts*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
