// What every hook is made with.
#pragma once

#include "interpose/driver/driver.h"
#include "pools/spin_lock.h"

namespace spillway {

/// No exception crosses a hook.
template <class Body>
CUresult guarded(Body body) {
  try {
    return body();
  } catch (const Reentered&) {
    return CUDA_ERROR_DEINITIALIZED;  // What destructors expect of a process that is ending.
  } catch (const std::exception&) {
    return CUDA_ERROR_OUT_OF_MEMORY;  // The host is.
  }
}

/// An address that no allocation has. The driver gives the same answer for it as it would for a
/// part of our pages that the program doesn't hold, and can't mistake it for the page.
inline constexpr CUdeviceptr nobodys_address = 1;

}  // namespace spillway

// NOLINTBEGIN(bugprone-macro-parentheses)

/// Makes `function(real, arguments...)` the hook of `name`, where `real` is the driver's own call.
/// So one function serves every version of a call. entry.cpp jumps through this pointer.
#define SPILLWAY_HOOK(name, function)                                                              \
  extern "C" [[gnu::used]] constinit decltype(::name)* const spillway_hook_##name =                \
      [](auto... arguments) {                                                                      \
        return spillway::guarded([&] { return function(spillway::driver().name, arguments...); }); \
      }

// NOLINTEND(bugprone-macro-parentheses)
