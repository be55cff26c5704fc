// The matmul kernels as one XLA custom call, which backend/jax/native.py makes. Host code only.
#include <cuda_runtime.h>
#include <xla/ffi/api/ffi.h>

#include <cstring>
#include <string>
#include <string_view>

#include "../gemcut.h"

namespace {

namespace ffi = xla::ffi;
using Input = ffi::AnyBuffer;
using Output = ffi::Result<ffi::AnyBuffer>;

// An operand that is not needed comes empty.
template <typename T>
T* address(const ffi::AnyBuffer& buffer) {
  return buffer.element_count() == 0 ? nullptr : static_cast<T*>(buffer.untyped_data());
}

// `floats` is scratch memory: x's scales for w8a8, or the tiled kernel's sums where it splits K.
int launch(std::string_view kernel, const gemcut_matmul& call, const void* x, void* y, bool row_scale,
           uint8_t* x_codes, float* floats, void* stream) {
  if (kernel == "decode") return gemcut_decode(&call, x, y, stream);
  if (kernel == "tiled") return gemcut_tiled_split(&call, x, floats, y, stream);
  if (kernel == "wgmma") return gemcut_wgmma(&call, x, y, stream);
  if (kernel != "w8a8") return GEMCUT_BAD_ARGUMENT;
  const int status = gemcut_quantize_rows({stream, call.device, call.overlap}, x, call.type, call.m,
                                          call.x_stride, call.x_columns, row_scale, x_codes, floats);
  return status != 0 ? status : gemcut_w8a8(&call, x_codes, floats, y, stream);
}

// `fields` is a gemcut_matmul that lacks only its pointers and its device.
ffi::Error multiply(void* stream, Input x, Input codes, Input scales, Input row_scales, Input bias, Output y,
                    Output x_codes, Output floats, std::string_view kernel, ffi::Span<const uint8_t> fields,
                    int32_t abi, bool row_scale) {
  gemcut_matmul call;
  if (abi != GEMCUT_ABI || fields.size() != sizeof call) {
    return ffi::Error::InvalidArgument("gemcut: this program was traced with another gemcut; trace it again");
  }
  std::memcpy(&call, fields.begin(), sizeof call);
  call.weight.codes = address<uint8_t>(codes);
  call.weight.scales = address<uint8_t>(scales);
  call.weight.row_scales = address<float>(row_scales);
  call.bias = address<void>(bias);

  int status = cudaGetDevice(&call.device);  // XLA has made the stream's device current
  if (status == 0) {
    status = launch(kernel, call, address<void>(x), address<void>(*y), row_scale, address<uint8_t>(*x_codes),
                    address<float>(*floats), stream);
  }
  if (status == 0) return ffi::Error::Success();
  return ffi::Error::Internal("gemcut: the " + std::string(kernel) +
                              " kernel failed: " + gemcut_status_text(status));
}

}  // namespace

GEMCUT_API XLA_FFI_Error* gemcut_xla_matmul(XLA_FFI_CallFrame* frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(gemcut_xla_matmul, multiply,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .Arg<Input>()
                                  .Arg<Input>()
                                  .Arg<Input>()
                                  .Arg<Input>()
                                  .Arg<Input>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<ffi::Span<const uint8_t>>("fields")
                                  .Attr<int32_t>("abi")
                                  .Attr<bool>("row_scale"),
                              {ffi::Traits::kCmdBufferCompatible});  // XLA may capture it in a CUDA graph
