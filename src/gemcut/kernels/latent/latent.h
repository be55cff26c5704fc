// The C ABI of the kernels for multi-head latent attention (MLA). core/latent.py mirrors it; a change to
// either raises GEMCUT_ABI.
//
// A token's cache entry is one latent and one rotated key, which all heads share. The caller folds the keys'
// up-projection into the queries, and applies the values' to the result. So here the latents are both the
// keys and the values.
#pragma once

#include "../gemcut.h"

// A layer's cache is [pages, GEMCUT_PAGE_TOKENS, these two], where smaller ones are padded with zeros.
#define GEMCUT_LATENT_WIDTH 512
#define GEMCUT_ROTARY_WIDTH 64
#define GEMCUT_LATENT_ROWS 32  // pairs of a token and a head that a block takes

#define GEMCUT_MOST_KEY_SIZE 256

// The packed up-projection, whose rows are each head's keys and then its values.
struct gemcut_latent_projection {
  gemcut_weight weight;
  const void* x;  // [rows, heads, key_size] for gemcut_latent_absorb, or else [rows, heads, latent_size]
  void* out;      // [heads, rows, latent_size] for that, or else [rows, heads, value_size]
  int32_t x_row_stride;
  int32_t x_head_stride;
  int32_t type;
  int32_t rows;
  int32_t heads;
  int32_t key_size;  // these two are multiples of 16
  int32_t value_size;
  int32_t latent_size;
};

// One layer over some spans of a ragged batch.
struct gemcut_latent_attention {
  // For gemcut_latent_append.
  const void* compressed;  // [rows, query_rank + latent_size + rotary_size]
  void* normed_queries;    // [rows, query_rank]; null if the first columns are the queries themselves
  const float* query_gain;
  const float* latent_gain;
  // For gemcut_latent_attend.
  const void* absorbed;  // [heads, rows, latent_size]
  const void* rotary;    // each head's last rotary_size values of the queries, not yet rotated
  void* out;             // [rows, heads, latent_size]
  float* parts;  // with several shares, [span_count, heads, shares, GEMCUT_LATENT_WIDTH + GEMCUT_PART_TAIL]
  // As in gemcut_attention.
  void* const* pages;
  const gemcut_span* spans;
  const int32_t* tables;
  const int32_t* positions;
  const float* frequencies;
  float scale;
  float rotary_scale;
  float query_epsilon;
  float latent_epsilon;
  int32_t type;
  int32_t rows;
  int32_t span_count;
  int32_t span_tokens;  // at most: 1 or GEMCUT_SPAN_TOKENS
  int32_t heads;
  int32_t query_rank;  // these three are multiples of 8
  int32_t latent_size;
  int32_t rotary_size;
  int32_t rotary_row_stride;
  int32_t rotary_head_stride;
  int32_t interleaved;  // dimensions come paired as neighbours. The cache has them as two halves either way
  int32_t shares;       // split-KV, for spans of one token
};

// Norms the queries' and the cache's latents, rotates the key, and writes the cache.
GEMCUT_API int gemcut_latent_append(gemcut_queue queue, const gemcut_latent_attention* attention);
// Before and after the attention.
GEMCUT_API int gemcut_latent_absorb(gemcut_queue queue, const gemcut_latent_projection* projection);
GEMCUT_API int gemcut_latent_expand(gemcut_queue queue, const gemcut_latent_projection* projection);
// Attends, and with several shares merges them in a second launch.
GEMCUT_API int gemcut_latent_attend(gemcut_queue queue, const gemcut_latent_attention* attention);
