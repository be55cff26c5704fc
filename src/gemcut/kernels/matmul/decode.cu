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
// Programmatic dependent launch: a block takes half of its SM, and when it has nearly asked for its last
// weights, the next layer's block starts in the other half and fills its own ring. So memory stays busy
// through the gap between two kernels, which is as long as a small layer.
//
// Split-K: each block reads all of x once a pass, which for a narrow layer and many rows is more than its
// weights. Then a cluster of two blocks shares K instead, and adds up through distributed shared memory.
// Every sum has a fixed order. Needs sm_80; overlap and clusters need sm_90.
#include "../formats/all.cuh"
#include "decode_schedule.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

#include "decode_epilogue.cuh"
#include "multiply.cuh"

namespace gemcut::decode {
namespace {

constexpr int kFirstInputWarp = kMathWarps;
constexpr int kMostScaleBytes = kWarpsAlongK * 384;  // of a strip's span

// Warps for x, and as many for the weights. Without bulk copies one warp cannot ask for weights as fast as
// memory gives them, and without clusters a narrow layer reads twice as much x.
__host__ __device__ constexpr int loaders(int architecture) { return architecture >= 90 ? 1 : 2; }
__host__ __device__ constexpr int threads(int architecture) {
  return (kMathWarps + 2 * loaders(architecture)) * kWarp;
}
#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
constexpr int kArchitecture = 0;
#endif
constexpr int kLoaders = loaders(kArchitecture);
constexpr int kFirstWeightWarp = kFirstInputWarp + kLoaders;

struct Problem {
  gemcut_matmul call;  // of at most 16 rows, with its schedule filled in
  Memory memory;
  int fewest_strips;  // of any block
  const uint16_t* x;
  uint16_t* y;
};

constexpr int kMathThreads = kMathWarps * kWarp;
constexpr int kPassThreads = kMathThreads + kLoaders * kWarp;  // all but the weight warps, which run ahead
constexpr int kWarpStrips = kPassStrips / kWarpsAlongN;

struct Header {
  EpilogueInputs epilogue;
  Barrier slot_full[kMaxSlots], slot_free[kMaxSlots];
  Barrier stage_full[kMaxStages], stage_free[kMaxStages];
  Barrier inbox_full, table_full;
};
static_assert(sizeof(Header) <= kHeaderBytes, "the header outgrew its place");

template <typename Stored, int kRowTiles>
class Block {
  using Format = typename WithTable<Stored>::Type;
  using Table = typename WithTable<Stored>::Table;
  using T = typename Format::Value;
  using Inputs = uint2[kRowTiles][kTileSteps];  // B operands of one tile
  using Sums = float[kRowTiles][4];
  static constexpr bool kHasTable = !std::is_void_v<Table>;
  static constexpr int kSpanBytes = kWarpsAlongK * Format::kTileBytes;
  // Slots that a warp waits for at once. With only two warps to a scheduler, its tiles must hide each
  // other's latencies. 8-bit formats have twice the time for a tile, and half the slots. Loads from a
  // table need the registers that 16 rows of x take.
  static constexpr int kRound = Format::kTileBytes > 1024 || (kHasTable && kRowTiles == 2) ? 1 : 2;

 public:
  GEMCUT_DEVICE Block(const Problem& problem, uint8_t* shared)
      : p_(problem),
        weight_(problem.call.weight),
        schedule_(problem.call.schedule),
        m_(problem.call.m),
        shared_(shared),
        header_(*reinterpret_cast<Header*>(shared)),
        epilogue_(problem.call, header_.epilogue, shared + problem.memory.residuals) {
    const int paired = p_.call.fusion.gated;  // a gate's strip stays with its up's
    const unsigned units = ceil_div(weight_.n, kStrip) >> paired, spans = ceil_div(weight_.k, kSpan);
    first_strip_ = units * blockIdx.y / gridDim.y << paired;
    end_strip_ = units * (blockIdx.y + 1) / gridDim.y << paired;
    first_span_ = spans * rank() >> is_split();
    end_span_ = spans * (rank() + 1) >> is_split();
  }

  GEMCUT_DEVICE void run() {
    init_barriers();
    if (warp_ >= kFirstWeightWarp) {
      if (StreamingCopy::takes_part()) load_weights();
    } else if (warp_ >= kFirstInputWarp) {
      load_inputs();
    } else {
      multiply();
    }
  }

 private:
  GEMCUT_DEVICE void init_barriers() {
    const int i = threadIdx.x;
    if (i == 1 * kWarp) init_all(header_.slot_full, StreamingCopy::kLanes);
    if (i == 2 * kWarp) init_all(header_.slot_free, kMathThreads);
    if (i == 3 * kWarp)
      init_all(header_.stage_full, kLoaders * kWarp), init_all(header_.stage_free, kMathThreads);
    if (kHasTable && i == 4 * kWarp) header_.table_full.init(kMathThreads);
#if __CUDA_ARCH__ >= 900
    if (i == 0 && is_split()) {
      const int own_rows = m_ / 2 + (m_ % 2 != 0 && owner(m_ - 1) == rank());
      header_.inbox_full.init(1);
      header_.inbox_full.arrive_and_expect(own_rows * kPassOutputs * sizeof(float));
    }
#endif
    publish_barriers();
    __syncthreads();
    if (is_split()) {  // nothing may be sent to a block whose barriers are not ready
      cluster_arrive();
      cluster_wait();
    }
  }

  GEMCUT_DEVICE void load_weights() {
    const int strip_bytes = weight_.k * (Format::kTileBytes / kTile);
    const int span_scale_bytes = kWarpsAlongK * weight_.record_bytes;
    // By the shortest run: a multiprocessor that had fallen empty would get two of the next kernel's blocks.
    const int slots = ceil_div(p_.fewest_strips, kWarpsAlongN) * (end_span_ - first_span_);
    const int hand_over = max(slots - schedule_.lead, 0);
    int issued = 0;
    StreamingCopy copy;
    Cursor slot, oldest;
    for (int pass = first_strip_; pass < end_strip_; pass += kPassStrips) {
      const int strips = min(kPassStrips, end_strip_ - pass);
      const int64_t first = stored_strip(p_.call, pass);
      const int to_neighbour = stored_strip(p_.call, 1), to_next_slot = stored_strip(p_.call, 2);
#pragma unroll 1
      for (int span = first_span_; span < end_span_; ++span) {
        const uint8_t* codes = weight_.codes + first * strip_bytes + span * kSpanBytes;
        const uint8_t* scales = weight_.scales + first * weight_.strip_scale_bytes + span * span_scale_bytes;
        const int code_bytes = min(kSpanBytes, strip_bytes - span * kSpanBytes);
        int scale_bytes = weight_.strip_scale_bytes - span * span_scale_bytes;
        if (span_scale_bytes != 0) scale_bytes = min(scale_bytes, span_scale_bytes);
#pragma unroll 1
        for (int left = strips; left > 0; left -= kWarpsAlongN) {
          // Only bulk copies need pacing, and only their GPUs have programmatic dependent launch.
          if constexpr (kLoaders == 1) {
            if (issued == hand_over) let_next_kernel_start();
            if (issued >= schedule_.in_flight) {
              header_.slot_full[oldest.index].wait(oldest.lap);
              oldest.advance(schedule_.slots);
            }
          }
          if (kLoaders == 1 || issued % kLoaders == warp_ - kFirstWeightWarp) {
            header_.slot_free[slot.index].wait(slot.lap ^ 1);
            if (issued >= schedule_.slots) copy.follow_loads();
            Barrier& full = header_.slot_full[slot.index];
            auto add_strip = [&](int i, int64_t distance) {
              uint8_t* to = slot_strip(slot.index, i);
              copy.add<kSpanBytes>(to, codes + distance * strip_bytes, code_bytes, full);
              copy.add<kMostScaleBytes>(to + kSpanBytes, scales + distance * weight_.strip_scale_bytes,
                                        scale_bytes, full);
            };
            add_strip(0, 0);
            if (left > 1) add_strip(1, to_neighbour);
            copy.commit(full);
          }
          codes += to_next_slot * strip_bytes, scales += to_next_slot * weight_.strip_scale_bytes;
          ++issued, slot.advance(schedule_.slots);
        }
      }
    }
    if (issued == hand_over) let_next_kernel_start();
    copy.finish();
  }

  // Not by bulk copies: those would queue behind the weights.
  GEMCUT_DEVICE void load_inputs() {
    constexpr int kOwnRows = 8 * kRowTiles / kLoaders;
    const int first_row = kLoaders == 1 ? 0 : warp_ - kFirstInputWarp;
    Cursor stage;
    for (int pass = first_strip_; pass < end_strip_; pass += kPassStrips) {
      if (first_row == 0) epilogue_.fetch_constants(pass);
      // A pointer for each row: cp.async holds its address register for long, so sharing one would stall.
      const int column = first_span_ * kSpan + lane_ * 8;
      const uint16_t* rows[kOwnRows];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i)
        rows[i] = p_.x + (i * kLoaders + first_row) * p_.call.x_stride + column;
      int columns_left = p_.call.x_columns - column;
      wait_for_previous_kernel();
#pragma unroll 1
      for (int span = first_span_; span < end_span_; ++span, columns_left -= kSpan) {
        uint8_t* to = pin_shared(stage_rows(stage.index) + lane_ * 16, lane_);
        header_.stage_free[stage.index].wait(stage.lap ^ 1);
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) {
          const int row = i * kLoaders + first_row;
          if (row < m_) copy_row(to + row * kStageRowBytes, rows[i], columns_left);
        }
        header_.stage_full[stage.index].arrive_after_copies();
        stage.advance(schedule_.stages);
#pragma unroll
        for (const uint16_t*& row : rows) row += kSpan;
      }
      if (first_row == 0) epilogue_.fetch_variables(pass);
      wait_for_copies();
      for (int i = 0; i < 3; ++i) sync_first(kPassThreads);  // those of finish_pass
    }
  }

  // A lane's share of a span. What lies past the end of x becomes zero.
  GEMCUT_DEVICE void copy_row(uint8_t* to, const uint16_t* from, int columns_left) const {
#pragma unroll
    for (int at = 0; at < kSpan; at += kWarp * 8) {
      copy_16_bytes(to + at * sizeof(T), from + at, at < columns_left);
    }
  }

  GEMCUT_DEVICE void multiply() {
    uint8_t* strip = slot_strip(0, warp_n());
    codes_ = pin_shared(strip + warp_k() * Format::kTileBytes);
    record_ = pin_shared(strip + kSpanBytes + warp_k() * weight_.record_bytes);
    if constexpr (kHasTable) {
      Table::fill(weight_, shared_ + p_.memory.table, threadIdx.x);
      table_ = pin(shared_address(shared_ + p_.memory.table) + lane_ * sizeof(uint32_t), lane_);
      header_.table_full.arrive();
      header_.table_full.wait(0);
    }
    wait_for_previous_kernel();
#pragma unroll 1
    for (int row = warp_; row < m_; row += kMathWarps) epilogue_.fetch_row_factor(row);

    for (int pass = first_strip_; pass < end_strip_; pass += kPassStrips) {
      const int strips = min(kPassStrips, end_strip_ - pass);
      Sums sums[kWarpStrips] = {};
      multiply_pass<kWarpStrips>(sums, ceil_div(strips, kWarpsAlongN));
      finish_pass(sums, pass, strips);
    }
  }

  // Each count of slots in a span has a loop of its own, because nothing hides a branch's latency here.
  template <int kSlots>
  GEMCUT_DEVICE void multiply_pass(Sums* sums, int slots) {
    if constexpr (kSlots > 1) {
      if (slots < kSlots) return multiply_pass<kSlots - 1>(sums, slots);
    }
    const int end = min(end_span_, ceil_div(weight_.k - warp_k() * kTile, kSpan));
#pragma unroll 1
    for (int span = first_span_; span < end; ++span) {
      Inputs inputs;
      multiply_span<kSlots, 0>(sums, inputs);
    }
    if (end < end_span_) skip_span(kSlots);  // K ends before this warp's tile
  }

  // From slot kFirst on, a round at a time. Where a slot lacks its second strip, the sums of whatever lies
  // there are dropped.
  template <int kSlots, int kFirst>
  GEMCUT_DEVICE void multiply_span(Sums* sums, Inputs& inputs) {
    constexpr int kCount = at_most(kRound, kSlots - kFirst);
    Cursor taken[kCount];
#pragma unroll
    for (Cursor& slot : taken) slot = slot_, slot_.advance(schedule_.slots);
    if (kFirst == 0) header_.stage_full[stage_.index].wait(stage_.lap);
#pragma unroll
    for (const Cursor& slot : taken) header_.slot_full[slot.index].wait(slot.lap);

    if (kFirst == 0) read_inputs(inputs, stage_.index);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int at = taken[i].index * p_.memory.slot_bytes;
      const Tile tile{{codes_ + at, codes_ + at + Format::kTileBytes / 2}, record_ + at, false, table_};
      multiply_steps(sums[kFirst + i], Format(weight_, tile, lane_), inputs);
    }

    if (kFirst == 0) release_stage();
#pragma unroll
    for (const Cursor& slot : taken) header_.slot_free[slot.index].arrive();
    if constexpr (kFirst + kCount < kSlots) multiply_span<kSlots, kFirst + kCount>(sums, inputs);
  }

  GEMCUT_DEVICE void skip_span(int slots) {
    header_.stage_full[stage_.index].wait(stage_.lap);
    release_stage();
#pragma unroll 1
    for (; slots > 0; --slots, slot_.advance(schedule_.slots)) {
      header_.slot_full[slot_.index].wait(slot_.lap);
      header_.slot_free[slot_.index].arrive();
    }
  }

  GEMCUT_DEVICE void release_stage() {
    header_.stage_free[stage_.index].arrive();
    stage_.advance(schedule_.stages);
  }

  GEMCUT_DEVICE void read_inputs(Inputs& inputs, int stage) const {
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      const int row = min(r * 8 + lane_ % 8, m_ - 1);  // rows past m repeat the last, and are dropped
      const uint8_t* from =
          stage_rows(stage) + row * kStageRowBytes + (warp_k() * kTile + lane_ / 8 * 8) * sizeof(T);
#pragma unroll
      for (int step = 0; step < kTileSteps; step += 2) {
        load_matrices(inputs[r][step], inputs[r][step + 1], from + step * 16 * sizeof(T));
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
        if (row >= m_) continue;
        float* to = partial_row(warp_k(), row) + warp_n() * kStrip + lane_ / 4;
#pragma unroll
        for (int i = 0; i < kWarpStrips; ++i) {
          to[i * kWarpsAlongN * kStrip] = sums[i][r][e];
          to[i * kWarpsAlongN * kStrip + 8] = sums[i][r][e + 2];
        }
      }
    }
    sync_first(kPassThreads);

    // Warp w has rows w and w + 8.
    auto total = [&](int row) {
      float4 sum = reinterpret_cast<const float4*>(partial_row(0, row))[lane_];
#pragma unroll
      for (int i = 1; i < kWarpsAlongK; ++i)
        sum = sum + reinterpret_cast<const float4*>(partial_row(i, row))[lane_];
      return sum;
    };
    auto inbox = [&](int row) {
      return reinterpret_cast<float4*>(shared_ + p_.memory.inbox) + row / 2 * kWarp + lane_;
    };
    const int own_row = is_split() && owner(warp_) != rank() ? warp_ + kMathWarps : warp_;
    if (const int row = own_row ^ kMathWarps; is_split() && row < m_) {
      send(rank() ^ 1, inbox(row), total(row), header_.inbox_full);
    }
#pragma unroll 1
    for (int row = own_row; row < m_; row += kMathWarps << is_split()) {
      float4 sum = total(row);
      if (is_split()) {
        header_.inbox_full.wait(0);
        sum = sum + *inbox(row);
      }
      epilogue_.write(sum, row, pass, strips, reinterpret_cast<T*>(p_.y));
    }
    sync_first(kPassThreads);  // the x warp may fill that place again
  }

  GEMCUT_DEVICE uint8_t* slot_strip(int slot, int i) const {
    return shared_ + p_.memory.ring + slot * p_.memory.slot_bytes + i * (p_.memory.slot_bytes >> 1);
  }
  GEMCUT_DEVICE uint8_t* stage_rows(int stage) const {
    return shared_ + kHeaderBytes + stage * p_.memory.stage_bytes;
  }
  GEMCUT_DEVICE float* partial_row(int warp_k, int row) const {
    return reinterpret_cast<float*>(shared_ + kHeaderBytes + (warp_k * m_ + row) * kPartialRowBytes);
  }
  GEMCUT_DEVICE int warp_n() const { return unsigned(warp_) / kWarpsAlongK; }
  GEMCUT_DEVICE int warp_k() const { return unsigned(warp_) % kWarpsAlongK; }
  static GEMCUT_DEVICE int rank() { return blockIdx.x; }
  static GEMCUT_DEVICE bool is_split() { return gridDim.x == 2; }
  // The block of a split that finishes a row. A warp with two rows sends one away and finishes the other.
  static GEMCUT_DEVICE int owner(int row) { return (row ^ row / kMathWarps) & 1; }

  const Problem& p_;
  const gemcut_weight& weight_;
  const gemcut_schedule& schedule_;
  const int m_;
  uint8_t* const shared_;
  Header& header_;
  const Epilogue<Format> epilogue_;
  const int lane_ = threadIdx.x % kWarp;
  const int warp_ = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);  // so the compiler knows it is uniform
  int first_strip_, end_strip_, first_span_, end_span_;
  const uint8_t *codes_, *record_;  // of a math warp's tile in slot 0
  uint32_t table_ = 0;
  Cursor slot_, stage_;  // that it takes next
};

// Other GPUs have shared memory for one block only, which may then take more registers.
constexpr int kBlocksAtOnce = kArchitecture >= 90 && kArchitecture < 120 ? 2 : 1;

template <typename Format, int kRowTiles>
__global__ void __launch_bounds__(threads(kArchitecture), kBlocksAtOnce)
    decode_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(128) uint8_t shared[];
  Block<Format, kRowTiles>(problem, pin_shared(shared)).run();
}

bool is_valid(const gemcut_matmul& call, const void* x) {
  const gemcut_fusion& fusion = call.fusion;
  return is_valid_input(call, x) && (call.m <= kMaxRows || !has_fusion(call)) &&
         (!fusion.gated || (call.weight.n % (2 * kStrip) == 0 && !fusion.residual)) &&
         (!fusion.x_squares || (fusion.x_width % (4 * kStrip) == 0 && fusion.x_factor)) &&
         (!fusion.lora.up || (call.weight.n % kStrip == 0 && lora::is_valid(fusion.lora))) &&
         (!fusion.residual || (call.weight.n % kStrip == 0 && fusion.gain && fusion.y_squares));
}

// The same call for up to 16 rows, from `first` on.
Problem some_rows(gemcut_matmul call, const void* x, void* y, int64_t first, const Device& device) {
  call.m = std::min<int64_t>(kMaxRows, call.m - first);
  if (call.schedule.clusters == 0) call.schedule = choose_schedule(call, device);
  return {call, Memory(call, call.schedule), fewest_strips(call, call.schedule.clusters),
          static_cast<const uint16_t*>(x) + first * call.x_stride,
          static_cast<uint16_t*>(y) + first * call.weight.n};
}

}  // namespace
}  // namespace gemcut::decode

using namespace gemcut;
using namespace gemcut::decode;

int gemcut_decode(const gemcut_matmul* call, const void* x, void* y, void* stream) {
  if (!is_valid(*call, x)) return GEMCUT_BAD_ARGUMENT;
  const Launcher launcher({stream, call->device, call->overlap});
  if (launcher.status() != 0) return launcher.status();
  if (launcher.device().code < 80) return GEMCUT_UNSUPPORTED_DEVICE;

  for (int64_t first = 0; first < call->m; first += kMaxRows) {
    const Problem problem = some_rows(*call, x, y, first, launcher.device());
    const gemcut_schedule& schedule = problem.call.schedule;
    if (!fits(schedule, problem.call, launcher.device())) return GEMCUT_BAD_ARGUMENT;
    const int status = with_format(call->weight, call->type, [&](auto tag) {
      using Format = typename decltype(tag)::Type;
      const dim3 grid(schedule.split, schedule.clusters);
      const int block = threads(launcher.device().code), bytes = problem.memory.total;
      return problem.call.m <= 8
                 ? launcher.run<decode_kernel<Format, 1>>(grid, block, bytes, schedule.split, problem)
                 : launcher.run<decode_kernel<Format, 2>>(grid, block, bytes, schedule.split, problem);
    });
    if (status != 0) return status;
  }
  return 0;
}

#else

int gemcut_decode(const gemcut_matmul*, const void*, void*, void*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif

int gemcut_decode_schedule(const gemcut_matmul* call, int multiprocessors, int shared_bytes, int architecture,
                           gemcut_schedule* schedule) {
  using namespace gemcut::decode;
  if (call->m < 1 || call->m > kMaxRows || !gemcut::is_known_format(call->weight.format))
    return GEMCUT_BAD_ARGUMENT;
  const gemcut::Device device{multiprocessors, shared_bytes, architecture};
  *schedule = choose_schedule(*call, device);
  return fits(*schedule, *call, device) ? 0 : GEMCUT_UNSUPPORTED_DEVICE;
}
