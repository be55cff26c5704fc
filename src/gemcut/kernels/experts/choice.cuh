// One token's choice of experts from its router's logits, by one warp. Latency is all that matters here, so
// the scores stay in registers and each choice takes two warp reductions.
#pragma once

#include "call.cuh"

#ifndef GEMCUT_NO_WARP_BF16_MMA

namespace gemcut::experts {

struct Choice {
  int expert;
  float routing;
};

static_assert(GEMCUT_MOST_ROUTED_CHOICES == kWarp, "a lane to each choice, and to each group");

inline bool is_valid(const gemcut_selection& s, int experts, int top_k) {
  const bool has_groups = s.top_groups < s.groups;
  return top_k >= 1 && top_k <= experts && top_k <= kWarp && experts <= GEMCUT_MOST_ROUTED_EXPERTS &&
         s.top_groups >= 1 &&
         (!has_groups || (s.groups <= kWarp && experts % s.groups == 0 && experts >= 2 * s.groups));
}

// An integer that sorts as the float does, and back. Unlike floats these have an order with NaN too.
GEMCUT_DEVICE int flip_negative(int bits) { return bits < 0 ? INT32_MIN - bits : bits; }
GEMCUT_DEVICE int sort_key(float value) { return flip_negative(__float_as_int(value)); }
GEMCUT_DEVICE float key_value(int key) { return __int_as_float(flip_negative(key)); }

// A lane has the experts lane, lane + 32, ...
template <int kPerLane>
class Chooser {
  static constexpr int kTaken = INT32_MIN, kClosed = INT32_MIN + 1;

 public:
  GEMCUT_DEVICE Chooser(const gemcut_selection& selection, int experts, int token, bool with_routing)
      : s_(selection), experts_(experts), logits_(selection.logits + int64_t(token) * experts) {
    float logits[kPerLane], corrections[kPerLane] = {};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) logits[i] = own(i) < experts ? __ldcg(logits_ + own(i)) : -INFINITY;
    if (s_.correction != nullptr) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) corrections[i] = s_.correction[min(own(i), experts - 1)];
    }
    // A plain softmax keeps the logits' order, so the choice alone can do without it.
    const bool by_logit = !s_.sigmoid && s_.correction == nullptr && s_.top_groups >= s_.groups;
    if (!s_.sigmoid && (with_routing || !by_logit)) {
      int greatest = kTaken;
#pragma unroll
      for (float logit : logits) greatest = max(greatest, sort_key(logit));
      greatest_ = key_value(__reduce_max_sync(kAllLanes, greatest));
      float sum = 0;
#pragma unroll
      for (float logit : logits) sum += exponential(logit - greatest_);
      sum_ = sum_over_lanes<kWarp>(sum);
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int key = sort_key(by_logit ? logits[i] : score(logits[i]) + corrections[i]);
      keys_[i] = own(i) < experts ? key : kTaken;
    }
  }

  // Lane j gets choice j. Its weight takes another trip to memory, and is left out unless it is wanted.
  GEMCUT_DEVICE Choice choose(int top_k, bool with_routing) {
    if (s_.top_groups < s_.groups) close_groups();
    int expert = 0;
#pragma unroll 1
    for (int j = 0; j < top_k; ++j) {
      const int best = take_best();
      if (j == lane_) expert = best;
    }
    if (!with_routing) return {expert, 0};
    const float scale = s_.scale * (s_.scales ? s_.scales[expert] : 1);
    const float own = lane_ < top_k ? score(__ldcg(logits_ + expert)) : 0;
    const float sum = sum_over_lanes<kWarp>(own) + 1e-20f;  // every sigmoid may be zero
    return {expert, (s_.renormalize ? own / sum : own) * scale};
  }

 private:
  GEMCUT_DEVICE int own(int i) const { return i * kWarp + lane_; }

  static GEMCUT_DEVICE float exponential(float x) { return fast_exp2(x * 1.44269504f); }

  GEMCUT_DEVICE float score(float logit) const {
    const float power = exponential(s_.sigmoid ? -logit : logit - greatest_);
    return __fdividef(s_.sigmoid ? 1 : power, s_.sigmoid ? 1 + power : sum_);
  }

  GEMCUT_DEVICE int take_best() {
    int best = keys_[0], expert = own(0);
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) {
      if (keys_[i] > best) best = keys_[i], expert = own(i);
    }
    expert = __reduce_min_sync(kAllLanes, best == __reduce_max_sync(kAllLanes, best) ? expert : INT32_MAX);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys_[i] = own(i) == expert ? kTaken : keys_[i];
    return expert;
  }

  GEMCUT_DEVICE void close_groups() {
    const unsigned size = experts_ / s_.groups;
    auto is_in = [&](int i, int group) { return own(i) - group * size < size; };
    int group_key = kTaken;  // lane g has group g's
#pragma unroll 1
    for (int group = 0; group < s_.groups; ++group) {
      int first = kTaken, second = kTaken;  // of this lane's
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const int key = is_in(i, group) ? keys_[i] : kTaken;
        second = max(second, min(first, key)), first = max(first, key);
      }
      const int best = __reduce_max_sync(kAllLanes, first);
      const bool has_best = lane_ == __ffs(__ballot_sync(kAllLanes, first == best)) - 1;
      const int next = __reduce_max_sync(kAllLanes, has_best ? second : first);
      if (group == lane_) group_key = sort_key(key_value(best) + key_value(next));
    }
#pragma unroll 1
    for (int group = 0; group < s_.groups; ++group) {
      const int key = pin(group_key, group);
      const int place =
          __popc(__ballot_sync(kAllLanes, group_key > key || (group_key == key && lane_ < group)));
#pragma unroll
      for (int i = 0; i < kPerLane; ++i)
        keys_[i] = place >= s_.top_groups && is_in(i, group) ? kClosed : keys_[i];
    }
  }

  const gemcut_selection& s_;
  const int experts_, lane_ = threadIdx.x % kWarp;
  const float* const logits_;
  float greatest_ = 0, sum_ = 0;  // of the softmax
  int keys_[kPerLane];
};

// For up to kMost experts.
template <int kMost, int kPerLane = 4>
GEMCUT_DEVICE Choice choose(const gemcut_selection& selection, int experts, int token, int top_k,
                            bool with_routing) {
  if constexpr (kPerLane * kWarp < kMost) {
    if (experts > kPerLane * kWarp)
      return choose<kMost, 2 * kPerLane>(selection, experts, token, top_k, with_routing);
  }
  return Chooser<kPerLane>(selection, experts, token, with_routing).choose(top_k, with_routing);
}

}  // namespace gemcut::experts

#endif
