// The decode kernel: y = x W^T + bias for up to 16 rows of x, at the speed at which W can be read.
//
// Weights are the 16-row operand of mma.m16n8k16 and tokens the 8-column one, so eight tokens cost what
// one does. There is one block to a multiprocessor. It owns a run of strips, and takes them in passes of
// up to 8; within a pass it walks along K in spans of 4 tiles.
//
//                 span 0          span 1
//              +--+--+--+--+   +--+--+--+--+       A slot of the weight ring: two strips of one span.
//     strip 0  |w0|w1|w2|w3|   |w0|w1|w2|w3|       A stage of the x ring: every row of one span.
//     strip 1  |w4|w5|w6|w7|   |w4|w5|w6|w7|
//              +--+--+--+--+   +--+--+--+--+
//     strip 2  |w0|w1|w2|w3|    ...
//
//   math warps w0-w7   keep their tile of x in registers for a span, unpack weights and multiply
//   the x warp         waits for the previous kernel, then fills the x ring
//   the weight warp    fills the weight ring and never waits for the previous kernel
//
// A block takes half of its multiprocessor, so the next layer's block starts beside it and fills its own
// ring: memory stays busy through the gap between two kernels, which is as long as a small layer.
//
// Each block reads all of x once a pass, which for a narrow layer and many rows is more than its weights.
// Then a cluster of blocks splits K instead, and adds up through distributed shared memory.
// Every sum has a fixed order. Needs sm_80; overlap and clusters need sm_90.
#include "decode_schedule.cuh"
#include "formats/all.cuh"

namespace gemcut::decode {
namespace {

constexpr int kInputWarp = kMathWarps;
constexpr int kWeightWarp = kMathWarps + 1;
constexpr int kThreads = (kMathWarps + 2) * kWarp;

struct Problem {
  gemcut_weight weight;
  gemcut_schedule schedule;
  Memory memory;
  const uint16_t* x;
  const void* bias;
  uint16_t* y;
  int64_t x_stride;
  int x_columns, bias_type, m;
};

#if __CUDA_ARCH__ >= 800

constexpr int kPassThreads = (kMathWarps + 1) * kWarp;  // all but the weight warp, which runs ahead
constexpr int kWarpStrips = kPassStrips / kWarpsAlongN;

struct Header {
  float4 output_scales[kWarp], biases[kWarp];  // of the pass's outputs
  Barrier slot_full[kMaxSlots], slot_free[kMaxSlots];
  Barrier stage_full[kMaxStages], stage_free[kMaxStages];
  Barrier inbox_full;
};
static_assert(sizeof(Header) <= kHeaderBytes, "the header outgrew its place");
static_assert(kPassOutputs == 4 * kWarp, "a warp finishes a row of a pass, four outputs to a lane");

// A place in a ring, and the parity of the lap.
struct Cursor {
  int index = 0;
  uint32_t lap = 0;

  GEMCUT_DEVICE void advance(int size) {
    if (++index == size) index = 0, lap ^= 1;
  }
};

template <typename Format, int kRowTiles>
class Block {
  using T = typename Format::Value;
  using Inputs = uint2[kRowTiles][kTileSteps];  // B operands of one tile
  using Sums = float[kRowTiles][4];
  static constexpr int kSpanBytes = kWarpsAlongK * Format::kTileBytes;

 public:
  GEMCUT_DEVICE Block(const Problem& problem, uint8_t* shared)
      : p_(problem), shared_(shared), header_(*reinterpret_cast<Header*>(shared)) {
    const unsigned strips = ceil_div(p_.weight.n, kStrip), spans = ceil_div(p_.weight.k, kSpan);
    first_strip_ = strips * blockIdx.y / gridDim.y;
    end_strip_ = strips * (blockIdx.y + 1) / gridDim.y;
    first_span_ = spans * rank() / split();
    end_span_ = spans * (rank() + 1) / split();
  }

  GEMCUT_DEVICE void init_barriers() {
    const int i = threadIdx.x;
    if (i < kMaxSlots) header_.slot_full[i].init(StreamingCopy::kLanes), header_.slot_free[i].init(kMathWarps);
    if (i < kMaxStages) header_.stage_full[i].init(kWarp), header_.stage_free[i].init(kMathWarps);
#if __CUDA_ARCH__ >= 900
    if (i == 0) {
      const int own_rows = ceil_div(p_.m - rank(), split());
      header_.inbox_full.init(1);
      header_.inbox_full.arrive_and_expect((split() - 1) * own_rows * kPassOutputs * sizeof(float));
    }
    publish_barriers();
#endif
    __syncthreads();
#if __CUDA_ARCH__ >= 900
    if (split() > 1) cluster_arrive(), cluster_wait();  // nothing is sent to a block that has not got here
#endif
  }

  GEMCUT_DEVICE void load_weights() {
    if (lane_ >= StreamingCopy::kLanes) return;
    const gemcut_weight& weight = p_.weight;
    const int strip_bytes = weight.k * (Format::kTileBytes / kTile);
    Cursor slot, oldest;
    int issued = 0;
    for (int pass = first_strip_; pass < end_strip_; pass += kPassStrips) {
      const int end = min(pass + kPassStrips, end_strip_);
#pragma unroll 1
      for (int span = first_span_; span < end_span_; ++span) {
        const int codes_at = span * kSpanBytes, scales_at = span * kWarpsAlongK * weight.record_bytes;
        const int code_bytes = min(kSpanBytes, strip_bytes - codes_at);
        int scale_bytes = weight.strip_scale_bytes - scales_at;
        if (weight.record_bytes != 0) scale_bytes = min(scale_bytes, kWarpsAlongK * weight.record_bytes);
#pragma unroll 1
        for (int first = pass; first < end; first += kWarpsAlongN) {
          if (issued++ >= p_.schedule.in_flight && p_.schedule.in_flight < p_.schedule.slots) {
            header_.slot_full[oldest.index].wait(oldest.lap);
            oldest.advance(p_.schedule.slots);
          }
          header_.slot_free[slot.index].wait(slot.lap ^ 1);
          StreamingCopy copy(header_.slot_full[slot.index]);
#pragma unroll
          for (int i = 0; i < kWarpsAlongN; ++i) {
            const int64_t strip = first + i;
            if (strip >= end) break;
            uint8_t* to = slot_strip(slot.index, i);
            copy.add(to, weight.codes + strip * strip_bytes + codes_at, code_bytes);
            copy.add(to + kSpanBytes, weight.scales + strip * weight.strip_scale_bytes + scales_at, scale_bytes);
          }
          copy.commit();
          slot.advance(p_.schedule.slots);
        }
      }
    }
    wait_for_copies();
  }

  GEMCUT_DEVICE void load_inputs() {
    Cursor stage;
    for (int pass = first_strip_; pass < end_strip_; pass += kPassStrips) {
      // Fetched now, so that the end of the pass does not wait for memory.
      const int output = pass * kStrip + lane_ * 4;
      auto scale = [&](int i) { return output_scale<Format>(p_.weight, output + i); };
      const float4 scales = {scale(0), scale(1), scale(2), scale(3)};
      wait_for_previous_kernel();

#pragma unroll 1
      for (int span = first_span_; span < end_span_; ++span) {
        header_.stage_free[stage.index].wait(stage.lap ^ 1);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int offset = (half * kWarp + lane_) * 8, column = span * kSpan + offset;
          const bool present = column < p_.x_columns;
          const uint16_t* from = p_.x + (present ? column : 0);
          uint8_t* to = stage_rows(stage.index) + offset * sizeof(T);
#pragma unroll 4
          for (int row = 0; row < p_.m; ++row) {
            copy_16_bytes(to + row * kStageRowBytes, from + row * p_.x_stride, present);
          }
        }
        header_.stage_full[stage.index].arrive_after_copies();
        stage.advance(p_.schedule.stages);
      }

      // Adding -0 changes nothing, not even a zero's sign.
      auto bias = [&](int i) {
        return p_.bias != nullptr && output + i < p_.weight.n ? load_as_float(p_.bias, p_.bias_type, output + i) : -0.f;
      };
      header_.biases[lane_] = {bias(0), bias(1), bias(2), bias(3)};
      header_.output_scales[lane_] = scales;
      wait_for_copies();
      for (int i = 0; i < 3; ++i) sync_first(kPassThreads);  // those of finish_pass
    }
    wait_for_previous_kernel();  // even a block with no strips, or the next kernel could overtake that one
  }

  GEMCUT_DEVICE void multiply() {
    uint8_t* strip = slot_strip(0, warp_n());
    const uint8_t* codes = pin_shared(strip + warp_k() * Format::kTileBytes);
    const uint8_t* record = pin_shared(strip + kSpanBytes + warp_k() * p_.weight.record_bytes);
    Cursor slot, stage;
    for (int pass = first_strip_; pass < end_strip_; pass += kPassStrips) {
      const int strips = min(kPassStrips, end_strip_ - pass);
      Sums sums[kWarpStrips] = {};
#pragma unroll 1
      for (int span = first_span_; span < end_span_; ++span) {
        Inputs inputs;
        header_.stage_full[stage.index].wait(stage.lap);
        read_inputs(inputs, stage.index);
        release(header_.stage_free[stage.index]);
        stage.advance(p_.schedule.stages);

        const int own_strips = span * kSpan + warp_k() * kTile < p_.weight.k ? strips - warp_n() : 0;
#pragma unroll
        for (int i = 0; i < kWarpStrips; ++i) {
          if (i * kWarpsAlongN >= strips) break;
          header_.slot_full[slot.index].wait(slot.lap);
          if (i * kWarpsAlongN < own_strips) {
            const int at = slot.index * p_.memory.slot_bytes;
            const Tile tile{{codes + at, codes + at + Format::kTileBytes / 2}, record + at};
            multiply_tile(sums[i], Format(p_.weight, tile, lane_), inputs);
          }
          release(header_.slot_free[slot.index]);
          slot.advance(p_.schedule.slots);
        }
      }
      finish_pass(sums, pass, strips);
    }
  }

  const int warp_ = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);  // so the compiler knows it is uniform

 private:
  GEMCUT_DEVICE void read_inputs(Inputs& inputs, int stage) const {
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      const int row = min(r * 8 + lane_ % 8, p_.m - 1);  // rows past m repeat the last, and are dropped
      const uint8_t* from = stage_rows(stage) + row * kStageRowBytes + (warp_k() * kTile + lane_ / 8 * 8) * sizeof(T);
#pragma unroll
      for (int step = 0; step < kTileSteps; step += 2) {
        load_matrices(inputs[r][step], inputs[r][step + 1], from + step * 16 * sizeof(T));
      }
    }
  }

  static GEMCUT_DEVICE void multiply_tile(Sums& sums, const Format& tile, const Inputs& inputs) {
    auto add_steps = [&](Sums& to, int first, int count) {
#pragma unroll
      for (int step = first; step < first + count; ++step) {
        const uint4 fragment = tile.fragment(step);
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) mma<T>(to[r], fragment, inputs[r][step]);
      }
    };
    if constexpr (Format::kStepsPerScale == 0) {
      add_steps(sums, 0, kTileSteps);
    } else {
#pragma unroll
      for (int group = 0; group < kTileSteps / Format::kStepsPerScale; ++group) {
        const float2 scales = tile.scales(group);
        Sums unscaled = {};
        add_steps(unscaled, group * Format::kStepsPerScale, Format::kStepsPerScale);
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[r][i] += unscaled[r][i] * (i < 2 ? scales.x : scales.y);
        }
      }
    }
  }

  // Adds up the warps along K, then the blocks of the cluster, and writes the pass's outputs.
  GEMCUT_DEVICE void finish_pass(const Sums (&sums)[kWarpStrips], int pass, int strips) {
    sync_first(kPassThreads);  // everyone is done with x, whose place the partial sums take
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const int row = r * 8 + lane_ % 4 * 2 + e;
        if (row >= p_.m) continue;
        float* to = partial_row(warp_k(), row) + warp_n() * kStrip + lane_ / 4;
#pragma unroll
        for (int i = 0; i < kWarpStrips; ++i) {
          to[i * kWarpsAlongN * kStrip] = sums[i][r][e];
          to[i * kWarpsAlongN * kStrip + 8] = sums[i][r][e + 2];
        }
      }
    }
    sync_first(kPassThreads);

#pragma unroll 1
    for (int row = warp_; row < p_.m; row += kMathWarps) {
      float4 total = reinterpret_cast<const float4*>(partial_row(0, row))[lane_];
#pragma unroll
      for (int i = 1; i < kWarpsAlongK; ++i) add(total, reinterpret_cast<const float4*>(partial_row(i, row))[lane_]);
      if (add_across_cluster(total, row) && lane_ * 4 < strips * kStrip) {
        write_outputs(total, row, pass * kStrip + lane_ * 4);
      }
    }
    sync_first(kPassThreads);  // the x warp may fill that place again
  }

  // Block row % split owns a row; the others send it their sums. Returns whether this block is the owner.
  GEMCUT_DEVICE bool add_across_cluster(float4& total, int row) {
#if __CUDA_ARCH__ >= 900
    if (split() == 1) return true;
    const int owner = row & (split() - 1), others = split() - 1;
    float4* inbox = reinterpret_cast<float4*>(shared_ + p_.memory.inbox) + (row >> (split() / 2)) * others * kWarp + lane_;
    if (owner != rank()) {
      send(owner, inbox + (rank() - (rank() > owner)) * kWarp, total, header_.inbox_full);
      return false;
    }
    header_.inbox_full.wait(0);
#pragma unroll 1
    for (int i = 0; i < others; ++i) add(total, inbox[i * kWarp]);
#endif
    return true;
  }

  GEMCUT_DEVICE void write_outputs(const float4& total, int row, int output) const {
    const float4 scale = header_.output_scales[lane_], bias = header_.biases[lane_];
    const uint2 values = {Pair<T>::round(total.x * scale.x + bias.x, total.y * scale.y + bias.y),
                          Pair<T>::round(total.z * scale.z + bias.z, total.w * scale.w + bias.w)};
    const int n = p_.weight.n;
    uint16_t* to = p_.y + int64_t(row) * n + output;
    if (n % 4 == 0) {
      if (output < n) *reinterpret_cast<uint2*>(to) = values;
    } else {
      for (int i = 0; i < 4 && output + i < n; ++i) to[i] = (i < 2 ? values.x : values.y) >> i % 2 * 16;
    }
  }

  static GEMCUT_DEVICE void add(float4& a, const float4& b) { a = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

  GEMCUT_DEVICE void release(Barrier& barrier) const {
    __syncwarp();
    if (lane_ == 0) barrier.arrive();
  }

  GEMCUT_DEVICE uint8_t* slot_strip(int slot, int i) const {
    return shared_ + p_.memory.ring + slot * p_.memory.slot_bytes + i * (p_.memory.slot_bytes / kWarpsAlongN);
  }
  GEMCUT_DEVICE uint8_t* stage_rows(int stage) const { return shared_ + kHeaderBytes + stage * p_.memory.stage_bytes; }
  GEMCUT_DEVICE float* partial_row(int warp_k, int row) const {
    return reinterpret_cast<float*>(shared_ + kHeaderBytes + (warp_k * p_.m + row) * kPartialRowBytes);
  }
  GEMCUT_DEVICE int warp_n() const { return unsigned(warp_) / kWarpsAlongK; }
  GEMCUT_DEVICE int warp_k() const { return unsigned(warp_) % kWarpsAlongK; }
  static GEMCUT_DEVICE int rank() { return blockIdx.x; }
  static GEMCUT_DEVICE int split() { return gridDim.x; }

  const Problem& p_;
  uint8_t* const shared_;
  Header& header_;
  const int lane_ = threadIdx.x % kWarp;
  int first_strip_, end_strip_, first_span_, end_span_;
};

#endif  // Ampere and later

template <typename Format, int kRowTiles>
__global__ void __launch_bounds__(kThreads, 2) decode_kernel(const __grid_constant__ Problem problem) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) uint8_t shared[];
  if (!problem.schedule.late) let_next_kernel_start();
  Block<Format, kRowTiles> block(problem, pin_shared(shared));
  block.init_barriers();
  if (block.warp_ == kWeightWarp) {
    block.load_weights();
  } else if (block.warp_ == kInputWarp) {
    block.load_inputs();
  } else {
    if (problem.schedule.late) wait_for_previous_kernel(), let_next_kernel_start();
    block.multiply();
  }
#endif
}

}  // namespace
}  // namespace gemcut::decode

using namespace gemcut;
using namespace gemcut::decode;

int gemcut_decode_schedule(const gemcut_weight* weight, int m, int multiprocessors, int shared_bytes,
                           int clusters, gemcut_schedule* schedule) {
  if (m < 1 || m > kMaxRows) return GEMCUT_BAD_ARGUMENT;
  *schedule = choose_schedule(*weight, m, multiprocessors, shared_bytes, clusters);
  const bool fits = Memory(*weight, m, *schedule).total <= shared_bytes;
  return is_valid(*schedule, *weight, clusters) && fits ? 0 : GEMCUT_UNSUPPORTED_DEVICE;
}

int gemcut_decode(gemcut_queue queue, const gemcut_weight* weight, int type, const void* x, int64_t x_stride,
                  int x_columns, const void* bias, int bias_type, void* y, int64_t m,
                  const gemcut_schedule* pinned) {
  if (uintptr_t(x) % 16 != 0 || (m > 1 && x_stride % 8 != 0) || x_columns % 8 != 0 || x_columns > weight->k) {
    return GEMCUT_BAD_ARGUMENT;
  }
  const Launcher launcher(queue);
  if (launcher.status() != 0) return launcher.status();
  const Device& device = launcher.device();
  if (device.code < 80) return GEMCUT_UNSUPPORTED_DEVICE;
  const bool clusters = device.code >= 90;

  for (int64_t first = 0; first < m; first += kMaxRows) {
    const int rows = std::min<int64_t>(kMaxRows, m - first);
    const gemcut_schedule schedule =
        pinned ? *pinned : choose_schedule(*weight, rows, device.multiprocessors, device.shared_bytes, clusters);
    if (!is_valid(schedule, *weight, clusters)) return GEMCUT_BAD_ARGUMENT;
    const Problem problem{*weight,
                          schedule,
                          Memory(*weight, rows, schedule),
                          static_cast<const uint16_t*>(x) + first * x_stride,
                          bias,
                          static_cast<uint16_t*>(y) + first * weight->n,
                          x_stride,
                          x_columns,
                          bias_type,
                          rows};
    const int status = with_format(*weight, type, [&](auto tag) {
      using Format = typename decltype(tag)::Type;
      const dim3 grid(schedule.split, schedule.clusters);
      const int bytes = problem.memory.total;
      return rows <= 8 ? launcher.run<decode_kernel<Format, 1>>(grid, kThreads, bytes, schedule.split, problem)
                       : launcher.run<decode_kernel<Format, 2>>(grid, kThreads, bytes, schedule.split, problem);
    });
    if (status != 0) return status;
  }
  return 0;
}
