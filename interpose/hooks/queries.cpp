// How much memory there is. The answers leave out the headroom and honour the device limit.
#include "interpose/hooks/hook.h"
#include "interpose/this_thread.h"

using namespace spillway;

namespace {

CUresult memory_info(const auto& real, size_t* free, size_t* total) {
  const Route* route = this_thread.route();
  if (route == nullptr) return real(free, total);
  const CUresult result =
      free != nullptr ? route->context->quote_free_bytes(*free) : real(nullptr, total);
  if (result == CUDA_SUCCESS && total != nullptr) *total = route->context->device().visible_bytes();
  return result;
}

CUresult total_memory(const auto& real, size_t* bytes, CUdevice device) {
  const CUresult result = real(bytes, device);
  const Library* library = Library::running();
  if (result == CUDA_SUCCESS && library != nullptr && library->settings().device_limit) {
    *bytes = std::min(*bytes, library->settings().device_limit->of(*bytes));
  }
  return result;
}

}  // namespace

SPILLWAY_HOOK(cuMemGetInfo_v2, memory_info);
SPILLWAY_HOOK(cuDeviceTotalMem_v2, total_memory);
