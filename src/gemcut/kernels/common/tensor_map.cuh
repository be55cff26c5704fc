// Tensor maps, by which Hopper's copy engine (TMA) loads and stores boxes of a tensor of three axes.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace gemcut::hopper {

// An axis of a tensor, and the extent of a box along it.
struct Axis {
  int64_t size = 1;
  int box = 1;
  int64_t stride_bytes = 16;  // unused for the fastest axis
};

inline auto find_encoder() {
  void* found = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault);
#endif
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
}

// A swizzle spans the box's rows, which are then of 32, 64 or 128 bytes.
inline bool encode(CUtensorMap& map, const void* data, int element_bytes, bool swizzled, Axis a, Axis b,
                   Axis c = {}) {
  static const auto encoder = find_encoder();
  const cuuint64_t sizes[] = {cuuint64_t(a.size), cuuint64_t(b.size), cuuint64_t(c.size)};
  const cuuint64_t strides[] = {cuuint64_t(b.stride_bytes), cuuint64_t(c.stride_bytes)};
  const cuuint32_t box[] = {cuuint32_t(a.box), cuuint32_t(b.box), cuuint32_t(c.box)}, steps[] = {1, 1, 1};
  const auto type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                    : element_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                         : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  const auto swizzle = !swizzled                      ? CU_TENSOR_MAP_SWIZZLE_NONE
                       : a.box * element_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
                       : a.box * element_bytes == 64  ? CU_TENSOR_MAP_SWIZZLE_64B
                                                      : CU_TENSOR_MAP_SWIZZLE_32B;
  return encoder != nullptr &&
         encoder(&map, type, 3, const_cast<void*>(data), sizes, strides, box, steps,
                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

// Runs encode_all(). The driver's encoder wants a context, which a new thread gets only with its first real
// call.
template <typename EncodeAll>
bool encode_on(int device, EncodeAll encode_all) {
  return encode_all() || (cudaSetDevice(device) == 0 && encode_all());
}

}  // namespace gemcut::hopper
