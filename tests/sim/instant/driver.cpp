// The simulator's instant mode, for timing allocators: one device with addresses and a capacity,
// but no bytes and no work. Its calls check nothing, and only allocating and freeing take a lock.
#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <string>
#include <unordered_map>

#include "interpose/driver/cuda_abi.h"

namespace {

constexpr size_t granule = size_t{2} << 20;

struct Device {
  static size_t capacity_asked_for() {
    const char* mebibytes = std::getenv("SIMCUDA_MIB");
    return std::stoul(mebibytes != nullptr ? mebibytes : "1024") << 20;
  }

  const size_t capacity = capacity_asked_for();
  std::mutex mutex;
  size_t used = 0;
  CUdeviceptr next = CUdeviceptr{1} << 40;
  std::unordered_map<CUdeviceptr, size_t> sizes;
};

Device& device() {
  static auto* only = new Device;
  return *only;
}

[[gnu::tls_model("initial-exec")]] thread_local CUcontext current = nullptr;
const bool has_managed_memory = std::getenv("SIMCUDA_FEATURES") != nullptr;
std::atomic<std::uintptr_t> last_handle{0x100};
std::atomic<CUdeviceptr> next_range{CUdeviceptr{1} << 62};

void allocate(CUdeviceptr& base, size_t bytes, CUresult& result) {
  const size_t unit = bytes <= granule / 2 ? 512 : granule;
  const size_t size = (bytes + unit - 1) / unit * unit;
  Device& here = device();
  const std::lock_guard locked(here.mutex);
  if (size > here.capacity - here.used) {
    result = CUDA_ERROR_OUT_OF_MEMORY;
    return;
  }
  base = (here.next + unit - 1) / unit * unit;
  here.next = base + size;
  here.used += here.sizes[base] = size;
}

void map(CUdeviceptr base, size_t size, CUresult& result) {
  Device& here = device();
  const std::lock_guard locked(here.mutex);
  if (size > here.capacity - here.used) {
    result = CUDA_ERROR_OUT_OF_MEMORY;
  } else {
    here.used += here.sizes[base] = size;
  }
}

void deallocate(CUdeviceptr base, CUresult& result) {
  const std::lock_guard locked(device().mutex);
  if (const auto entry = device().sizes.extract(base)) {
    device().used -= entry.mapped();
  } else {
    result = CUDA_ERROR_INVALID_VALUE;
  }
}

size_t free_bytes() {
  const std::lock_guard locked(device().mutex);
  return device().capacity - device().used;
}

/// Every pointer is to the one device's memory.
void describe(unsigned count, const CUpointer_attribute* attributes, void** answers) {
  for (unsigned at = 0; at < count; ++at) {
    if (attributes[at] != CU_POINTER_ATTRIBUTE_MEMORY_TYPE) continue;
    *static_cast<unsigned*>(answers[at]) = CU_MEMORYTYPE_DEVICE;
  }
}

/// Each call has one version here, under one of two names.
void* function_named(const std::string& name) {
  void* self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void* function = dlsym(self, (name + "_v2").c_str());
  return function != nullptr ? function : dlsym(self, name.c_str());
}

}  // namespace

#define INSTANT(name, parameters, ...)                                         \
  extern "C" __attribute__((visibility("default"))) CUresult name parameters { \
    CUresult result = CUDA_SUCCESS;                                            \
    __VA_ARGS__;                                                               \
    return result;                                                             \
  }

// clang-format off
INSTANT(cuInit, (unsigned))
INSTANT(cuGetProcAddress, (const char* name, void** found, int, cuuint64_t), *found = function_named(name))
INSTANT(cuGetErrorString, (CUresult, const char** text), *text = "the instant driver refused")
INSTANT(cuDeviceTotalMem_v2, (size_t* bytes, CUdevice), *bytes = device().capacity)
INSTANT(cuDevicePrimaryCtxRetain, (CUcontext* handle, CUdevice), *handle = reinterpret_cast<CUcontext>(&device()))
INSTANT(cuCtxSetCurrent, (CUcontext handle), current = handle)
INSTANT(cuCtxGetCurrent, (CUcontext* handle), *handle = current)
INSTANT(cuCtxPushCurrent_v2, (CUcontext handle), current = handle)
INSTANT(cuCtxPopCurrent_v2, (CUcontext*), current = nullptr)
INSTANT(cuCtxGetDevice, (CUdevice* ordinal), *ordinal = 0)
INSTANT(cuCtxSynchronize_v2, (CUcontext))
INSTANT(cuCtxRecordEvent, (CUcontext, CUevent))
INSTANT(cuMemAlloc_v2, (CUdeviceptr* base, size_t bytes), allocate(*base, bytes, result))
INSTANT(cuMemFree_v2, (CUdeviceptr base), deallocate(base, result))
INSTANT(cuMemGetInfo_v2, (size_t* free, size_t* total), *free = free_bytes(), *total = device().capacity)
INSTANT(cuEventCreate, (CUevent* event, unsigned), *event = reinterpret_cast<CUevent>(++last_handle))
INSTANT(cuEventRecord, (CUevent, CUstream))
INSTANT(cuEventQuery, (CUevent))
INSTANT(cuEventSynchronize, (CUevent))
INSTANT(cuEventDestroy_v2, (CUevent))
INSTANT(cuStreamWaitEvent, (CUstream, CUevent, unsigned))
INSTANT(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode*))
INSTANT(cuStreamCreate, (CUstream* stream, unsigned), *stream = reinterpret_cast<CUstream>(++last_handle))
INSTANT(cuStreamGetCtx, (CUstream, CUcontext* handle), *handle = reinterpret_cast<CUcontext>(&device()))
INSTANT(cuStreamSynchronize, (CUstream))
INSTANT(cuDeviceGetAttribute, (int* value, CUdevice_attribute which, CUdevice), *value = (which == CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS && has_managed_memory) || which == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED || which == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)

// Each kernel has a number and a struct of 128 bytes as its parameters. Managed memory is never
// returned.
INSTANT(cuLaunchKernel, (CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream, void**, void**))
INSTANT(cuFuncGetParamInfo, (CUfunction, size_t index, size_t* offset, size_t* size), *offset = 8 * index, *size = index == 0 ? 4 : 128, result = index < 2 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE)
INSTANT(cuMemAllocManaged, (CUdeviceptr* base, size_t bytes, unsigned), *base = reinterpret_cast<CUdeviceptr>(std::aligned_alloc(granule, bytes)))
INSTANT(cuMemAdvise, (CUdeviceptr, size_t, CUmem_advise, CUdevice))
INSTANT(cuMemPrefetchAsync, (CUdeviceptr, size_t, CUdevice, CUstream))

// Its pool keeps nothing back.
INSTANT(cuDeviceGetDefaultMemPool, (CUmemoryPool* pool, CUdevice), *pool = reinterpret_cast<CUmemoryPool>(&last_handle))
INSTANT(cuMemPoolCreate, (CUmemoryPool* pool, const CUmemPoolProps*), *pool = reinterpret_cast<CUmemoryPool>(&device()))
INSTANT(cuMemPoolSetAttribute, (CUmemoryPool, CUmemPool_attribute, void*))
INSTANT(cuMemPoolGetAttribute, (CUmemoryPool, CUmemPool_attribute, void* bytes), *static_cast<cuuint64_t*>(bytes) = device().capacity - free_bytes())
INSTANT(cuMemPoolTrimTo, (CUmemoryPool, size_t))
INSTANT(cuMemAllocAsync, (CUdeviceptr* base, size_t bytes, CUstream), allocate(*base, bytes, result))
INSTANT(cuMemFreeAsync, (CUdeviceptr base, CUstream), deallocate(base, result))
INSTANT(cuPointerGetAttributes, (unsigned count, CUpointer_attribute* which, void** answers, CUdeviceptr), describe(count, which, answers))
INSTANT(cuMemAllocFromPoolAsync, (CUdeviceptr* base, size_t bytes, CUmemoryPool, CUstream), allocate(*base, bytes, result))

// Memory takes room only while it is mapped.
INSTANT(cuMemGetAllocationGranularity, (size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags), *bytes = granule)
INSTANT(cuMemAddressReserve, (CUdeviceptr* base, size_t bytes, size_t, CUdeviceptr, unsigned long long), *base = next_range.fetch_add(bytes))
INSTANT(cuMemCreate, (CUmemGenericAllocationHandle*, size_t, const CUmemAllocationProp*, unsigned long long))
INSTANT(cuMemRelease, (CUmemGenericAllocationHandle))
INSTANT(cuMemMap, (CUdeviceptr base, size_t bytes, size_t, CUmemGenericAllocationHandle, unsigned long long), map(base, bytes, result))
INSTANT(cuMemSetAccess, (CUdeviceptr, size_t, const CUmemAccessDesc*, size_t))
INSTANT(cuMemUnmap, (CUdeviceptr base, size_t), deallocate(base, result))
// clang-format on
