// The C ABI of libgemcut_core.so. core/abi.py mirrors it; a change to either raises GEMCUT_ABI.
//
// m, n and k count tokens, outputs and inputs. Strides are in elements unless their name says bytes.
// A launch goes to the given queue, allocates nothing and waits for nothing. Each returns 0, a
// cudaError_t, or one of the negative codes below.
#pragma once

#include <stdint.h>

#define GEMCUT_ABI 8
#define GEMCUT_API extern "C" __attribute__((visibility("default")))

enum { GEMCUT_BAD_ARGUMENT = -1, GEMCUT_UNSUPPORTED_DEVICE = -2 };
enum { GEMCUT_FLOAT16, GEMCUT_BFLOAT16, GEMCUT_FLOAT32 };
enum { GEMCUT_INT4, GEMCUT_FP8, GEMCUT_NVFP4, GEMCUT_MXFP4, GEMCUT_NF4, GEMCUT_INT8 };
enum { GEMCUT_KERNEL_WGMMA, GEMCUT_KERNEL_W8A8, GEMCUT_KERNEL_W4A8 };
enum { GEMCUT_SILU, GEMCUT_GELU_TANH };

struct gemcut_queue {
  void* stream;
  int32_t device;
  int32_t overlap;  // the kernel may start, and read weights, while the one before it still runs
};

// A packed weight; formats/tiles.py describes the buffers.
struct gemcut_weight {
  const uint8_t* codes;
  const uint8_t* scales;
  const float* row_scales;  // may be null
  int32_t format;
  int32_t n;
  int32_t k;  // stored columns, a multiple of 64
  int32_t strip_scale_bytes;
  int32_t record_bytes;  // 0 if a strip has one record for all of its tiles
  int32_t group;
  int32_t block_rows;  // outputs whose records are the same, counting from output 0
  int32_t scale_type;
  int32_t zeros_offset;  // bytes from a group's scales to its zero points; 0 if there are none
  int32_t divides;       // row scales are divisors
  int32_t fits_float16;  // rounding the weights to float16 would lose no more than their last bits
};

// How the decode kernel spreads over the device.
struct gemcut_schedule {
  int32_t clusters;   // they share the outputs
  int32_t split;      // blocks in a cluster, 1 or 2; they share K
  int32_t slots;      // depth of the weight ring
  int32_t stages;     // depth of the activation ring
  int32_t in_flight;  // slots on their way at once, at most all
  int32_t lead;       // slots that the shortest run has yet to ask for when the next kernel may start
  int32_t reserved;   // bytes of shared memory to take, even if fewer are needed
};

// How the Hopper kernels, wgmma, w8a8 and w4a8, spread over the device. The tiled kernel takes tokens,
// outputs, teams, split and stages, and its teams are of warps.
struct gemcut_tiling {
  int32_t tokens;  // of a block's patch of y
  int32_t outputs;
  int32_t groups;  // warpgroups that share the patch
  int32_t teams;   // sets of that many, which take turns along K
  int32_t split;   // blocks that share a patch, each with a part of K
  int32_t pair;    // 2: two blocks side by side load their x once. Otherwise 1
  int32_t stages;  // depth of the ring
  int32_t clusters;
  int32_t band;  // rows of patches that are walked together
  int32_t lead;  // stages still to ask for when the next kernel may start
};

// The second half of LoRA, for a matmul of up to three joined layers: result += inner up^T, where each layer
// has its own `rank` columns of inner. All zero for none.
struct gemcut_lora {
  const void* up;      // 16-bit [n, rank]
  const float* inner;  // [m, layers * rank], from gemcut_lora_down
  int32_t rank;        // a multiple of 8
  int32_t layers;
  int32_t second;  // the second layer's first output, a multiple of 4; n if there is no such layer
  int32_t third;
};

// The steps between a transformer block's matmuls, done by the matmuls. All zero for none.
// An RMS norm is cut in two: the matmul before it applies its gain and adds up squares, and the one
// after it divides by their root, which can wait until the end because it is one number to a row.
struct gemcut_fusion {
  void* residual;          // [m, n]: residual += result, and y = residual * gain
  const float* gain;       // [n]
  float* y_squares;        // [m, n / 16]: gets each strip's sum of the new residual's squares
  const float* x_squares;  // [m, x_width / 16]: result *= *x_factor / sqrt(their sum / x_width + epsilon)
  const float* x_factor;
  gemcut_lora lora;
  float epsilon;
  int32_t x_width;  // a multiple of 64
  int32_t gated;    // 1: y[m, n / 2] = activation(first half of the result) * second half
  int32_t activation;
};

// An RMS norm: x * gain * *factor / sqrt(mean(x^2) + epsilon). A null gain stands for no norm.
struct gemcut_norm {
  const float* gain;
  const float* factor;
  float epsilon;
};

// y[m, n] = x[m, x_columns] W^T + bias, but for the three things that change with every call.
struct gemcut_matmul {
  gemcut_weight weight;
  gemcut_fusion fusion;      // for the decode kernel alone, and at most 16 rows
  gemcut_schedule schedule;  // all zero, except for tuning
  gemcut_tiling tiling;      // the same
  const void* bias;          // may be null
  int64_t m;
  int64_t x_stride;   // rows of x are 16-byte aligned
  int32_t x_columns;  // a multiple of 8; later columns count as zero
  int32_t type;
  int32_t bias_type;
  int32_t device;
  int32_t overlap;
  int32_t invariant;  // a row's bits must not depend on m
};

#define GEMCUT_PAGE_TOKENS 16
#define GEMCUT_SPAN_TOKENS 128
#define GEMCUT_PART_TAIL 4

// Consecutive new tokens of one sequence: one when it decodes, and else up to GEMCUT_SPAN_TOKENS.
struct gemcut_span {
  int32_t first;   // row of the batch
  int32_t tokens;  // 0 for a span that only fills the grid
  int32_t cached;  // tokens of the sequence that come before it
  int32_t table;   // token i of the sequence is in page tables[table + i / GEMCUT_PAGE_TOKENS]
};

// One layer's causal attention over a ragged batch and a paged KV cache. attention/page.cuh has a page's
// layout. Only qkv may come from the kernel just before.
struct gemcut_attention {
  void* qkv;  // [rows, heads + 2 * key_heads, head_size], but see `gated`, `keys_are_values` and `borrows`
  void* out;  // [rows, heads, head_size]
  // The layer's pages. Their address is read from GPU memory, so that a CUDA graph outlives them.
  void* const* pages;
  const gemcut_span* spans;
  const int32_t* tables;
  const int32_t* positions;  // [rows], for the rotary embedding
  const int32_t* slots;      // [rows], for gemcut_append: page * GEMCUT_PAGE_TOKENS + place, or -1 to skip
  const float* frequencies;  // [rotary_size / 2]
  const float* query_gain;   // [head_size]; null for no RMS norm of each head
  const float* key_gain;     // the same
  const float* sinks;        // [heads]: a score that takes weight and has no value; may be null
  float* parts;              // for gemcut_attend, [span_count, heads, shares, page width + GEMCUT_PART_TAIL]
  uint32_t* counters;        // the same, [span_count, heads]; zero before and after. Both unused with 1 share
  float scale;               // of scores; positive
  float soft_cap;            // scores become soft_cap * tanh(score / soft_cap); 0 for none
  float epsilon;
  float gain_offset;   // added to both gains
  float rotary_scale;  // of cosines and sines
  float key_scale;     // the cache holds keys / key_scale
  float value_scale;
  float sharpening;  // a query is multiplied by 1 + sharpening * log(1 + floor(position / sharpening_period))
  int32_t type;
  int32_t fp8;  // the cache holds E4M3 instead of `type`
  int32_t rows;
  int32_t span_count;
  int32_t heads;
  int32_t key_heads;
  int32_t head_size;    // a multiple of 8, at most 512
  int32_t rotary_size;  // leading dimensions that are rotated: a multiple of 4, or 0
  int32_t interleaved;  // they pair up as neighbours, and not as two halves
  int32_t window;       // tokens that one sees, itself included; 0 for all
  int32_t chunked;      // the window starts at a multiple of its length, and does not slide
  int32_t sharpening_period;
  int32_t sharpening_lead;  // added to the position first
  int32_t gated;            // each query is followed by a gate, whose sigmoid multiplies its head's output
  int32_t keys_are_values;  // qkv has no values: the keys serve, as they are before their norm
  int32_t normed_values;    // each value has an RMS norm without a gain
  int32_t borrows;          // qkv has only queries: an earlier layer has written the tokens to these pages
  int32_t shares;           // split-KV: the most blocks that share a decoding sequence's pages
  int32_t least_pages;      // in a share
};

// How one row's token is drawn. Each step means what transformers' does, and they come in this order.
struct gemcut_sampling {
  float penalty;  // for tokens seen before; 1 for none
  float temperature;
  int32_t top_k;  // 0 for none
  float top_p;    // 1 for none
  float min_p;    // 0 for none
};

GEMCUT_API int gemcut_abi();
GEMCUT_API const char* gemcut_status_text(int status);
// The architecture, such as 90, of the code that this device would run. Fails if there is none for it.
GEMCUT_API int gemcut_code_architecture(int device, int* architecture);

// Three schedules for the same product: for few rows, for Ampere and later, and for Hopper.
GEMCUT_API int gemcut_decode(const gemcut_matmul* call, const void* x, void* y, void* stream);
GEMCUT_API int gemcut_tiled(const gemcut_matmul* call, const void* x, void* y, void* stream);
GEMCUT_API int gemcut_wgmma(const gemcut_matmul* call, const void* x, void* y, void* stream);
// gemcut_tiled with scratch memory, [split, m, n rounded up to 16], if its tiling splits K, and else null.
GEMCUT_API int gemcut_tiled_split(const gemcut_matmul* call, const void* x, float* scratch, void* y,
                                  void* stream);

// 16-bit x[m, x_columns] in E4M3, with a scale for every 128 columns of a row; with `row_scale`, the same
// one for all of a row. codes is [m, x_columns rounded up to 128], each 16 in the order of a packed FP8
// weight. scales is [codes' columns / 128, m rounded up to 4].
GEMCUT_API int gemcut_quantize_rows(gemcut_queue queue, const void* x, int type, int64_t m, int64_t x_stride,
                                    int x_columns, int row_scale, uint8_t* codes, float* scales);

// The product of an FP8 weight with those two buffers, on Hopper. `call` describes the x that they came from.
GEMCUT_API int gemcut_w8a8(const gemcut_matmul* call, const uint8_t* codes, const float* scales, void* y,
                           void* stream);
// The same for a 4-bit weight, whose x must have been quantised with `row_scale`.
GEMCUT_API int gemcut_w4a8(const gemcut_matmul* call, const uint8_t* codes, const float* scales, void* y,
                           void* stream);

// The tiling that a Hopper kernel, such as GEMCUT_KERNEL_W8A8, takes on the device described. If the call has
// one, it is checked instead, and if that has 0 stages it gets as many as fit. Needs no GPU.
GEMCUT_API int gemcut_hopper_tiling(const gemcut_matmul* call, int kernel, int multiprocessors,
                                    int shared_bytes, gemcut_tiling* tiling);

// The best tiling for the tiled kernel on the call's device, which may split K. Launches nothing.
GEMCUT_API int gemcut_tiled_tiling(const gemcut_matmul* call, gemcut_tiling* tiling);

// The schedule that gemcut_decode takes for m <= 16 on the device described. Needs no GPU.
GEMCUT_API int gemcut_decode_schedule(const gemcut_matmul* call, int multiprocessors, int shared_bytes,
                                      int architecture, gemcut_schedule* schedule);

// out[16 * strips, k] = those strips of the weight, from first_strip on, rounded to 16 bits.
GEMCUT_API int gemcut_dequantize(gemcut_queue queue, const gemcut_weight* weight, int first_strip, int strips,
                                 int type, void* out);

// out[i, j] = x[i, order[j]] for 16-bit x of any strides, or 0 where that is not one of its k columns.
// A null order is 0, 1, 2, ... Rows of out are `columns` long, a multiple of 8.
GEMCUT_API int gemcut_gather(gemcut_queue queue, const void* x, int64_t row_stride, int64_t column_stride,
                             int k, const int32_t* order, void* out, int64_t m, int columns);

// The steps of gemcut_fusion as kernels of their own, on contiguous 16-bit matrices whose width is a
// multiple of 8. With `scales` it is a multiple of 128, and those and `out` get what gemcut_quantize_rows
// would make of the result. residual += through(x) unless x is null, and out = norm(residual).
GEMCUT_API int gemcut_add_and_normalize(gemcut_queue queue, const void* x, gemcut_norm through,
                                        void* residual, gemcut_norm norm, void* out, float* scales, int type,
                                        int m, int width);
// out[m, width] = activation(first half of x's columns) * second half.
GEMCUT_API int gemcut_gate(gemcut_queue queue, const void* x, void* out, float* scales, int activation,
                           int type, int m, int width);

// The first half of LoRA: inner[m, ranks] = x[m, k] down[ranks, k]^T * scales[ranks]. x and down are
// contiguous and 16-bit, and k and ranks are multiples of 8.
GEMCUT_API int gemcut_lora_down(gemcut_queue queue, const void* x, const void* down, const float* scales,
                                float* inner, int type, int m, int k, int ranks);
// The second half, added to y[m, n] in place. n is a multiple of 4.
GEMCUT_API int gemcut_lora_up(gemcut_queue queue, const gemcut_lora* lora, void* y, int type, int m, int n);

// Decoding, for spans of one token: head norms, rotary embedding, cache write and attention.
GEMCUT_API int gemcut_attend(gemcut_queue queue, const gemcut_attention* attention);
// Prefill, in two launches. The first norms and rotates queries in place, and writes keys and values to the
// cache. The second attends.
GEMCUT_API int gemcut_append(gemcut_queue queue, const gemcut_attention* attention);
GEMCUT_API int gemcut_prefill(gemcut_queue queue, const gemcut_attention* attention);
// The second launch on Hopper, for a 16-bit cache and heads of at most 256.
GEMCUT_API int gemcut_prefill_wgmma(gemcut_queue queue, const gemcut_attention* attention);

// Draws a token for each row of logits[m, vocabulary], as the greatest probability / noise, where noise is
// exponential and of the same shape. With null noise it takes the greatest score. seen[m, vocabulary] marks
// the tokens to penalise and gets the new ones; it may be null. A row that is no distribution sets *failed.
GEMCUT_API int gemcut_sample(gemcut_queue queue, const void* logits, int type,
                             const gemcut_sampling* settings, const float* noise, uint8_t* seen,
                             int64_t* tokens, int64_t* failed, int m, int vocabulary);

// From now on this thread's launches do not run, but are chained into `graph`, a cudaGraph_t. Null ends that.
// Unlike stream capture it puts no limits on other threads. CUTLASS's kernels are not recorded.
GEMCUT_API int gemcut_record(void* graph);
