// How much memory there is. The answers honour the device limit and SPILLWAY_OVERSUBSCRIBE, and
// count idle segments as free.
#include "interpose/hooks/hook.h"
#include "interpose/process/this_thread.h"

using namespace spillway;

namespace {

size_t as_told(size_t total, std::optional<CUdevice> device) {
  const Library* library = Library::running();
  return library != nullptr && device
             ? ReportedCapacity(library->settings(), *device, total).total()
             : total;
}

CUresult memory_info(const auto& real, size_t* free, size_t* total) {
  const ThreadContext* current = this_thread.current();
  const bool is_quoted = current != nullptr && free != nullptr;
  const CUresult result = is_quoted ? current->context->quote_free_bytes(*free) : real(free, total);
  if (result != CUDA_SUCCESS || total == nullptr) return result;
  *total = current != nullptr ? current->context->device().reported_capacity().total()
                              : as_told(*total, current_device());
  if (free != nullptr) *free = std::min(*free, *total);
  return result;
}

/// Whether a device can spill is a question for the driver that Spillway serves.
bool may_change_size(DriverLibrary& driver) {
  const Library* library = Library::running();
  if (library == nullptr || is_asking_true_size) return false;
  return !library->settings().oversubscribe || driver.claim();
}

CUresult total_memory(const auto& real, size_t* bytes, CUdevice device) {
  const CUresult result = ask_true_size(real, bytes, device);
  if (result == CUDA_SUCCESS) *bytes = as_told(*bytes, device);
  return result;
}

}  // namespace

SPILLWAY_HOOK(cuMemGetInfo_v2, memory_info);
SPILLWAY_HOOK_IF(may_change_size(library), cuDeviceTotalMem_v2, total_memory, false);
