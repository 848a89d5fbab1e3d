// How much memory there is. The answers honour the device limit, and count idle segments as free.
#include "interpose/hooks/hook.h"
#include "interpose/this_thread.h"

using namespace spillway;

namespace {

size_t within_the_limit(size_t total) {
  const Library* library = Library::running();
  if (library == nullptr || !library->settings().device_limit) return total;
  return std::min(total, library->settings().device_limit->of(total));
}

CUresult memory_info(const auto& real, size_t* free, size_t* total) {
  const Current* current = this_thread.current();
  const bool is_quoted = current != nullptr && free != nullptr;
  const CUresult result = is_quoted ? current->context->quote_free_bytes(*free) : real(free, total);
  if (result != CUDA_SUCCESS || total == nullptr) return result;
  *total = is_quoted ? current->context->device().visible_bytes() : within_the_limit(*total);
  if (free != nullptr) *free = std::min(*free, *total);
  return result;
}

/// A forwarding driver passes the call on to another that is hooked too, and a percentage must be
/// taken only once.
CUresult total_memory(const auto& real, size_t* bytes, CUdevice device) {
  static thread_local bool is_forwarded = false;
  if (std::exchange(is_forwarded, true)) return real(bytes, device);
  const CUresult result = real(bytes, device);
  is_forwarded = false;
  if (result == CUDA_SUCCESS) *bytes = within_the_limit(*bytes);
  return result;
}

}  // namespace

SPILLWAY_HOOK(cuMemGetInfo_v2, memory_info);
SPILLWAY_HOOK_IN_EVERY_DRIVER(cuDeviceTotalMem_v2, total_memory);
