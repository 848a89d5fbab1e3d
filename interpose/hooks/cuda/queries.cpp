// Hooks for `cuMemGetInfo` and `cuDeviceTotalMem`. Their answers honour SPILLWAY_DEVICE_LIMIT and
// SPILLWAY_OVERSUBSCRIBE, and count Spillway's idle segments as free.
#include "interpose/hooks/hook.h"
#include "interpose/process/this_thread.h"

using namespace spillway;

namespace {

/// Returns the size to report to the program for a device whose true size is `total`.
size_t reported_total(size_t total, std::optional<CUdevice> device) {
  Library* library = Library::running();
  return library != nullptr && device ? ReportedCapacity(library->settings(), device, total)
                                            .total(library->registry().device_limit())
                                      : total;
}

CUresult memory_info(const auto& real, size_t* free, size_t* total) {
  const ThreadContext* current = this_thread.current();
  const bool is_quoted = current != nullptr && free != nullptr;
  const CUresult result = is_quoted ? current->context->quote_free_bytes(*free) : real(free, total);
  if (result != CUDA_SUCCESS || total == nullptr) return result;
  *total = current != nullptr ? current->context->device().reported_total()
                              : reported_total(*total, current_device());
  if (free != nullptr) *free = std::min(*free, *total);
  return result;
}

/// Whether the hook of `cuDeviceTotalMem` should adjust the driver's answer. A mere query normally
/// doesn't claim a driver library as the one that Spillway serves. Oversubscription has to claim
/// it, because the answer depends on whether the device can spill, and only the claimed driver is
/// asked that.
bool may_change_size(DriverLibrary& driver) {
  const Library* library = Library::running();
  if (library == nullptr || is_asking_true_size) return false;
  return !library->settings().oversubscribe || driver.claim();
}

CUresult total_memory(const auto& real, size_t* bytes, CUdevice device) {
  const CUresult result = ask_true_size(real, bytes, device);
  if (result == CUDA_SUCCESS) *bytes = reported_total(*bytes, device);
  return result;
}

}  // namespace

SPILLWAY_HOOK(cuMemGetInfo_v2, memory_info);
SPILLWAY_HOOK_IF(may_change_size(library), cuDeviceTotalMem_v2, total_memory, false);
