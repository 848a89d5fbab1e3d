#include "tests/bench/runtime.h"

#include <cuda_runtime_api.h>

#define FIND(name) auto* const driver_##name = thin_runtime.find<decltype(name)>(#name)

const ThinRuntime thin_runtime;

namespace {

FIND(cuCtxGetDevice);
FIND(cuEventCreate);
FIND(cuEventQuery);
FIND(cuEventRecord);
FIND(cuEventSynchronize);
FIND(cuStreamWaitEvent);
auto* const driver_cuEventDestroy =
    thin_runtime.find<decltype(cuEventDestroy_v2)>("cuEventDestroy");

/// The two APIs number alike all the errors that the peers look at.
cudaError_t error(CUresult result) { return static_cast<cudaError_t>(result); }

}  // namespace

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  CUdeviceptr address = 0;
  const CUresult result = thin_runtime.malloc(&address, bytes);
  *pointer = reinterpret_cast<void*>(address);
  return error(result);
}

cudaError_t cudaFree(void* pointer) {
  return error(thin_runtime.free(reinterpret_cast<CUdeviceptr>(pointer)));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return error(driver_cuEventCreate(event, flags));
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return error(driver_cuEventRecord(event, stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return error(driver_cuStreamWaitEvent(stream, event, flags));
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return error(driver_cuEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return error(driver_cuEventSynchronize(event));
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return error(driver_cuEventDestroy(event)); }
cudaError_t cudaGetDevice(int* device) { return error(driver_cuCtxGetDevice(device)); }
cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }

// No error is sticky here, and the peers ask for these texts only to build their exceptions.
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorName(cudaError_t /*error*/) { return "CUDA error"; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "the driver refused"; }
