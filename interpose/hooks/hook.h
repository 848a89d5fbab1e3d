// The macros that define hooks, and the helpers that all hooks share. A hook is Spillway's
// replacement for one function of the CUDA driver API.
//
// A call by the program reaches an assembly entry point (loader/entry.cpp), which jumps to
// `HookFunctions::enter`, which calls the function that was given to SPILLWAY_HOOK.
#pragma once

#include "interpose/driver/driver_libraries.h"
#include "interpose/process/library.h"

#define SPILLWAY_EXPORT extern "C" __attribute__((visibility("default")))

namespace spillway {

/// Runs `body` and turns its exceptions into CUDA error codes, because no exception may propagate
/// from a hook into the program. Returns the result of `body`, or CUDA_SUCCESS if it returns void.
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
    // A signal handler has interrupted Spillway and called CUDA again, typically through `exit` and
    // the program's destructors. This is the error that they expect while a process is ending.
    return CUDA_ERROR_DEINITIALIZED;
  } catch (const std::exception&) {
    // The host has run out of memory.
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
}

/// An address that belongs to no allocation. When the program passes a pointer that lies in one of
/// Spillway's segments but in no live block, hooks give the driver this address instead. The driver
/// then returns its usual error for a bad pointer. Given the original pointer, it would act on the
/// whole segment.
inline constexpr CUdeviceptr invalid_address = 1;

/// Generates the C++ entry functions of one hook, one for each slot of `driver_libraries`, so that
/// the hook knows which driver library the program called. Each function calls `Body()(library,
/// arguments...)`.
template <class Signature, class Body, bool is_inlined>
struct HookFunctions;

template <class... Parameters, class Body, bool is_inlined>
struct HookFunctions<CUresult(Parameters...), Body, is_inlined> {
  /// Don't mark this `always_inline`: GCC's `flatten` on `enter` would then not inline the calls
  /// inside it.
  static CUresult run(Parameters... arguments, DriverLibrary& library) {
    const CUresult result = guarded([&] { return Body()(library, arguments...); });
    TraceFile::wait_for_own_lines();
    return result;
  }

  /// The single copy of the hook's body that the slots share, so that it isn't inlined four times.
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

/// Defines the hook of the driver call `name`. The hook calls `function` if `condition` is true,
/// and otherwise calls the driver directly. `condition` may use `library`, the `DriverLibrary` that
/// the call came through. The entry points in loader/entry.cpp jump through the array
/// `spillway_hook_<name>` that this defines.
#define SPILLWAY_HOOK_IF(condition, name, function, is_inlined)                             \
  constexpr auto body_of_##name = [](spillway::DriverLibrary& library, auto... arguments) { \
    return condition ? function(library.calls.name, arguments...)                           \
                     : library.calls.name(arguments...);                                    \
  };                                                                                        \
  extern "C" [[gnu::used]] constinit const auto spillway_hook_##name =                      \
      spillway::HookFunctions<decltype(::name), decltype(body_of_##name), is_inlined>::all

/// Makes `function(real, arguments...)` the hook of the driver call `name`. `real` is the driver's
/// own implementation of that call, so one function can serve all versions of a call (`_v2`,
/// `_ptsz` and so on). The hook runs only for the driver library that Spillway serves.
#define SPILLWAY_HOOK(name, function) SPILLWAY_HOOK_IF(library.claim(), name, function, false)

/// Like SPILLWAY_HOOK, but inlines the whole hook into the first slot's entry function. Use it for
/// frequent calls with many arguments, such as `cuLaunchKernel`, where every nested call would copy
/// the arguments that are passed on the stack. Such a hook can't rely on `hook_caller`, which the
/// inlined path doesn't set.
#define SPILLWAY_INLINE_HOOK(name, function) SPILLWAY_HOOK_IF(library.claim(), name, function, true)

/// Like SPILLWAY_HOOK, but the hook runs for every loaded driver library, including those that
/// Spillway doesn't serve. The call doesn't make its library the served one.
#define SPILLWAY_HOOK_IN_EVERY_DRIVER(name, function) SPILLWAY_HOOK_IF(true, name, function, false)

/// Adapts `function(library, real, arguments...)` for the macros above, where `library` is the
/// running `Library`. If Spillway hasn't started, or is disabled in a forked child, the call goes
/// straight to the driver.
#define WITH_LIBRARY(function)                                                     \
  [](const auto& real, auto... rest) {                                             \
    spillway::Library* running = spillway::Library::running();                     \
    return running != nullptr ? function(*running, real, rest...) : real(rest...); \
  }

// NOLINTEND(bugprone-macro-parentheses)
