// The `dlsym` that ours stands in front of.
#pragma once

// glibc keeps a symbol's first version for good.
#if defined(__x86_64__)
#define SPILLWAY_FIRST_GLIBC "GLIBC_2.2.5"
#else
#define SPILLWAY_FIRST_GLIBC "GLIBC_2.17"
#endif

/// Allocators and sanitizers call `dlsym` while they start. So such a function takes no lock,
/// allocates nothing and isn't instrumented.
#define SPILLWAY_RUNS_EARLY __attribute__((no_sanitize("address", "thread", "undefined")))

namespace spillway {

using DlsymFunction = void* (*)(void* handle, const char* name);

/// Another interposer's if one is loaded after us, or else the C library's.
SPILLWAY_RUNS_EARLY DlsymFunction next_dlsym(void* handle) noexcept;

/// That other interposer may take our `dlsym` for the C library's. This gives the C library's for
/// a look-up that we passed on and that has come back, and otherwise null.
SPILLWAY_RUNS_EARLY DlsymFunction dlsym_for_own_look_up(const char* name) noexcept;

}  // namespace spillway
