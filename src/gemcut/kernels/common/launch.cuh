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

template <typename T>
struct Tag {
  using Type = T;
};

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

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
    return launch(kKernel, {grid, unsigned(threads), unsigned(shared_bytes), unsigned(cluster)},
                  arguments...);
  }

 private:
  struct Shape {
    dim3 grid;
    unsigned threads, shared_bytes, cluster;
  };

  // Converts the arguments to the kernel's own types, since CUDA takes them as bare bytes.
  template <typename... Parameters>
  int launch(void (*kernel)(Parameters...), const Shape& shape,
             const typename Tag<Parameters>::Type&... arguments) const {
    void* addresses[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
    return submit(reinterpret_cast<const void*>(kernel), shape, addresses);
  }

  int prepare(const void* kernel) const;
  int submit(const void* kernel, const Shape& shape, void** arguments) const;
  int add_to_graph(const void* kernel, const Shape& shape, void** arguments) const;
  // Code for older GPUs has no wait in it, even when a newer one runs it.
  bool overlaps() const { return queue_.overlap && device_.code >= 90; }

  gemcut_queue queue_;
  Device device_{};
  int previous_ = -1;
  int status_ = 0;
};

// Calls body(Tag<T>()) for a 16-bit type.
template <typename Body>
int with_type(int type, Body body) {
  if (type == GEMCUT_FLOAT16) return body(Tag<half>());
  if (type == GEMCUT_BFLOAT16) return body(Tag<bfloat16>());
  return GEMCUT_BAD_ARGUMENT;
}

}  // namespace gemcut
