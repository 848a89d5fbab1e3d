#include "interpose/driver/next_dlsym.h"

#include <dlfcn.h>

namespace spillway {
namespace {

// These are accessed with the `__atomic` builtins, because the member functions of `std::atomic`
// would be instrumented by a sanitizer that may not have started yet.
DlsymFunction glibc = nullptr;
DlsymFunction next = nullptr;  ///< The next interposer's `dlsym`, or else glibc's.

/// Whether the next interposer forwards its look-ups to Spillway's `dlsym`, mistaking it for
/// glibc's. Jumping to such an interposer would recurse forever.
bool next_calls_back = false;

/// The name that this thread is looking up through the next interposer, or null outside such a
/// call.
thread_local const char* name_being_forwarded = nullptr;

/// Set when that same look-up has re-entered Spillway's `dlsym`.
thread_local bool was_reentered = false;

template <class T>
SPILLWAY_RUNS_EARLY T load(const T& variable) {
  return __atomic_load_n(&variable, __ATOMIC_ACQUIRE);
}

template <class T>
SPILLWAY_RUNS_EARLY void store(T& variable, T value) {
  __atomic_store_n(&variable, value, __ATOMIC_RELEASE);
}

/// Calls `function(handle, name)`, and marks the thread so that re-entry can be detected.
SPILLWAY_RUNS_EARLY void* pass_on(DlsymFunction function, void* handle, const char* name) {
  const char* outer = name_being_forwarded;
  name_being_forwarded = name;
  void* found = function(handle, name);
  name_being_forwarded = outer;
  return found;
}

SPILLWAY_RUNS_EARLY void* pass_on_to_next(void* handle, const char* name) {
  return pass_on(load(next), handle, name);
}

/// Finds glibc's `dlsym` and the next one after Spillway's. If they differ, a trial look-up shows
/// whether the next one calls back into Spillway's.
SPILLWAY_RUNS_EARLY void find_next() {
  const auto library =
      reinterpret_cast<DlsymFunction>(dlvsym(RTLD_NEXT, "dlsym", SPILLWAY_FIRST_GLIBC));
  store(glibc, library);
  const auto found = reinterpret_cast<DlsymFunction>(library(RTLD_NEXT, "dlsym"));
  if (found != library) {
    pass_on(found, RTLD_DEFAULT, "dlvsym");
    store(next_calls_back, was_reentered);
  }
  store(next, found);
}

}  // namespace

DlsymFunction next_dlsym(void* handle) noexcept {
  if (load(next) == nullptr) {
    // The next interposer is making look-ups of its own during the trial in `find_next`.
    if (name_being_forwarded != nullptr) return load(glibc);
    find_next();
  }
  if (!load(next_calls_back)) return load(next);
  // The next interposer must be called through a wrapper that detects re-entry. But RTLD_DEFAULT
  // and RTLD_NEXT are resolved relative to the return address, which a wrapper would change, so
  // those look-ups go directly to glibc.
  return handle == RTLD_DEFAULT || handle == RTLD_NEXT ? load(glibc) : pass_on_to_next;
}

DlsymFunction dlsym_if_reentered(const char* name) noexcept {
  if (name_being_forwarded == nullptr) return nullptr;
  if (name == name_being_forwarded) was_reentered = true;
  return load(glibc);
}

}  // namespace spillway
