// The C ABI of the kernels for mixtures of experts. core/experts.py mirrors it; a change to either raises
// GEMCUT_ABI. A pair is one token's choice of one expert, and pair p belongs to token p / top_k.
#pragma once

#include "../gemcut.h"

#define GEMCUT_MOST_EXPERTS 8192
#define GEMCUT_MOST_CHOICES_BY_TOKEN 31
#define GEMCUT_MOST_LOGITS_BY_TOKEN 256
#define GEMCUT_MOST_ROUTED_EXPERTS 1024
#define GEMCUT_MOST_ROUTED_CHOICES 32  // and as many groups
// The most pairs in a group: the two sizes of the portable kernel, and Hopper's limits for 16-bit and FP8 x.
#define GEMCUT_NARROW_ROWS 16
#define GEMCUT_WIDE_ROWS 64
#define GEMCUT_WGMMA_ROWS 144
#define GEMCUT_W8A8_ROWS 128
// On Hopper, an expert with more pairs than this has its scales rounded into its weights.
#define GEMCUT_EXACT_ROWS 32
#define GEMCUT_COUNTERS 3

// One projection of every expert.
struct gemcut_stack {
  gemcut_weight weight;  // the first expert's. Each buffer goes on with the next one's strips
  const void* bias;      // [experts, weight.n]; may be null
  int32_t bias_type;
};

struct gemcut_mlp {
  gemcut_stack gate;  // laid out like `up`; its codes are null if there is no gate
  gemcut_stack up;
  gemcut_stack down;
};

// f(min(gate, limit)) * (clamp(up, -limit, limit) + offset), or with no gate f(min(up, limit)).
// f(x) is x * sigmoid(x * (linear + cubic x^2 + quintic x^4)), which covers SiLU and GELU.
struct gemcut_activation {
  float linear;
  float cubic;
  float quintic;
  float limit;
  float offset;
  int32_t squared_relu;  // f(x) is max(x, 0)^2 instead
};

// A token's top_k experts by score, the best first and of equals the lowest, weighted by score times `scale`.
struct gemcut_selection {
  const float* logits;      // [tokens, experts]
  const float* correction;  // [experts], added to the scores for the choice alone; may be null
  const float* scales;      // [experts], by which their weights are multiplied last; may be null
  float scale;
  int32_t groups;       // equal runs of experts, each ranked by the sum of its two best
  int32_t top_groups;   // only the experts of so many can be chosen
  int32_t sigmoid;      // scores are sigmoids of the logits, and not their softmax
  int32_t renormalize;  // the chosen scores are made to sum to one
};

// What follows the experts' sum in a transformer block. Each pointer may be null.
struct gemcut_ending {
  const void* shared;           // [tokens, hidden]: the result of a shared expert, to be added
  const float* shared_routing;  // [tokens]: the weight of a shared expert, which is otherwise 1
  void* residual;               // these three as in gemcut_fusion; hidden is then a multiple of 16
  const float* gain;
  float* y_squares;
};

// Some consecutive sorted pairs, all of one expert.
struct gemcut_group {
  int32_t expert;
  int32_t first;
  int32_t rows;         // 0 for a group that only fills the grid
  int32_t expert_rows;  // of all the expert's groups
};

// y = the sum over each token's pairs of routing * down(activation(gate(x), up(x))).
// The scratch buffers' rows are rounded up to whole strips of 16.
struct gemcut_experts {
  gemcut_mlp routed;
  // For the by-token kernel alone: one more expert, which every token takes. It has the others' shapes,
  // formats and groups. Its codes are null if there is none.
  gemcut_mlp shared;
  gemcut_selection selection;  // the same: it makes the choice itself, if there are logits in place of ids
  gemcut_activation activation;
  gemcut_ending ending;
  const void* x;         // [tokens, hidden], which is down.weight.n and a multiple of 8
  const void* ids;       // [tokens, top_k]; one that is no expert's adds nothing
  const void* routing;   // the same
  void* y;               // like x
  void* inner;           // scratch, 16-bit [pairs, up.weight.n], where a shared expert's pairs count too
  void* parts;           // scratch for the grouped kernels, 16-bit [pairs, hidden]
  int32_t* sorted;       // the same, [pairs]: the pairs' tokens, by expert
  int32_t* places;       // the same, [pairs]: where each pair is in that order, or -1
  gemcut_group* groups;  // the same, [group_count]
  int32_t* counters;     // the same, [GEMCUT_COUNTERS + group_count]
  int32_t group_count;   // at least min(pairs, (pairs + experts * (group_rows - 1)) / group_rows)
  int32_t group_rows;    // at most; a multiple of 16
  int32_t experts;
  int32_t tokens;
  int32_t top_k;
  int32_t type;
  int32_t id_bytes;  // 4 or 8
  int32_t routing_type;
};

// x or `inner`, as gemcut_quantize_rows leaves it.
struct gemcut_quantized {
  const uint8_t* codes;
  const float* scales;
  int32_t is_inner;
};

// A router's logits, in float32.
struct gemcut_router {
  const void* x;       // [tokens, hidden], which is a multiple of 8
  const void* weight;  // [experts, hidden], of x's type
  const void* bias;    // [experts]; may be null
  float* logits;       // [tokens, experts]
  // If not null, [hidden] of x's type and [tokens]: a shared expert's weight is the sigmoid of this logit.
  const void* shared_gate;
  float* shared_routing;
  // If not null, x still lacks the second half of its RMS norm, as in gemcut_fusion, and `normed` gets all of
  // it.
  const float* x_squares;
  const float* x_factor;
  void* normed;
  float epsilon;
  int32_t experts;
  int32_t tokens;
  int32_t hidden;
  int32_t type;
  int32_t bias_type;
};

// A selection written out.
struct gemcut_choice {
  gemcut_selection selection;
  int64_t* ids;    // [tokens, top_k]
  float* routing;  // the same
  int32_t experts;
  int32_t tokens;
  int32_t top_k;
};

GEMCUT_API int gemcut_router_logits(gemcut_queue queue, const gemcut_router* router);
GEMCUT_API int gemcut_router_choose(gemcut_queue queue, const gemcut_choice* choice);

// For few tokens, in two launches: each pair reads its expert for itself.
GEMCUT_API int gemcut_experts_by_token(gemcut_queue queue, const gemcut_experts* call);

// For many: sort the pairs into groups, make their `parts` by one of four kernels, and combine those into y.
GEMCUT_API int gemcut_experts_sort(gemcut_queue queue, const gemcut_experts* call);
GEMCUT_API int gemcut_experts_grouped(gemcut_queue queue, const gemcut_experts* call);
GEMCUT_API int gemcut_experts_wgmma(gemcut_queue queue, const gemcut_experts* call);
// Each of these two is called twice: from x to `inner`, and from that to `parts`. For 4-bit weights the input
// has one scale a row.
GEMCUT_API int gemcut_experts_w8a8(gemcut_queue queue, const gemcut_experts* call,
                                   const gemcut_quantized* input);
GEMCUT_API int gemcut_experts_w4a8(gemcut_queue queue, const gemcut_experts* call,
                                   const gemcut_quantized* input);
GEMCUT_API int gemcut_experts_combine(gemcut_queue queue, const gemcut_experts* call);
