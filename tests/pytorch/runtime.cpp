// The stand-in runtime's start, errors and devices. A device has the driver's memory, and otherwise
// the shape of an A100.
#include "tests/pytorch/runtime.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

namespace stand_in {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

/// Newer versions of two calls take a context.
constexpr int cuda_12 = 12000;

CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

cudaDeviceProp shape_of_an_a100() {
  cudaDeviceProp shape{};
  shape.major = 8;
  shape.warpSize = 32;
  shape.multiProcessorCount = 108;
  shape.l2CacheSize = 40 << 20;
  shape.maxThreadsPerBlock = shape.maxThreadsDim[0] = shape.maxThreadsDim[1] = 1024;
  shape.maxThreadsDim[2] = 64;
  shape.maxGridSize[0] = 0x7FFFFFFF;
  shape.maxGridSize[1] = shape.maxGridSize[2] = 65535;
  shape.maxThreadsPerMultiProcessor = 2048;
  shape.maxBlocksPerMultiProcessor = 32;
  shape.regsPerBlock = shape.regsPerMultiprocessor = 65536;
  shape.sharedMemPerBlock = 48 << 10;
  shape.sharedMemPerBlockOptin = 163 << 10;
  shape.sharedMemPerMultiprocessor = 164 << 10;
  shape.unifiedAddressing = shape.canMapHostMemory = shape.managedMemory = 1;
  shape.memoryPoolsSupported = shape.cooperativeLaunch = 1;
  return shape;
}

}  // namespace

void* entry_point(const char* name, int version) {
  static auto* const look_up = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (driver == nullptr) {
      std::fprintf(stderr, "stand-in runtime: %s\n", dlerror());
      std::abort();
    }
    return reinterpret_cast<decltype(&cuGetProcAddress)>(dlsym(driver, "cuGetProcAddress_v2"));
  }();
  void* found = nullptr;
  look_up(name, &found, version, 0, nullptr);
  return found != nullptr ? found : reinterpret_cast<void*>(not_supported);
}

cudaError_t finish(CUresult result) {
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

CUresult start_driver() {
  static const CUresult result = DRIVER(cuInit)(0);
  return result;
}

CUresult use_device(int device) {
  static std::mutex mutex;
  static auto* primaries = new std::map<int, CUcontext>;
  if (const CUresult result = start_driver()) return result;
  const std::lock_guard locked(mutex);
  CUcontext& primary = (*primaries)[device];
  if (primary == nullptr) {
    if (const CUresult result = DRIVER(cuDevicePrimaryCtxRetain)(&primary, device)) return result;
  }
  return DRIVER(cuCtxSetCurrent)(primary);
}

CUresult bind_context() {
  CUcontext current = nullptr;
  if (const CUresult result = start_driver()) return result;
  DRIVER(cuCtxGetCurrent)(&current);
  return current != nullptr ? CUDA_SUCCESS : use_device(0);
}

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
const char* cudaGetErrorString(cudaError_t error) {
  const char* text = "unknown error";
  DRIVER(cuGetErrorString)(static_cast<CUresult>(error), &text);
  return text;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  return finish(DRIVER(cuDriverGetVersion)(version));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = entry_point(name, static_cast<int>(version));
  if (status != nullptr) *status = cudaDriverEntryPointSuccess;
  return finish(start_driver());
}

cudaError_t cudaGetDeviceCount(int* count) {
  start_driver();
  return finish(DRIVER(cuDeviceGetCount)(count));
}

cudaError_t cudaSetDevice(int device) { return finish(use_device(device)); }

cudaError_t cudaGetDevice(int* device) {
  *device = 0;  // It stays so if no context is current.
  const CUresult result = start_driver();
  DRIVER_NAMED(cuCtxGetDevice, "cuCtxGetDevice", cuda_12)(device);
  return finish(result);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  start_driver();
  *properties = shape_of_an_a100();
  properties->pciBusID = device;
  DRIVER(cuDeviceGetName)(properties->name, sizeof properties->name, device);
  return finish(DRIVER(cuDeviceTotalMem)(&properties->totalGlobalMem, device));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const cudaDeviceProp shape = shape_of_an_a100();
  const std::map<cudaDeviceAttr, size_t> known{
      {cudaDevAttrComputeCapabilityMajor, shape.major},
      {cudaDevAttrComputeCapabilityMinor, shape.minor},
      {cudaDevAttrWarpSize, shape.warpSize},
      {cudaDevAttrMultiProcessorCount, shape.multiProcessorCount},
      {cudaDevAttrMaxThreadsPerBlock, shape.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, shape.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxGridDimX, shape.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, shape.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, shape.maxGridSize[2]},
      {cudaDevAttrMaxSharedMemoryPerBlock, shape.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, shape.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, shape.sharedMemPerMultiprocessor}};
  if (const auto found = known.find(attribute); found != known.end()) {
    *value = static_cast<int>(found->second);
    return cudaSuccess;
  }
  start_driver();
  return finish(
      DRIVER(cuDeviceGetAttribute)(value, static_cast<CUdevice_attribute>(attribute), device));
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return FORWARD(cuDeviceCanAccessPeer, can, device, peer);
}

cudaError_t cudaDeviceSynchronize() {
  if (const CUresult result = bind_context()) return finish(result);
  return finish(DRIVER_NAMED(cuCtxSynchronize, "cuCtxSynchronize", cuda_12)());
}
