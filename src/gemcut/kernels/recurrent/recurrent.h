// The C ABI of the kernels for recurrent layers. core/recurrent.py mirrors it; a change to either raises
// GEMCUT_ABI.
//
// Each head keeps a float32 matrix S[key_size, value_size]. A token's query q, key k and value v are SiLUs of
// a causal depthwise convolution, and dt = softplus(its step + step_bias). S first decays by
// exp(-exp(log_rate) dt). Then
//   Gated DeltaNet   S += k (v - k S)^T sigmoid(beta)   out = norm(q S) silu(gate), with q and k of unit
//   length Mamba-2          S += k v^T dt                      out = norm((q S + skip v) silu(gate))
#pragma once

#include "../gemcut.h"

#define GEMCUT_TAPS 4  // of the convolution
#define GEMCUT_MOST_HEAD_SIZE 128
#define GEMCUT_MOST_NORM_WIDTH 8192
#define GEMCUT_CHUNK_TOKENS 64
// Scratch for each chunk: the queries or the keys of a key head, 64 values of a head, and a head's couplings.
#define GEMCUT_VECTORS_BYTES 17408
#define GEMCUT_VALUES_BYTES 8192
#define GEMCUT_COUPLINGS_BYTES 10752

enum { GEMCUT_DELTA_NET, GEMCUT_MAMBA };

// Some columns of a 16-bit matrix, as [rows, key_heads, what belongs to one key head].
struct gemcut_columns {
  const void* first;
  int32_t row_stride;
  int32_t head_stride;
};

// All the new tokens of one sequence.
struct gemcut_run {
  int32_t first;   // row of the batch
  int32_t tokens;  // 0 for a run that only fills the grid
  int32_t cached;  // tokens of the sequence that come before it
  int32_t source;  // the slot of the state after those, or -1 for zeros
  int32_t first_chunk;
  int32_t chunks;
};

// Up to GEMCUT_CHUNK_TOKENS consecutive tokens of a run. Only its last row may have a target.
struct gemcut_chunk {
  int32_t first;
  int32_t tokens;  // 0 for a chunk that only fills the grid
  int32_t run;
};

// One layer over a ragged batch. A slot holds every head's S, and then the convolution's last inputs as
// [GEMCUT_TAPS, channels], with those of token i in row i % GEMCUT_TAPS.
struct gemcut_recurrence {
  // Their addresses and strides are multiples of 4 elements. Only these six may come from the kernel just
  // before.
  gemcut_columns queries;
  gemcut_columns keys;
  gemcut_columns values;
  gemcut_columns gates;
  gemcut_columns steps;  // these two have one value a head, and need no alignment
  gemcut_columns betas;  // Gated DeltaNet's alone
  void* out;             // [rows, heads, value_size]
  // The layer's slots. Their address is read from GPU memory, so that a CUDA graph outlives them.
  float* const* slots;
  const gemcut_run* runs;
  const gemcut_chunk* chunks;
  // [rows]: the slot that gets the state after each row, or -1. Only a run's last may be its source, and in
  // gemcut_recurrent_step only if it has one token.
  const int32_t* targets;
  const float* taps;        // [channels, GEMCUT_TAPS], the oldest input's first
  const float* tap_biases;  // [channels]; may be null
  const float* log_rates;   // [heads]
  const float* step_biases;
  const float* skips;      // Mamba's alone
  const float* gains;      // [value_size], or Mamba's [heads, value_size]
  void* vectors;           // scratch for prefill, [chunk_count, key_heads, 2]
  void* convolved_values;  // the same, [chunk_count, heads, value_size / 64 rounded up]
  void* couplings;         // the same, [chunk_count, heads]
  float epsilon;
  float least_step;  // dt is clamped to these
  float most_step;
  int32_t kind;
  int32_t type;
  int32_t rows;
  int32_t run_count;
  int32_t chunk_count;
  int32_t heads;
  int32_t key_heads;  // each serves heads / key_heads consecutive heads
  int32_t key_size;   // both are multiples of 8, at most GEMCUT_MOST_HEAD_SIZE
  int32_t value_size;
  int32_t query_channel;  // the first, among the convolution's
  int32_t key_channel;
  int32_t value_channel;
  int32_t norm_width;  // how many outputs share one RMS norm
  int32_t finishes;    // gemcut_recurrent_step applies the gate and the norm itself. For Gated DeltaNet
};

// Decoding, a token at a time: the convolution, the update of the state, and perhaps the gated norm.
GEMCUT_API int gemcut_recurrent_step(gemcut_queue queue, const gemcut_recurrence* call);

// Prefill, these three in turn: the convolution; the `couplings` among each chunk's tokens; and the walk of
// the states over the chunks.
GEMCUT_API int gemcut_recurrent_convolve(gemcut_queue queue, const gemcut_recurrence* call);
GEMCUT_API int gemcut_recurrent_couple(gemcut_queue queue, const gemcut_recurrence* call);
GEMCUT_API int gemcut_recurrent_scan(gemcut_queue queue, const gemcut_recurrence* call);

// The gate and the norm, on every row of `out` in place.
GEMCUT_API int gemcut_recurrent_norm(gemcut_queue queue, const gemcut_recurrence* call);
