// The compiled shim: calls the core's matmuls with less host time than ctypes takes.
//
// It knows each one only by its address, so it links no core and holds no kernel. It needs no CUDA header.
// Under a CPU build of torch it allocates on the CPU and passes no stream, which is how it is tested there.

#include <ATen/EmptyTensor.h>
#include <ATen/cuda/EmptyTensor.h>
#include <torch/csrc/autograd/python_variable.h>

// From torch's stable C interface.
extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t device, void** stream);

namespace {

using Matmul = int (*)(const void* call, const void* x, void* y, void* stream);
using Address = std::optional<uintptr_t>;  // None is null, as in ctypes

void* pointer(Address address) { return reinterpret_cast<void*>(address.value_or(0)); }

// A launch blocks when the GPU's queue is full, so other threads may run meanwhile.
int launch(uintptr_t matmul, const void* call, const void* x, void* y, void* stream) {
  const py::gil_scoped_release unlocked;
  return reinterpret_cast<Matmul>(matmul)(call, x, y, stream);
}

#ifdef GEMCUT_TORCH_HAS_CUDA
at::TensorBase allocate(at::IntArrayRef shape, at::ScalarType type, at::Device device) {
  return at::detail::empty_cuda(shape, type, device, std::nullopt);
}

void* current_stream(at::Device device) {
  void* stream = nullptr;
  TORCH_CHECK(aoti_torch_get_current_cuda_stream(device.index(), &stream) == 0, "no stream on ", device);
  return stream;
}
#else
at::TensorBase allocate(at::IntArrayRef shape, at::ScalarType type, at::Device) {
  return at::detail::empty_cpu(shape, type);
}

void* current_stream(at::Device) { return nullptr; }
#endif

// What ctypes makes of the function at this address.
py::cpp_function function(uintptr_t matmul) {
  return [matmul](Address call, Address x, Address y, Address stream) {
    return launch(matmul, pointer(call), pointer(x), pointer(y), pointer(stream));
  };
}

// NativeWeight.shortcut's closure. It takes an x whose shape, type and device the caller has checked.
py::cpp_function shortcut(uintptr_t matmul, py::object call, std::vector<int64_t> shape, py::function fail) {
  const auto call_address = call.attr("address").cast<uintptr_t>();
  return [matmul, call, call_address, shape, fail](const at::Tensor& x) -> py::object {
    HANDLE_TH_ERRORS  // so that running out of memory raises torch's own error
        const void* x_address = x.const_data_ptr();
    if (reinterpret_cast<uintptr_t>(x_address) % 16 != 0 || !x.is_contiguous()) return py::none();
    at::Tensor y = allocate(shape, x.scalar_type(), x.device());
    void* stream = current_stream(x.device());
    if (int status = launch(matmul, pointer(call_address), x_address, y.data_ptr(), stream)) fail(status);
    return py::cast(std::move(y));
    END_HANDLE_TH_ERRORS_PYBIND
  };
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("function", function);
  module.def("shortcut", shortcut);
}
