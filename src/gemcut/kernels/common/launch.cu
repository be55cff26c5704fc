#include <mutex>

#include "launch.cuh"

namespace gemcut {
namespace {

// Never launched: its attributes tell which of the compiled architectures the driver picked.
__global__ void marker() {}

int describe(int index, Device& device) {
  cudaFuncAttributes attributes;
  if (int failure = cudaFuncGetAttributes(&attributes, marker)) return failure;
  device.code = attributes.ptxVersion;
  if (int failure = cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, index)) {
    return failure;
  }
  return cudaDeviceGetAttribute(&device.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
}

}  // namespace

Launcher::Launcher(const gemcut_queue& queue) : queue_(queue) {
  static struct {
    std::once_flag once;
    Device device;
    int status;
  } known[kMaxDevices];

  int current;
  status_ =
      queue.device < 0 || queue.device >= kMaxDevices ? int(GEMCUT_BAD_ARGUMENT) : cudaGetDevice(&current);
  if (status_ == 0 && current != queue.device && (status_ = cudaSetDevice(queue.device)) == 0) {
    previous_ = current;
  }
  if (status_ != 0) return;
  auto& entry = known[queue.device];
  std::call_once(entry.once, [&] { entry.status = describe(queue.device, entry.device); });
  device_ = entry.device;
  status_ = entry.status;
}

Launcher::~Launcher() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

int Launcher::prepare(const void* kernel) const {
  cudaFuncAttributes attributes;
  if (int failure = cudaFuncGetAttributes(&attributes, kernel)) return failure;
  // Kernels can share a multiprocessor only if they agree on how much of its L1 is shared memory.
  if (int failure = cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                         cudaSharedmemCarveoutMaxShared)) {
    return failure;
  }
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              device_.shared_bytes - int(attributes.sharedSizeBytes));
}

}  // namespace gemcut

int gemcut_abi() { return GEMCUT_ABI; }

int gemcut_code_architecture(int device, int* architecture) {
  const gemcut::Launcher launcher({nullptr, device, 0});
  *architecture = launcher.device().code;
  return launcher.status();
}

const char* gemcut_status_text(int status) {
  if (status == GEMCUT_BAD_ARGUMENT) return "the core was given an argument that it cannot take";
  if (status == GEMCUT_UNSUPPORTED_DEVICE) return "the core was not compiled with this kernel for this GPU";
  return cudaGetErrorString(cudaError_t(status));
}
