// Calls that no pool serves can run out of memory too, while the pools hold idle segments.
#pragma once

#include <optional>

#include "interpose/driver/driver.h"

namespace spillway {

/// On one device, or on every one. Says how many bytes it has freed.
size_t make_room(const char* call, std::optional<CUdevice> device);

/// Says once for each call that it can't spill, and why it lacked the room.
void explain_failure(const char* call, std::optional<CUdevice> device);

/// For a call that has run out of memory: makes it once more if there was something to return.
template <class Call, class... Arguments>
[[gnu::noinline]] CUresult repeat_with_room(std::optional<CUdevice> device, const Call& real,
                                            Arguments... arguments) {
  const CUresult result =
      make_room(real.name, device) > 0 ? real(arguments...) : CUDA_ERROR_OUT_OF_MEMORY;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) explain_failure(real.name, device);
  return result;
}

/// Makes a call, and repeats it if it ran out of memory on the device that `find_device` names.
template <class FindDevice, class Call, class... Arguments>
[[gnu::always_inline]] inline CUresult make_room_for(FindDevice find_device, const Call& real,
                                                     Arguments... arguments) {
  const CUresult result = real(arguments...);
  if (result != CUDA_ERROR_OUT_OF_MEMORY) [[likely]]
    return result;
  return repeat_with_room(find_device(), real, arguments...);
}

/// The same for a call that names its device.
template <class Call, class... Arguments>
CUresult make_room_on(CUdevice device, const Call& real, Arguments... arguments) {
  return make_room_for([device] { return device; }, real, arguments...);
}

/// The same for a call that works in the current context.
template <class Call, class... Arguments>
CUresult make_room_here_for(const Call& real, Arguments... arguments) {
  return make_room_for(current_device, real, arguments...);
}

}  // namespace spillway
