#include "interpose/driver/next_dlsym.h"

#include <dlfcn.h>

namespace spillway {
namespace {

// Even `std::atomic`'s members are functions that a sanitizer would instrument.
DlsymFunction glibc = nullptr;
DlsymFunction next = nullptr;
bool next_calls_back = false;

/// While this thread passes a look-up on by a call.
thread_local const char* passing_on = nullptr;
thread_local bool came_back = false;

template <class T>
SPILLWAY_RUNS_EARLY T load(const T& variable) {
  return __atomic_load_n(&variable, __ATOMIC_ACQUIRE);
}

template <class T>
SPILLWAY_RUNS_EARLY void store(T& variable, T value) {
  __atomic_store_n(&variable, value, __ATOMIC_RELEASE);
}

SPILLWAY_RUNS_EARLY void* pass_on(DlsymFunction function, void* handle, const char* name) {
  const char* outer = passing_on;
  passing_on = name;
  void* found = function(handle, name);
  passing_on = outer;
  return found;
}

SPILLWAY_RUNS_EARLY void* pass_on_to_next(void* handle, const char* name) {
  return pass_on(load(next), handle, name);
}

SPILLWAY_RUNS_EARLY void find_next() {
  const auto library =
      reinterpret_cast<DlsymFunction>(dlvsym(RTLD_NEXT, "dlsym", SPILLWAY_FIRST_GLIBC));
  store(glibc, library);
  const auto found = reinterpret_cast<DlsymFunction>(library(RTLD_NEXT, "dlsym"));
  if (found != library) {
    pass_on(found, RTLD_DEFAULT, "dlvsym");
    store(next_calls_back, came_back);
  }
  store(next, found);
}

}  // namespace

DlsymFunction next_dlsym(void* handle) noexcept {
  if (load(next) == nullptr) {
    if (passing_on != nullptr) return load(glibc);  // The next one is starting up.
    find_next();
  }
  if (!load(next_calls_back)) return load(next);
  // These two depend on the return address, which a call would hide.
  return handle == RTLD_DEFAULT || handle == RTLD_NEXT ? load(glibc) : pass_on_to_next;
}

DlsymFunction dlsym_for_own_look_up(const char* name) noexcept {
  if (passing_on == nullptr) return nullptr;
  if (name == passing_on) came_back = true;
  return load(glibc);
}

}  // namespace spillway
