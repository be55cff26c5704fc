// What the kernels for recurrent layers share: where a head's inputs and state lie, and a token's rates.
#pragma once

#include "../common/launch.cuh"
#include "recurrent.h"

namespace gemcut::recurrent {

constexpr int kTaps = GEMCUT_TAPS;
constexpr int kDim = GEMCUT_MOST_HEAD_SIZE;  // a smaller head is padded to this with zeros
constexpr int kChunk = GEMCUT_CHUNK_TOKENS;
constexpr float kLengthEpsilon = 1e-6f;  // under the root of a query's or key's squared length

enum Role { kQuery, kKey, kValue };

GEMCUT_DEVICE bool is_delta(const gemcut_recurrence& r) { return r.kind == GEMCUT_DELTA_NET; }
GEMCUT_DEVICE int group_of(const gemcut_recurrence& r) { return r.heads / r.key_heads; }

GEMCUT_DEVICE int channels_of(const gemcut_recurrence& r) {
  return 2 * r.key_heads * r.key_size + r.heads * r.value_size;
}

GEMCUT_DEVICE float silu(float x) { return activate(x, GEMCUT_SILU); }

template <typename T>
GEMCUT_DEVICE const T* element(const gemcut_columns& columns, int row, int key_head, int index) {
  return static_cast<const T*>(columns.first) + int64_t(row) * columns.row_stride +
         key_head * columns.head_stride + index;
}

// Four neighbouring 16-bit values, as floats and back.
template <typename T>
GEMCUT_DEVICE float4 load_four(const T* from) {
  const uint2 words = *reinterpret_cast<const uint2*>(from);
  const float2 low = Pair<T>::widen(words.x), high = Pair<T>::widen(words.y);
  return {low.x, low.y, high.x, high.y};
}

template <typename T>
GEMCUT_DEVICE uint2 round_four(const float4& values) {
  return {Pair<T>::round(values.x, values.y), Pair<T>::round(values.z, values.w)};
}

GEMCUT_DEVICE float4 operator*(const float4& a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

GEMCUT_DEVICE float4 operator*(const float4& a, const float4& b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

GEMCUT_DEVICE float4 silu(const float4& x) { return {silu(x.x), silu(x.y), silu(x.z), silu(x.w)}; }

GEMCUT_DEVICE float dot(const float4& a, const float4& b) {
  return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

// Makes Gated DeltaNet's queries and keys unit vectors, given each lane's four dimensions. Queries also get
// the usual 1 / sqrt(size).
GEMCUT_DEVICE float length_factor(const gemcut_recurrence& r, Role role, const float4& own) {
  const float inverse = rsqrtf(sum_over_lanes<kWarp>(dot(own, own)) + kLengthEpsilon);
  return role == kQuery ? inverse * rsqrtf(r.key_size) : inverse;
}

class Slots {
 public:
  GEMCUT_DEVICE explicit Slots(const gemcut_recurrence& r)
      : first_(*r.slots),
        head_floats_(r.key_size * r.value_size),
        heads_(r.heads),
        channels_(channels_of(r)) {}

  GEMCUT_DEVICE float* state(int slot, int head) const {
    return first_ + int64_t(slot) * (heads_ * head_floats_ + kTaps * channels_) + head * head_floats_;
  }

  // The inputs of the sequence's token `index`, which may be just below 0, in four channels.
  GEMCUT_DEVICE float4* history(int slot, int index, int channel) const {
    return reinterpret_cast<float4*>(state(slot, heads_) + (index & (kTaps - 1)) * channels_ + channel);
  }

 private:
  float* const first_;
  const int head_floats_, heads_, channels_;
};

// Four neighbouring channels of the convolution: a lane's share of one head's query, key or value.
template <typename T>
class Channels {
 public:
  GEMCUT_DEVICE Channels(const gemcut_recurrence& r, const gemcut_run& run, Role role, int head)
      : run_(run), slots_(r) {
    const int key_head = head / group_of(r), size = role == kValue ? r.value_size : r.key_size;
    exists_ = threadIdx.x % kWarp * 4 < size;
    const int own = exists_ ? threadIdx.x % kWarp * 4 : 0;
    const gemcut_columns& columns = role == kQuery ? r.queries : role == kKey ? r.keys : r.values;
    const int first = role == kQuery ? r.query_channel : role == kKey ? r.key_channel : r.value_channel;
    channel_ = first + (role == kValue ? head : key_head) * size + own;
    inputs_ =
        element<T>(columns, run.first, key_head, (role == kValue ? head % group_of(r) * size : 0) + own);
    row_stride_ = columns.row_stride;
  }

  GEMCUT_DEVICE bool exists() const { return exists_; }
  GEMCUT_DEVICE int channel() const { return channel_; }

  // Of the run's token `token`. Those before its first are the source slot's.
  GEMCUT_DEVICE float4 input(int token) const {
    if (token >= 0) return own_input(token);
    return exists_ && run_.source >= 0 ? *slots_.history(run_.source, run_.cached + token, channel_)
                                       : float4{};
  }

  // Without a branch, so that several loads can be in flight: a lane past the head's end reads the first's.
  GEMCUT_DEVICE float4 own_input(int token) const {
    return load_four(inputs_ + int64_t(token) * row_stride_);
  }

  GEMCUT_DEVICE void keep(int slot, int token, const float4& input) const {
    if (exists_) *slots_.history(slot, run_.cached + token, channel_) = input;
  }

 private:
  const gemcut_run run_;
  const Slots slots_;
  const T* inputs_;
  int row_stride_, channel_;
  bool exists_;
};

// The convolution's weights for those channels. Past the head's end they are zero.
class Filter {
 public:
  template <typename T>
  GEMCUT_DEVICE Filter(const gemcut_recurrence& r, const Channels<T>& channels) {
    if (!channels.exists()) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) taps_[i] = reinterpret_cast<const float4*>(r.taps)[channels.channel() + i];
    if (r.tap_biases != nullptr) bias_ = *reinterpret_cast<const float4*>(r.tap_biases + channels.channel());
  }

  // Of four tokens' inputs, the oldest first.
  GEMCUT_DEVICE float4 operator()(const float4* x) const {
    return silu(bias_ + float4{dot(taps_[0], {x[0].x, x[1].x, x[2].x, x[3].x}),
                               dot(taps_[1], {x[0].y, x[1].y, x[2].y, x[3].y}),
                               dot(taps_[2], {x[0].z, x[1].z, x[2].z, x[3].z}),
                               dot(taps_[3], {x[0].w, x[1].w, x[2].w, x[3].w})});
  }

 private:
  static_assert(kTaps == 4, "a channel's taps are one float4");
  float4 taps_[4] = {}, bias_ = {};
};

// What one token does to a head's state.
struct Rates {
  float log_decay;  // at most 0
  float strength;   // of its update: sigmoid(beta), or Mamba's dt
};

// A head's parameters. Making it reads nothing that a running kernel writes.
template <typename T>
class Head {
 public:
  GEMCUT_DEVICE Head(const gemcut_recurrence& r, int head)
      : r_(r),
        key_head_(head / group_of(r)),
        member_(head % group_of(r)),
        rate_(expf(r.log_rates[head])),
        step_bias_(r.step_biases[head]),
        skip_(is_delta(r) ? 0 : r.skips[head]) {}

  GEMCUT_DEVICE float skip() const { return skip_; }
  // The heads of a group have the same queries and keys, so one of them keeps their history.
  GEMCUT_DEVICE bool keeps(Role role) const { return role == kValue || member_ == 0; }

  GEMCUT_DEVICE Rates rates(int row) const {
    const float raw = float(*element<T>(r_.steps, row, key_head_, member_)) + step_bias_;
    const float beta = is_delta(r_) ? float(*element<T>(r_.betas, row, key_head_, member_)) : 0;
    const float soft = raw > 20 ? raw : log1pf(expf(raw));
    const float step = soft < r_.least_step ? r_.least_step : soft > r_.most_step ? r_.most_step : soft;
    return {-rate_ * step, is_delta(r_) ? __fdividef(1, 1 + __expf(-beta)) : step};
  }

  GEMCUT_DEVICE const T* gates(int row) const {
    return element<T>(r_.gates, row, key_head_, member_ * r_.value_size);
  }

 private:
  const gemcut_recurrence& r_;
  const int key_head_, member_;
  const float rate_, step_bias_, skip_;
};

inline bool is_aligned(const gemcut_columns& columns) {
  return uintptr_t(columns.first) % 8 == 0 && columns.row_stride % 4 == 0 && columns.head_stride % 4 == 0;
}

// Checks a call, and runs body(launcher, Tag<T>()) with its 16-bit type.
template <typename Body>
int launch(const gemcut_queue& queue, const gemcut_recurrence& r, Body body) {
  auto fits = [](int size) { return size >= 8 && size <= kDim && size % 8 == 0; };
  if ((r.kind != GEMCUT_DELTA_NET && r.kind != GEMCUT_MAMBA) || r.rows < 1 || r.key_heads < 1 ||
      r.heads < 1 || r.heads % r.key_heads != 0 || !fits(r.key_size) || !fits(r.value_size) ||
      !is_aligned(r.queries) || !is_aligned(r.keys) || !is_aligned(r.values) || !is_aligned(r.gates)) {
    return GEMCUT_BAD_ARGUMENT;
  }
  const Launcher launcher(queue);
  if (launcher.status() != 0) return launcher.status();
  if (launcher.device().code < 80) return GEMCUT_UNSUPPORTED_DEVICE;
  return with_type(r.type, [&](auto type) { return body(launcher, type); });
}

}  // namespace gemcut::recurrent
