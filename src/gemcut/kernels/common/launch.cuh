// The host side of every kernel: the right device, its limits, and the launch itself.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "numbers.cuh"

namespace gemcut {

constexpr int kMaxDevices = 64;

struct Device {
  int multiprocessors;
  int shared_bytes;  // the most that one block may have
  int code;          // the architecture that the running code was compiled for, such as 90
};

// Makes a queue's device current for as long as it lives.
class Launcher {
 public:
  explicit Launcher(const gemcut_queue& queue);
  ~Launcher();
  Launcher(const Launcher&) = delete;

  int status() const { return status_; }
  const Device& device() const { return device_; }

  template <auto kKernel, typename... Arguments>
  int run(dim3 grid, int threads, int shared_bytes, int cluster, const Arguments&... arguments) const {
    if (status_ != 0) return status_;
    static std::atomic<bool> prepared[kMaxDevices];
    if (!prepared[queue_.device].load(std::memory_order_acquire)) {
      if (int failure = prepare(reinterpret_cast<const void*>(kKernel))) return failure;
      prepared[queue_.device].store(true, std::memory_order_release);
    }
    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config{grid, dim3(threads), size_t(shared_bytes), cudaStream_t(queue_.stream),
                              attributes};
    // Code for older GPUs has no wait in it, even when a newer one runs it.
    if (queue_.overlap && device_.code >= 90) {
      attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (cluster > 1) {
      attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
      attributes[config.numAttrs++].val.clusterDim = {unsigned(cluster), 1, 1};
    }
    return cudaLaunchKernelEx(&config, kKernel, arguments...);
  }

 private:
  int prepare(const void* kernel) const;

  gemcut_queue queue_;
  Device device_{};
  int previous_ = -1;
  int status_ = 0;
};

template <typename T>
struct Tag {
  using Type = T;
};

// Calls body(Tag<T>()) for a 16-bit type.
template <typename Body>
int with_type(int type, Body body) {
  if (type == GEMCUT_FLOAT16) return body(Tag<half>());
  if (type == GEMCUT_BFLOAT16) return body(Tag<bfloat16>());
  return GEMCUT_BAD_ARGUMENT;
}

}  // namespace gemcut
