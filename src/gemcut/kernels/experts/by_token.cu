// Experts for a few tokens, with no sorting. A stream is one strip of weights along all of K, and a unit
// makes one strip of outputs:
//
//   up     of one pair, from two streams: the gate's and up's
//   down   of one token, from a stream for each of its choices, so that their sum needs no launch of its own
//
// There is one block to a multiprocessor, with a run of one token's units. Their streams' tiles, laid end to
// end, are dealt out evenly to its warps:
//
//     | stream 0         | stream 1         | stream 2         |
//     | warp 0    | warp 1    | warp 2    | warp 3    | warp 4 |
//
// Each warp has two stages of its own, each for a span of a few tiles with their x, so warps meet only at the
// end. A block takes half of its multiprocessor, and the next launch fills its stages in the other half. The
// token is all eight columns of the mma. Every sum has a fixed order.
#include "choice.cuh"
#include "projection.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

namespace gemcut::experts {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarp;
constexpr int kMostStreams = kThreads / kStrip;  // in a block: a thread finishes one output of one
static_assert(kMostStreams == kWarp, "a lane describes a stream");
static_assert(GEMCUT_MOST_CHOICES_BY_TOKEN < kMostStreams,
              "a block holds a token's choices and a shared expert");

// Copying costs as many instructions as multiplying, unless tiles are copied several at a time.
__host__ __device__ constexpr int most_span_tiles(int tile_bytes) { return tile_bytes > 1024 ? 1 : 3; }

struct Stream {
  int stack;   // of the projection's four
  int expert;  // in that stack
  int strip;
};

// Where a stream's bytes lie. Working that out for each span would take as long as multiplying a tile.
struct alignas(16) Source {
  const uint8_t *codes, *records;
  const uint16_t* x;
  int record_bytes, record_pitch;
};

struct alignas(128) Header {
  Source sources[kMostStreams];
  Stream streams[kMostStreams];
  float routing[kMostStreams], shared_routing;
  float partials[kWarps + kMostStreams][kStrip];  // warp w's sums for stream s are in row w + s
  float values[kMostStreams][kStrip];
};

struct Schedule {
  int choices;  // of a token, with the shared expert last
  int unit_streams;
  int units, blocks;  // of a token
  int span_tiles;
  int records, inputs, stage_bytes;  // a stage holds codes, and then these two
  int shared_bytes;

  Schedule(const Projection& p, const Device& device)
      : choices(p.call.top_k + has_shared(p.call)),
        unit_streams(p.is_down ? choices : 1 + p.is_gated),
        units(p.strips * (p.is_down ? 1 : choices)) {
    const int fewest_blocks = ceil_div(units, kMostStreams / unit_streams);
    const int rounds = ceil_div(fewest_blocks * p.call.tokens, device.multiprocessors);
    blocks = rounds * device.multiprocessors / p.call.tokens;
    // As in the decode kernel: up takes a little over half, so that two of its blocks do not share one
    // needlessly.
    const bool has_room = device.code >= 90 && device.shared_bytes > 200 * 1024;
    shared_bytes = has_room ? (device.shared_bytes - 1024) / 2 + (p.is_down || rounds > 1 ? -512 : 512)
                            : device.shared_bytes;
    const int tile_bytes = code_bytes(p.weight().format, kStrip * kTile),
              record_bytes = p.strip_bytes - tile_bytes;
    const int room = (shared_bytes - sizeof(Header)) / (2 * kWarps * (p.strip_bytes + kTileRowBytes));
    span_tiles = std::min({room, most_span_tiles(tile_bytes), kWarp * kChunk / record_bytes});
    records = span_tiles * tile_bytes, inputs = span_tiles * p.strip_bytes;
    stage_bytes = inputs + span_tiles * kTileRowBytes;
  }
};

// Where a warp is in its tiles.
struct Span {
  int stream, tile;
  int left;   // from here to the warp's end
  int tiles;  // which never cross into another stream

  GEMCUT_DEVICE Span(int stream, int tile, int left, const Projection& p, const Schedule& s)
      : stream(stream), tile(tile), left(left), tiles(min(min(s.span_tiles, p.tiles - tile), left)) {}

  GEMCUT_DEVICE Span next(const Projection& p, const Schedule& s) const {
    const bool is_last = tile + tiles == p.tiles;
    return {stream + is_last, is_last ? 0 : tile + tiles, left - tiles, p, s};
  }
};

template <typename Format>
class Block {
  using T = typename Format::Value;
  static constexpr int kMostSpanTiles = most_span_tiles(Format::kTileBytes);

 public:
  GEMCUT_DEVICE Block(const Projection& projection, const Schedule& schedule, uint8_t* shared)
      : p_(projection),
        call_(projection.call),
        s_(schedule),
        header_(*reinterpret_cast<Header*>(shared)),
        stages_(shared + sizeof(Header) + warp_ * 2 * schedule.stage_bytes) {}

  GEMCUT_DEVICE void run() {
    const unsigned start = warp_ * warp_tiles_;
    const Span first(start / p_.tiles, start % p_.tiles, min(warp_tiles_, streams_ * p_.tiles - int(start)),
                     p_, s_);
    const Span second = first.next(p_, s_);
    if (warp_ == 0) describe_streams();
    __syncthreads();

    // Up knows x already, and its first span should not wait for the second.
    copy_weights(first, stage(0));
    if (!p_.is_down) copy_inputs(first, stage(0));
    copy_weights(second, stage(1));
    const Stream own = header_.streams[threadIdx.x / kStrip];
    PendingAffine affine;
    if (own.expert != kNone) affine = {stack(own), own.expert, own.strip * kStrip + lane_ % kStrip};
    if (p_.is_down) wait_for_previous_kernel(), copy_inputs(first, stage(0));
    copy_inputs(second, stage(1));
    const Ending ending = p_.is_down ? fetch_ending() : Ending{};
    multiply(first);
    __syncthreads();

    const float value = own.expert != kNone ? affine.value(stack(own), Format::kOutputScale)(own_sum()) : 0;
    p_.is_down ? finish_down(value, ending) : finish_up(value);
  }

 private:
  GEMCUT_DEVICE void describe_streams() const {
    const unsigned unit = first_unit_ + unsigned(lane_) / s_.unit_streams;
    const int index = p_.is_down ? unsigned(lane_) % s_.choices : unit / p_.strips;  // of the stream's choice
    Stream stream = {2 * (index == call_.top_k) + lane_ % 2, kNone,
                     int(p_.is_down ? unit : unit - index * p_.strips)};
    const gemcut_weight& weight = stack(stream).weight;
    const int64_t x_row = p_.is_down ? token() * s_.choices + index : token();
    Source source = {weight.codes, weight.scales, p_.x + x_row * p_.columns, weight.record_bytes,
                     record_pitch(weight)};
    const int strip_scale_bytes = weight.strip_scale_bytes;
    if (!p_.is_down) wait_for_previous_kernel();
    // At once: a multiprocessor that had fallen empty would get two of the next launch's blocks.
    let_next_kernel_start();
    const Choice choice = choose();
    const int expert = pin(choice.expert, index);
    stream.expert = lane_ < streams_ ? expert : kNone;
    const int64_t strip = stream.expert * p_.strips + stream.strip;
    source.codes = stream.expert == kNone ? nullptr : source.codes + strip * row_bytes();
    source.records += strip * strip_scale_bytes;
    header_.streams[lane_] = stream, header_.sources[lane_] = source;
    const float routing = __shfl_sync(kAllLanes, choice.routing, index);
    header_.routing[lane_] = expert != kNone ? routing : 0;
    if (lane_ == call_.top_k) header_.shared_routing = choice.routing;
  }

  // Lane j's is choice j, and the next lane's is the shared expert. Up needs no weights.
  GEMCUT_DEVICE Choice choose() const {
    const float* shared_routing = call_.ending.shared_routing;
    Choice choice = {0, p_.is_down && shared_routing ? __ldcg(shared_routing + token()) : 1};
    if (call_.selection.logits != nullptr) {
      const Choice routed = experts::choose<GEMCUT_MOST_LOGITS_BY_TOKEN>(call_.selection, call_.experts,
                                                                         token(), call_.top_k, p_.is_down);
      if (lane_ < call_.top_k) choice = routed;
    } else if (const int pair = token() * call_.top_k + lane_; lane_ < call_.top_k) {
      const PendingFloat routing(call_.routing, call_.routing_type, pair);
      choice = {expert_of(call_, pair), routing.value(call_.routing_type)};
    }
    return choice;
  }

  GEMCUT_DEVICE void copy_weights(const Span& span, uint8_t* to) const {
    if (span.tiles <= 0) return;
    const Source source = header_.sources[span.stream];
    if (source.codes == nullptr) return;
    const int own = lane_ * kChunk, first = span.tile * Format::kTileBytes;
    const int bytes = min(span.tiles * Format::kTileBytes, row_bytes() - first);
    const uint8_t* codes = source.codes + unsigned(first + own);
#pragma unroll
    for (int at = 0; at < kMostSpanTiles * Format::kTileBytes; at += kWarp * kChunk)
      copy_if<kChunk>(at < Format::kTileBytes / 2 || at < bytes, to + own + at, codes + at);
    const unsigned record = span.tile * source.record_bytes;  // four of FP8's share a chunk
    copy_if<kChunk>(own < source.record_pitch + (span.tiles - 1) * source.record_bytes, to + s_.records + own,
                    source.records + (record / kChunk * kChunk + own));
  }

  GEMCUT_DEVICE void copy_inputs(const Span& span, uint8_t* to) const {
    if (span.tiles > 0) {
      const int column = span.tile * kTile + lane_ * 8;
      const uint16_t* x = header_.sources[span.stream].x + column;
      to += s_.inputs + lane_ * kChunk;
#pragma unroll
      for (int at = 0; at < kMostSpanTiles * kTile; at += kWarp * 8) {
        if (at + lane_ * 8 < span.tiles * kTile)
          copy_16_popular_bytes(to + at * sizeof(T), x + at, column + at < p_.columns);
      }
    }
    close_copy_group();
  }

  // The sums of a stream with no expert are of whatever lies in the stages, and are dropped.
  GEMCUT_DEVICE void multiply(Span span) const {
    float sums[1][4] = {};
#pragma unroll 1
    for (int index = 0; span.tiles > 0; index ^= 1) {
      const gemcut_weight weight = stack(header_.streams[span.stream]).weight;
      const uint8_t *codes = stage(index), *x = codes + s_.inputs + lane_ / 8 * kChunk;
      const uint8_t* record = codes + s_.records + Strip<Format>::record_offset(weight, span.tile);
      wait_for_copy_groups<1>(1);
      __syncwarp();
#pragma unroll 1
      for (int i = 0; i < span.tiles;
           ++i, codes += Format::kTileBytes, record += weight.record_bytes, x += kTileRowBytes) {
        uint2 inputs[1][kTileSteps];
#pragma unroll
        for (int step = 0; step < kTileSteps; step += 2)
          load_matrices(inputs[0][step], inputs[0][step + 1], x + 2 * step * kChunk);
        multiply_steps(sums, read_tile<Format>(weight, codes, record, lane_), inputs);
      }
      __syncwarp();
      const Span next = span.next(p_, s_), after = next.next(p_, s_);
      copy_weights(after, stage(index));
      copy_inputs(after, stage(index));
      if (next.stream != span.stream || next.tiles == 0) {
        float* partials = header_.partials[warp_ + span.stream] + lane_ / 4;
        if (lane_ % 4 == 0) partials[0] = sums[0][0], partials[8] = sums[0][2];
        sums[0][0] = sums[0][2] = 0;
      }
      span = next;
    }
  }

  // Over the warps that had tiles of this thread's stream.
  GEMCUT_DEVICE float own_sum() const {
    const unsigned stream = threadIdx.x / kStrip, first = stream * p_.tiles;
    float sum = 0;
#pragma unroll 2
    for (unsigned warp = first / warp_tiles_; warp * warp_tiles_ < first + p_.tiles; ++warp)
      sum += header_.partials[warp + stream][threadIdx.x % kStrip];
    return sum;
  }

  // A warp has a gate's stream in its first half, and up's in its second.
  GEMCUT_DEVICE void finish_up(float value) const {
    const float inner =
        activate(call_.activation, p_.is_gated, value, __shfl_down_sync(kAllLanes, value, kStrip));
    const unsigned stream = threadIdx.x / kStrip;
    if (stream >= streams_ || (p_.is_gated && stream % 2 != 0)) return;
    const int64_t unit = int64_t(token()) * s_.units + first_unit_ + (stream >> p_.is_gated);
    static_cast<T*>(call_.inner)[unit * kStrip + threadIdx.x % kStrip] = T(inner);
  }

  // For the output of y that this thread writes, if any.
  struct Ending {
    PendingFloat shared, residual;
    float gain;
  };

  GEMCUT_DEVICE int own_output() const { return first_unit_ * kStrip + threadIdx.x; }
  GEMCUT_DEVICE bool has_output() const {
    return threadIdx.x < units_ * kStrip && own_output() < hidden(call_);
  }

  GEMCUT_DEVICE Ending fetch_ending() const {
    const gemcut_ending& e = call_.ending;
    const int64_t at = int64_t(token()) * hidden(call_) + own_output();
    Ending own = {};
    if (has_output() && e.shared) own.shared = {e.shared, call_.type, at};
    if (has_output() && e.residual)
      own.residual = {e.residual, call_.type, at}, own.gain = e.gain[own_output()];
    return own;
  }

  GEMCUT_DEVICE void finish_down(float value, const Ending& own) const {
    const int stream = threadIdx.x / kStrip;
    header_.values[stream][lane_ % kStrip] = value * header_.routing[stream];
    __syncthreads();
    float sum = 0;
    if (has_output()) {
#pragma unroll 4
      for (int i = 0; i < s_.choices; ++i)
        sum += header_.values[threadIdx.x / kStrip * s_.choices + i][lane_ % kStrip];
    }
    const gemcut_ending& e = call_.ending;
    const int64_t at = int64_t(token()) * hidden(call_) + own_output();
    if (e.shared) sum += own.shared.value(call_.type) * header_.shared_routing;
    if (e.residual) {
      const T residual = T(own.residual.value(call_.type) + sum);
      const float squares = sum_over_lanes<kStrip>(float(residual) * float(residual));
      if (has_output()) static_cast<T*>(e.residual)[at] = residual;
      if (has_output() && lane_ % kStrip == 0) e.y_squares[at / kStrip] = squares;
      sum = float(residual) * own.gain;
    }
    if (has_output()) static_cast<T*>(call_.y)[at] = T(sum);
  }

  GEMCUT_DEVICE const gemcut_stack& stack(const Stream& stream) const { return p_.stack(stream.stack); }
  GEMCUT_DEVICE int row_bytes() const { return p_.weight().k * (Format::kTileBytes / kTile); }
  GEMCUT_DEVICE uint8_t* stage(int index) const { return stages_ + index * s_.stage_bytes; }
  static GEMCUT_DEVICE int token() { return blockIdx.y; }

  const Projection& p_;
  const gemcut_experts& call_;
  const Schedule& s_;
  const int lane_ = pin(threadIdx.x % kWarp, threadIdx.x % kWarp), warp_ = pin(threadIdx.x / kWarp);
  Header& header_;
  uint8_t* const stages_;
  const int first_unit_ = s_.units * blockIdx.x / gridDim.x;
  const int units_ = s_.units * (blockIdx.x + 1) / gridDim.x - first_unit_,
            streams_ = units_ * s_.unit_streams;
  const int warp_tiles_ = ceil_div(streams_ * p_.tiles, kWarps);  // while they last
};

// The bound leaves 56 registers a thread, so that a block of the decode kernel fits beside this one.
template <typename Format>
__global__ void __launch_bounds__(kThreads + 2 * kWarp, 2)
    by_token_kernel(const __grid_constant__ Projection p, const __grid_constant__ Schedule s) {
  extern __shared__ __align__(128) uint8_t shared[];
  Block<Format>(p, s, pin_shared(shared)).run();
}

bool suits(const gemcut_experts& call) {
  const gemcut_mlp &routed = call.routed, &shared = call.shared;
  auto are_alike = [](const gemcut_stack& a, const gemcut_stack& b) {
    return have_one_format(a.weight, b.weight) && have_one_shape(a.weight, b.weight);
  };
  const bool takes_shared = is_valid(shared) && are_alike(shared.up, routed.up) &&
                            are_alike(shared.down, routed.down) &&
                            !shared.gate.weight.codes == !routed.gate.weight.codes && !call.ending.shared;
  const bool takes_logits =
      call.experts <= GEMCUT_MOST_LOGITS_BY_TOKEN && is_valid(call.selection, call.experts, call.top_k);
  return is_valid(call) && call.top_k <= GEMCUT_MOST_CHOICES_BY_TOKEN && call.tokens <= 65535 &&
         (!has_shared(call) || takes_shared) && (!call.selection.logits || takes_logits);
}

}  // namespace
}  // namespace gemcut::experts

int gemcut_experts_by_token(gemcut_queue queue, const gemcut_experts* call) {
  using namespace gemcut;
  using namespace gemcut::experts;
  if (!suits(*call)) return GEMCUT_BAD_ARGUMENT;
  return launch_both(queue, *call, [](const Launcher& launcher, const Projection& p) {
    const Schedule s(p, launcher.device());
    return p.with_its_format([&](auto tag) {
      return launcher.run<by_token_kernel<typename decltype(tag)::Type>>(dim3(s.blocks, p.call.tokens),
                                                                         kThreads, s.shared_bytes, 1, p, s);
    });
  });
}

#else

int gemcut_experts_by_token(gemcut_queue, const gemcut_experts*) { return GEMCUT_UNSUPPORTED_DEVICE; }

#endif
