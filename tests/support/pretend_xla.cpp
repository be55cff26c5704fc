// kernels/jax/ffi.cu for XLA's CPU backend, with its kernels handed to a function that the test sets.
#include <xla/ffi/api/ffi.h>

template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<void*>> {
  using Type = void*;
  template <typename... Ignored>
  static std::optional<Type> Decode(Ignored&&...) {
    return nullptr;
  }
};

static int cudaGetDevice(int* device) { return *device = 0; }

#include "jax/ffi.cu"

extern "C" {
int (*pretend_kernel)(const char* name, const gemcut_matmul* call, const void* x, void* y);
int pretend_row_scale;
}

const char* gemcut_status_text(int) { return "as the test wished"; }
int gemcut_decode(const gemcut_matmul* call, const void* x, void* y, void*) {
  return pretend_kernel("decode", call, x, y);
}
int gemcut_tiled_split(const gemcut_matmul* call, const void* x, float* scratch, void* y, void*) {
  if ((call->tiling.split > 1) != (scratch != nullptr)) return GEMCUT_BAD_ARGUMENT;
  if (scratch) std::fill_n(scratch, call->tiling.split * call->m * ((call->weight.n + 15) / 16 * 16), 1.0f);
  return pretend_kernel("tiled", call, x, y);
}
int gemcut_wgmma(const gemcut_matmul* call, const void* x, void* y, void*) {
  return pretend_kernel("wgmma", call, x, y);
}

// Fills both buffers to their ends, and passes x on unquantised by leaving its address in the first.
int gemcut_quantize_rows(gemcut_queue, const void* x, int, int64_t m, int64_t, int x_columns, int row_scale,
                         uint8_t* codes, float* scales) {
  const int tiles = (x_columns + 127) / 128;
  std::fill_n(codes, m * tiles * 128, 0);
  std::fill_n(scales, tiles * ((m + 3) / 4 * 4), 1.0f);
  std::memcpy(codes, &x, sizeof x);
  pretend_row_scale = row_scale;
  return 0;
}
int gemcut_w8a8(const gemcut_matmul* call, const uint8_t* codes, const float*, void* y, void*) {
  return pretend_kernel("w8a8", call, *reinterpret_cast<const void* const*>(codes), y);
}
