// Finds the real `dlsym`, to which Spillway's own (loader/dlsym.cpp) passes every look-up. That is
// glibc's, unless another library that interposes `dlsym` is loaded after Spillway.
#pragma once

// The oldest symbol version of `dlsym` on this architecture. glibc never drops a symbol version, so
// `dlvsym` finds this one in every release.
#if defined(__x86_64__)
#define SPILLWAY_FIRST_GLIBC "GLIBC_2.2.5"
#else
#define SPILLWAY_FIRST_GLIBC "GLIBC_2.17"
#endif

/// Marks a function that may run before the process is fully initialised, as `dlsym` does when
/// `malloc` replacements and sanitizers call it during their own start-up. The attribute turns off
/// sanitizer instrumentation. On that early path, the function must also take no lock and allocate
/// nothing.
#define SPILLWAY_RUNS_EARLY __attribute__((no_sanitize("address", "thread", "undefined")))

namespace spillway {

using DlsymFunction = void* (*)(void* handle, const char* name);

/// Returns the `dlsym` to use for a look-up in `handle`: that of the next interposer if there is
/// one, and otherwise glibc's.
SPILLWAY_RUNS_EARLY DlsymFunction next_dlsym(void* handle) noexcept;

/// Breaks the recursion with an interposer that mistakes Spillway's `dlsym` for glibc's. Returns
/// glibc's `dlsym` if this thread is already inside a look-up that Spillway passed to that
/// interposer, and otherwise null.
SPILLWAY_RUNS_EARLY DlsymFunction dlsym_if_reentered(const char* name) noexcept;

}  // namespace spillway
