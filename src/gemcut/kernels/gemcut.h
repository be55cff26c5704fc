// The C ABI of libgemcut_core.so. core/abi.py mirrors it; a change to either raises GEMCUT_ABI.
//
// m, n and k count tokens, outputs and inputs. Strides are in elements unless their name says bytes.
// A launch goes to the given queue, allocates nothing and waits for nothing. Each returns 0, a
// cudaError_t, or one of the negative codes below.
#pragma once

#include <stdint.h>

#define GEMCUT_ABI 1
#define GEMCUT_API extern "C" __attribute__((visibility("default")))

enum { GEMCUT_BAD_ARGUMENT = -1, GEMCUT_UNSUPPORTED_DEVICE = -2 };
enum { GEMCUT_FLOAT16, GEMCUT_BFLOAT16, GEMCUT_FLOAT32 };
enum { GEMCUT_INT4, GEMCUT_FP8, GEMCUT_NVFP4 };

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
  int32_t scale_type;
  int32_t zeros_offset;  // bytes from a group's scales to its zero points; 0 if there are none
  int32_t divides;  // row scales are divisors
};

// How the decode kernel spreads over the device.
struct gemcut_schedule {
  int32_t clusters;  // they share the outputs
  int32_t split;     // blocks in a cluster; they share K
  int32_t slots;     // depth of the weight ring
  int32_t stages;    // depth of the activation ring
  int32_t in_flight;
  int32_t late;
};

GEMCUT_API int gemcut_abi();
GEMCUT_API const char* gemcut_status_text(int status);
// The architecture, such as 90, of the code that this device would run. Fails if there is none for it.
GEMCUT_API int gemcut_code_architecture(int device, int* architecture);

// y[m, n] = x[m, x_columns] W^T + bias. Rows of x are 16-byte aligned, x_columns is a multiple of 8,
// and later columns count as zero. bias may be null. So may schedule, which is for tuning.
GEMCUT_API int gemcut_decode(gemcut_queue queue, const gemcut_weight* weight, int type, const void* x,
                             int64_t x_stride, int x_columns, const void* bias, int bias_type, void* y,
                             int64_t m, const gemcut_schedule* schedule);

// The schedule that gemcut_decode takes for m <= 16 on the device described. Needs no GPU.
GEMCUT_API int gemcut_decode_schedule(const gemcut_weight* weight, int m, int multiprocessors,
                                      int shared_bytes, int clusters, gemcut_schedule* schedule);

// out[16 * strips, k] = those strips of the weight, from first_strip on, rounded to 16 bits.
GEMCUT_API int gemcut_dequantize(gemcut_queue queue, const gemcut_weight* weight, int first_strip, int strips,
                                 int type, void* out);

// out[i, j] = x[i, order[j]] for 16-bit x of any strides, or 0 where that is not one of its k columns.
// A null order is 0, 1, 2, ... Rows of out are `columns` long, a multiple of 8.
GEMCUT_API int gemcut_gather(gemcut_queue queue, const void* x, int64_t row_stride, int64_t column_stride,
                             int k, const int32_t* order, void* out, int64_t m, int columns);
