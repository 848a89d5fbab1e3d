// What every hook is made with.
#pragma once

#include "interpose/driver/driver_libraries.h"
#include "interpose/process/library.h"

#define SPILLWAY_EXPORT extern "C" __attribute__((visibility("default")))

namespace spillway {

/// No exception crosses a hook. A body that returns nothing has succeeded.
template <class Body>
CUresult guarded(Body body) {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return CUDA_SUCCESS;
    } else {
      return body();
    }
  } catch (const Reentered&) {
    return CUDA_ERROR_DEINITIALIZED;  // What destructors expect of a process that is ending.
  } catch (const std::exception&) {
    return CUDA_ERROR_OUT_OF_MEMORY;  // The host is.
  }
}

/// An address that no allocation has. The driver gives the same answer for it as it would for a
/// part of a segment that the program doesn't hold, and can't mistake it for the segment.
inline constexpr CUdeviceptr invalid_address = 1;

/// One function for each slot of `driver_libraries`. Each calls `Body()(library, arguments...)`.
template <class Signature, class Body, bool is_inlined>
struct HookFunctions;

template <class... Parameters, class Body, bool is_inlined>
struct HookFunctions<CUresult(Parameters...), Body, is_inlined> {
  /// Not `always_inline`: GCC's `flatten` would then leave the calls inside it alone.
  static CUresult run(Parameters... arguments, DriverLibrary& library) {
    const CUresult result = guarded([&] { return Body()(library, arguments...); });
    TraceFile::wait_for_own_lines();
    return result;
  }

  [[gnu::noinline]] static CUresult run_shared(Parameters... arguments, DriverLibrary& library) {
    return run(arguments..., library);
  }

  template <size_t slot>
  [[gnu::flatten]] static CUresult enter(Parameters... arguments) {
    if constexpr (is_inlined && slot == 0) return run(arguments..., driver_libraries[slot]);
    hook_caller = reinterpret_cast<Address>(__builtin_return_address(0));
    return run_shared(arguments..., driver_libraries[slot]);
  }

  static constexpr std::array all{enter<0>, enter<1>, enter<2>, enter<3>};
};

}  // namespace spillway

// NOLINTBEGIN(bugprone-macro-parentheses)

/// entry.cpp jumps through these pointers.
#define SPILLWAY_HOOK_IF(condition, name, function, is_inlined)                             \
  constexpr auto body_of_##name = [](spillway::DriverLibrary& library, auto... arguments) { \
    return condition ? function(library.calls.name, arguments...)                           \
                     : library.calls.name(arguments...);                                    \
  };                                                                                        \
  extern "C" [[gnu::used]] constinit const auto spillway_hook_##name =                      \
      spillway::HookFunctions<decltype(::name), decltype(body_of_##name), is_inlined>::all

/// Makes `function(real, arguments...)` the hook of `name`, where `real` is the driver's own call.
/// So one function serves every version of a call.
#define SPILLWAY_HOOK(name, function) SPILLWAY_HOOK_IF(library.claim(), name, function, false)

/// The same with the whole hook in one function, for a frequent call with many arguments: each
/// further call would copy those that go on the stack. It doesn't set `hook_caller`.
#define SPILLWAY_INLINE_HOOK(name, function) SPILLWAY_HOOK_IF(library.claim(), name, function, true)

/// The same for a hook that also runs in the driver libraries that Spillway doesn't serve.
#define SPILLWAY_HOOK_IN_EVERY_DRIVER(name, function) SPILLWAY_HOOK_IF(true, name, function, false)

/// Passes `function` the `Library` first. Where there is none, as in a fork, the driver answers.
#define WITH_LIBRARY(function)                                                     \
  [](const auto& real, auto... rest) {                                             \
    spillway::Library* running = spillway::Library::running();                     \
    return running != nullptr ? function(*running, real, rest...) : real(rest...); \
  }

// NOLINTEND(bugprone-macro-parentheses)
