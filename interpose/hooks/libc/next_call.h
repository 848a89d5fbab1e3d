// Finds the real definitions of the libc functions that Spillway interposes, so that its hooks can
// call them.
#pragma once

#include <dlfcn.h>

#include "interpose/driver/next_dlsym.h"

namespace spillway {

/// Caches the address of the real function behind Spillway's function `ours`.
template <auto ours>
inline void* next_definition = nullptr;

/// Returns the next definition of `name` after Spillway's (RTLD_NEXT), and caches it in `known`. A
/// file with such hooks should look up each of its functions from a constructor, because a signal
/// handler may be the first to call one, and `dlsym` isn't async-signal-safe.
SPILLWAY_RUNS_EARLY inline void* next_call(void*& known, const char* name) noexcept {
  if (void* found = __atomic_load_n(&known, __ATOMIC_RELAXED)) return found;
  void* found = next_dlsym(RTLD_NEXT)(RTLD_NEXT, name);
  __atomic_store_n(&known, found, __ATOMIC_RELAXED);
  return found;
}

}  // namespace spillway

/// A typed pointer to the real `name`: libc's, or that of an interposer loaded after Spillway.
#define SPILLWAY_NEXT(name)            \
  reinterpret_cast<decltype(&::name)>( \
      spillway::next_call(spillway::next_definition<&::name>, #name))
