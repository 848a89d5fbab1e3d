// The C library's functions that Spillway stands in front of.
#pragma once

#include <dlfcn.h>

#include "interpose/driver/next_dlsym.h"

namespace spillway {

template <auto ours>
inline void* next_definition = nullptr;

/// A file's constructor should ask for each of its functions, since a signal handler may be the
/// first to call one, and can't look anything up.
SPILLWAY_RUNS_EARLY inline void* next_call(void*& known, const char* name) noexcept {
  if (void* found = __atomic_load_n(&known, __ATOMIC_RELAXED)) return found;
  void* found = next_dlsym(RTLD_NEXT)(RTLD_NEXT, name);
  __atomic_store_n(&known, found, __ATOMIC_RELAXED);
  return found;
}

}  // namespace spillway

/// The definition of `name` that comes after ours.
#define SPILLWAY_NEXT(name)            \
  reinterpret_cast<decltype(&::name)>( \
      spillway::next_call(spillway::next_definition<&::name>, #name))
