// Look-up, initialisation and devices.
#include <pthread.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "tests/sim/machine.h"
#include "tests/sim/shape.h"
#include "tests/sim/work.h"

using namespace sim;

namespace {

CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

void look_up(const char* name, void** function, int version, cuuint64_t flags) {
  require(name != nullptr && function != nullptr);
  *function = offered(name, version, (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0);
  // cuda.core won't start unless it finds many calls that it never makes.
  static const bool has_every_name = std::getenv("SIMCUDA_EVERY_NAME") != nullptr;
  if (*function == nullptr && has_every_name) *function = reinterpret_cast<void*>(not_supported);
}

const char* name_of(CUresult result) {
  switch (result) {
#define NAMED(name) \
  case name:        \
    return #name
    NAMED(CUDA_SUCCESS);
    NAMED(CUDA_ERROR_INVALID_VALUE);
    NAMED(CUDA_ERROR_OUT_OF_MEMORY);
    NAMED(CUDA_ERROR_NOT_INITIALIZED);
    NAMED(CUDA_ERROR_INVALID_CONTEXT);
    NAMED(CUDA_ERROR_CONTEXT_IS_DESTROYED);
    NAMED(CUDA_ERROR_NOT_PERMITTED);
    NAMED(CUDA_ERROR_NOT_SUPPORTED);
    NAMED(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
#undef NAMED
    default:
      throw Failure{CUDA_ERROR_INVALID_VALUE};
  }
}

int attribute(CUdevice_attribute which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT:
      return 512;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return 1;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
      return machine().has("fabric");
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      return !machine().has("no-pools");
    case CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES:
      return machine().pool_handle_types();
    case CU_DEVICE_ATTRIBUTE_MEM_DECOMPRESS_ALGORITHM_MASK:
      return machine().has("decompress");
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      return !machine().has("no-mappings");
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      return !machine().has("no-mappings") && !machine().has("no-host-handles");
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID:
      return -1;
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS:
      return machine().has("sam");
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
      return machine().has("managed");
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES:
      return machine().has("coherent");
    case CU_DEVICE_ATTRIBUTE_NUMA_CONFIG:
      return machine().has("numa");
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
      return machine().has("integrated");
    default:
      return shape_attribute(which);
  }
}

/// A forked child can't use the driver. With the feature, nothing can once it is torn down at exit.
void follow_the_process() {
  pthread_atfork([] { big_lock().lock(); }, [] { big_lock().unlock(); },
                 [] {
                   machine().out_of_service = CUDA_ERROR_NOT_INITIALIZED;
                   big_lock().unlock();
                 });
  if (!machine().has("teardown")) return;
  std::atexit([] {
    const std::lock_guard locked(big_lock());
    machine().out_of_service = CUDA_ERROR_DEINITIALIZED;
    machine().any_call = {};
  });
}

}  // namespace

SIM_CALL(cuGetProcAddress, 11030,
         (const char* name, void** function, int version, cuuint64_t flags), {
           look_up(name, function, version, flags);
           require(*function != nullptr, CUDA_ERROR_NOT_FOUND);
         });

SIM_CALL(cuGetProcAddress_v2, 12000,
         (const char* name, void** function, int version, cuuint64_t flags,
          CUdriverProcAddressQueryResult* status),
         {
           look_up(name, function, version, flags);
           if (status == nullptr) return;
           *status = *function != nullptr ? CU_GET_PROC_ADDRESS_SUCCESS
                                          : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
         });

SIM_CALL(cuGetErrorName, 6000, (CUresult result, const char** text), { *text = name_of(result); });
SIM_CALL(cuGetErrorString, 6000, (CUresult result, const char** text),
         { *text = result == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : name_of(result); });
SIM_CALL(cuDriverGetVersion, 2020, (int* version), { *version = 13000; });

SIM_CALL(cuInit, 2000, (unsigned flags), {
  require(flags == 0);
  require(!machine().devices.empty(), CUDA_ERROR_NO_DEVICE);
  if (std::exchange(machine().initialised, true)) return;
  follow_the_process();
  timing::is_on();  // This reports a bad variable before the program has done any work.
  if (std::getenv("SIMCUDA_EAGER") != nullptr) start_working_eagerly();
});

SIM_CALL(cuDeviceGetCount, 2000, (int* count),
         { *count = static_cast<int>(machine().devices.size()); });

SIM_CALL(cuDeviceGet, 2000, (CUdevice * device, int ordinal), {
  machine().device(ordinal);
  *device = ordinal;
});

SIM_CALL(cuDeviceCanAccessPeer, 4000, (int* can, CUdevice device, CUdevice peer),
         { *can = &machine().device(device) != &machine().device(peer); });

SIM_CALL(cuDeviceGetName, 2000, (char* name, int size, CUdevice device), {
  machine().device(device);
  std::snprintf(name, size, "Simulated GPU");
});

SIM_CALL(cuDeviceGetPCIBusId, 4010, (char* id, int size, CUdevice device),
         { std::snprintf(id, size, "0000:%02X:00.0", machine().device(device).index + 1); });

SIM_CALL(cuDeviceGetUuid, 9020, (CUuuid * uuid, CUdevice device),
         { *uuid = machine().device(device).uuid; });
SIM_CALL(cuDeviceGetUuid_v2, 11040, (CUuuid * uuid, CUdevice device),
         { *uuid = machine().device(device).uuid; });

SIM_CALL(cuDeviceTotalMem_v2, 3020, (size_t * bytes, CUdevice device), {
  require(bytes != nullptr);
  *bytes = machine().device(device).capacity;
});

SIM_CALL(cuDeviceGetAttribute, 2000, (int* value, CUdevice_attribute which, CUdevice device), {
  machine().device(device);
  *value = attribute(which);
});

SIM_CALL(cuDeviceComputeCapability, 2000, (int* major, int* minor, CUdevice device), {
  machine().device(device);
  *major = shape_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  *minor = shape_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
});
