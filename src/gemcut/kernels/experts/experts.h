// The C ABI of the kernels for mixtures of experts. core/experts.py mirrors it; a change to either raises
// GEMCUT_ABI. A pair is one token's choice of one expert, and pair p belongs to token p / top_k.
#pragma once

#include "../gemcut.h"

#define GEMCUT_MOST_EXPERTS 8192
#define GEMCUT_MOST_CHOICES_BY_TOKEN 16
#define GEMCUT_MOST_ROUTED_EXPERTS 1024
#define GEMCUT_NARROW_ROWS 16
#define GEMCUT_WIDE_ROWS 64

// One projection of every expert.
struct gemcut_stack {
  gemcut_weight weight;  // the first expert's. Each buffer goes on with the next one's strips
  const void* bias;      // [experts, weight.n]; may be null
  int32_t bias_type;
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

// Some consecutive sorted pairs, all of one expert.
struct gemcut_group {
  int32_t expert;
  int32_t first;
  int32_t rows;  // 0 for a group that only fills the grid
  int32_t unused;
};

// y = the sum over each token's pairs of routing * down(activation(gate(x), up(x))).
// The scratch buffers' rows are rounded up to whole strips of 16.
struct gemcut_experts {
  gemcut_stack gate;  // laid out like `up`; its codes are null if there is no gate
  gemcut_stack up;
  gemcut_stack down;
  gemcut_activation activation;
  const void* x;         // [tokens, down.weight.n], which is a multiple of 8
  const void* ids;       // [tokens, top_k]; one that is no expert's adds nothing
  const void* routing;   // the same
  void* y;               // like x
  void* inner;           // scratch, 16-bit [pairs, up.weight.n]
  void* parts;           // scratch for the grouped kernel, 16-bit [pairs, down.weight.n]
  int32_t* sorted;       // the same, [pairs]: the pairs by expert
  gemcut_group* groups;  // the same, [group_count]
  int32_t group_count;   // at least min(pairs, (pairs + experts * (group_rows - 1)) / group_rows)
  int32_t group_rows;    // at most: GEMCUT_NARROW_ROWS or GEMCUT_WIDE_ROWS
  int32_t experts;
  int32_t tokens;
  int32_t top_k;
  int32_t type;
  int32_t id_bytes;  // 4 or 8
  int32_t routing_type;
};

// Each token's top_k experts by score, weighted by their scores times `scale`.
struct gemcut_router {
  const void* x;           // [tokens, hidden], which is a multiple of 8
  const void* weight;      // [experts, hidden], of x's type
  const void* bias;        // [experts], added to the logits; may be null
  const void* correction;  // [experts], added to the scores for the choice alone; may be null
  float* logits;           // scratch, [tokens, experts]
  int64_t* ids;            // [tokens, top_k], the best first; of equals, the lowest
  float* routing;          // the same
  float scale;
  int32_t experts;
  int32_t tokens;
  int32_t hidden;
  int32_t top_k;
  int32_t groups;       // equal runs of experts, each ranked by the sum of its two best
  int32_t top_groups;   // only the experts of so many can be chosen
  int32_t sigmoid;      // scores are sigmoids of the logits, and not their softmax
  int32_t renormalize;  // the chosen scores are made to sum to one
  int32_t type;
  int32_t bias_type;
  int32_t correction_type;
};

// For few tokens, in two launches: each pair reads its expert for itself.
GEMCUT_API int gemcut_experts_by_token(gemcut_queue queue, const gemcut_experts* call);

// For many, these three in turn: the groups of pairs; their `parts`, in two launches; and y.
GEMCUT_API int gemcut_experts_sort(gemcut_queue queue, const gemcut_experts* call);
GEMCUT_API int gemcut_experts_grouped(gemcut_queue queue, const gemcut_experts* call);
GEMCUT_API int gemcut_experts_combine(gemcut_queue queue, const gemcut_experts* call);

// In two launches: the logits, and the choice.
GEMCUT_API int gemcut_route(gemcut_queue queue, const gemcut_router* router);
