#include <mutex>
#include <utility>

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

// The graph that gemcut_record named, and its latest kernel.
thread_local cudaGraph_t recording = nullptr;
thread_local cudaGraphNode_t last_node = nullptr;

// Whether a graph can hold a programmatic dependent launch. Before CUDA 12.3 capturing one fails.
bool has_edge_data() {
  static const bool has = [] {
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess && version >= 12030;
  }();
  return has;
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  return cudaStreamIsCapturing(stream, &status) == cudaSuccess && status != cudaStreamCaptureStatusNone;
}

int connect(cudaGraphNode_t from, cudaGraphNode_t to, bool overlaps) {
#if CUDART_VERSION >= 12030
#if CUDART_VERSION >= 13000
  const auto add = cudaGraphAddDependencies;
#else
  const auto add = cudaGraphAddDependencies_v2;
#endif
  cudaGraphEdgeData edge{};
  if (overlaps)
    edge.from_port = cudaGraphKernelNodePortProgrammatic, edge.type = cudaGraphDependencyTypeProgrammatic;
  if (has_edge_data()) return add(recording, &from, &to, &edge, 1);
#endif
#if CUDART_VERSION >= 13000
  return cudaErrorInsufficientDriver;
#else
  return cudaGraphAddDependencies(recording, &from, &to, 1);
#endif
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

int Launcher::submit(const void* kernel, const Shape& shape, void** arguments) const {
  if (recording != nullptr) return add_to_graph(kernel, shape, arguments);
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{shape.grid, dim3(shape.threads), shape.shared_bytes, cudaStream_t(queue_.stream),
                            attributes};
  if (overlaps() && (has_edge_data() || !is_capturing(config.stream))) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {shape.cluster, 1, 1};
  }
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

int Launcher::add_to_graph(const void* kernel, const Shape& shape, void** arguments) const {
  const cudaKernelNodeParams call{const_cast<void*>(kernel), shape.grid, dim3(shape.threads),
                                  shape.shared_bytes,        arguments,  nullptr};
  cudaGraphNode_t node;
  if (int failure = cudaGraphAddKernelNode(&node, recording, nullptr, 0, &call)) return failure;
  if (shape.cluster > 1) {
    cudaKernelNodeAttrValue value{};
    value.clusterDim = {shape.cluster, 1, 1};
    if (int failure = cudaGraphKernelNodeSetAttribute(node, cudaLaunchAttributeClusterDimension, &value)) {
      return failure;
    }
  }
  const cudaGraphNode_t previous = std::exchange(last_node, node);
  return previous == nullptr ? 0 : connect(previous, node, overlaps());
}

}  // namespace gemcut

int gemcut_abi() { return GEMCUT_ABI; }

int gemcut_record(void* graph) {
  gemcut::recording = cudaGraph_t(graph), gemcut::last_node = nullptr;
  return 0;
}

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
