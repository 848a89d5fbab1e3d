// Redirects the CUDA driver's functions to Spillway's hooks.
//
// Unlike most preloaded libraries, Spillway doesn't export the functions that it replaces. That
// would shadow TensorFlow's stubs of the same names, and would miss libraries that are loaded with
// RTLD_DEEPBIND. Instead it rewrites the driver's own symbol table in memory. Any reference that
// would have resolved to the driver then resolves to one of Spillway's entry points, whether by
// linking or by `dlsym`, and all other references are unaffected.
#pragma once

namespace spillway {

/// Redirects every driver library that has been loaded since the last call. This is cheap if no
/// library has been loaded or unloaded meanwhile. It takes the dynamic loader's locks, and
/// preserves `errno`.
void redirect_drivers() noexcept;

/// Catches up with a program that was running before Spillway was loaded: see late_load.h. Call
/// this at most once, while the program has no CUDA context.
void redirect_after_late_load(bool has_cuda_started);

/// Returns whether every newly loaded library triggers `redirect_drivers` before its constructors
/// run, through `__gmon_start__`. If not, Spillway's `dlsym` has to call it at every look-up.
bool sees_every_library_start() noexcept;

/// Makes all further allocations go straight to the driver, and logs `why` once. Call this when a
/// free might reach the driver without passing a hook (see `frees_can_bypass_hooks`).
void disable_hooks(const char* why) noexcept;

}  // namespace spillway
