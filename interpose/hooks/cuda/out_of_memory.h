// Retries driver calls that run out of device memory but can't spill, such as loading a module,
// launching a kernel or creating a context. Spillway may be holding the memory that they need, in
// idle segments or in blocks that can move to the host.
#pragma once

#include <optional>

#include "interpose/driver/driver.h"

namespace spillway {

/// Frees device memory for the driver call named `call`: releases idle segments, trims the
/// program's stream-ordered pools and moves movable memory to the host. Without a `device`, does so
/// on every device. Returns the number of bytes freed.
size_t make_room(const char* call, std::optional<CUdevice> device);

/// Tells the user that the driver call named `call` ran out of memory and can't spill, and what
/// held the memory. Only the first failure of each call is reported.
void explain_failure(const char* call, std::optional<CUdevice> device);

/// Handles a call that has just run out of memory: frees what it can, and repeats the call once if
/// that freed anything.
template <class Call, class... Arguments>
[[gnu::noinline]] CUresult repeat_with_room(std::optional<CUdevice> device, const Call& real,
                                            Arguments... arguments) {
  const CUresult result =
      make_room(real.name, device) > 0 ? real(arguments...) : CUDA_ERROR_OUT_OF_MEMORY;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) explain_failure(real.name, device);
  return result;
}

/// Calls `real(arguments...)`. If that runs out of memory, makes room on the device that
/// `find_device()` returns, and repeats the call. The device is looked up only after a failure.
template <class FindDevice, class Call, class... Arguments>
[[gnu::always_inline]] inline CUresult call_with_oom_retry(FindDevice find_device, const Call& real,
                                                           Arguments... arguments) {
  const CUresult result = real(arguments...);
  if (result != CUDA_ERROR_OUT_OF_MEMORY) [[likely]]
    return result;
  return repeat_with_room(find_device(), real, arguments...);
}

/// `call_with_oom_retry` for a call whose device is known.
template <class Call, class... Arguments>
CUresult call_with_oom_retry_on(CUdevice device, const Call& real, Arguments... arguments) {
  return call_with_oom_retry([device] { return device; }, real, arguments...);
}

/// `call_with_oom_retry` for a call that uses the current context's device.
template <class Call, class... Arguments>
CUresult call_with_oom_retry_here(const Call& real, Arguments... arguments) {
  return call_with_oom_retry(current_device, real, arguments...);
}

}  // namespace spillway
