// How much memory there is. The answers leave out the headroom and honour the device limit.
#include "interpose/hooks/hook.h"
#include "interpose/this_thread.h"

using namespace spillway;

SPILLWAY_EXPORT CUresult cuMemGetInfo_v2(size_t* free, size_t* total) {
  return guarded([&] {
    const Route* route = this_thread.route();
    if (route == nullptr) return driver().cuMemGetInfo_v2(free, total);
    const CUresult result = free != nullptr ? route->context->quote_free_bytes(*free)
                                            : driver().cuMemGetInfo_v2(nullptr, total);
    if (result == CUDA_SUCCESS && total != nullptr) {
      *total = route->context->device().visible_bytes();
    }
    return result;
  });
}

SPILLWAY_EXPORT CUresult cuDeviceTotalMem_v2(size_t* bytes, CUdevice dev) {
  const CUresult result = driver().cuDeviceTotalMem_v2(bytes, dev);
  const Library* library = Library::running();
  if (result == CUDA_SUCCESS && library != nullptr && library->settings().device_limit) {
    *bytes = std::min(*bytes, library->settings().device_limit->of(*bytes));
  }
  return result;
}
