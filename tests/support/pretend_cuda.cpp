// Two pretend GPUs in host memory, with the CUDA and cuBLAS calls that gemcut.blas makes, so that its
// bindings, its column-major arithmetic and its handling of failures are tested where there is no GPU.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>

extern "C" {

// The tests read and write these.
std::atomic<int64_t> allocations, bytes_sent, math_mode, last_error, sgemm_status, sgemm_device, copy_status;
std::atomic<int64_t> largest_allocation{INT64_MAX};

static thread_local int current;

static int remember(int status) { return status ? last_error = status : 0; }
int cudaGetLastError() { return last_error.exchange(0); }
const char* cudaGetErrorString(int status) { return status == 2 ? "out of memory" : "unknown error"; }
const char* cublasGetStatusString(int) { return "the function failed"; }

int cudaGetDeviceCount(int* count) { return *count = 2, 0; }
int cudaGetDevice(int* device) { return *device = current, 0; }
int cudaSetDevice(int device) { return current = device, 0; }
int cudaStreamSynchronize(void*) { return 0; }

int cudaMalloc(void** address, size_t bytes) {
  if (int64_t(bytes) > largest_allocation || posix_memalign(address, 256, bytes)) return remember(2);
  memset(*address, 0xff, bytes);  // NaNs
  return ++allocations, 0;
}

int cudaFree(void* address) { return free(address), --allocations, 0; }

int cudaMemcpyAsync(void* target, const void* source, size_t bytes, int kind, void*) {
  if (kind == 1) bytes_sent += bytes;
  memcpy(target, source, bytes);
  return remember(copy_status);
}

int cublasCreate_v2(void** handle) { return *handle = &allocations, 0; }
int cublasSetStream_v2(void* handle, void*) { return handle != &allocations; }
int cublasSetMathMode(void*, int mode) { return math_mode = mode, 0; }

int cublasSgemm_v2_64(void*, int ta, int tb, int64_t m, int64_t n, int64_t k, const float* alpha,
                      const float* a, int64_t lda, const float* b, int64_t ldb, const float* beta, float* c,
                      int64_t ldc) {
  if (lda < (ta ? k : m) || ldb < (tb ? n : k) || ldc < m || std::min({m, n, k}) < 1) return 7;
  sgemm_device = current;
  for (int64_t j = 0; j < n; ++j) {
    for (int64_t i = 0; i < m; ++i) {
      double sum = 0;
      for (int64_t l = 0; l < k; ++l) {
        sum += double(ta ? a[l + i * lda] : a[i + l * lda]) * (tb ? b[j + l * ldb] : b[l + j * ldb]);
      }
      c[i + j * ldc] = *alpha * sum + (*beta == 0 ? 0 : *beta * c[i + j * ldc]);
    }
  }
  return sgemm_status;
}
}
