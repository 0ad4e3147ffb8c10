// HIP's functions, under AMD's declarations, over those of cuda.cpp.
#include <cuda.h>
#include <hip/hip_runtime_api.h>

hipError_t hipMemcpyDtoHAsync(void* to, hipDeviceptr_t from, size_t bytes, hipStream_t stream) {
  return hipError_t(cuMemcpyDtoHAsync(to, CUdeviceptr(from), bytes, CUstream(stream)));
}

hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, const void* from, size_t bytes,
                              hipStream_t stream) {
  return hipError_t(cuMemcpyHtoDAsync(CUdeviceptr(to), from, bytes, CUstream(stream)));
}

hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char value, size_t bytes,
                            hipStream_t stream) {
  return hipError_t(cuMemsetD8Async(CUdeviceptr(to), value, bytes, CUstream(stream)));
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  return hipError_t(cuStreamSynchronize(CUstream(stream)));
}

hipError_t hipDrvGetErrorString(hipError_t error, const char** text) {
  return hipError_t(cuGetErrorString(CUresult(error), text));
}
