// Lets Spillway work when `spillway.enable()` loads it into a program that is already running.
//
// The dynamic loader gives a preloaded library's functions precedence, and loads that library
// before any other code runs. A library that is loaded later has neither advantage. So Spillway
// rewrites the pointers that would have led to its functions under a preload.
#pragma once

#include <link.h>

#include "interpose/driver/driver_libraries.h"

namespace spillway::late_load {

/// Decides which of Spillway's exported functions should take the place of others. Call this at
/// most once, and before the functions below.
void begin();
bool has_begun() noexcept;

/// Points the bindings of the modules that have been loaded since the last call at Spillway's
/// replacements for libc's and PyTorch's functions. The caller must hold the loader's lock on its
/// list of modules, and all of them must have been relocated.
void rebind_new_modules() noexcept;

/// Replaces the addresses of hooked driver functions that modules have saved in their static data.
/// The CUDA runtime saves them all at its first call, such as `torch.cuda.is_available()`. The same
/// lock must be held.
void redirect_saved_addresses(const dl_phdr_info& driver_module, DriverLibrary& library) noexcept;

/// Returns whether `cuGetProcAddress` gives the addresses of the driver's exported functions. A
/// forwarding driver gives others, which `redirect_saved_addresses` can't recognise.
bool gives_exported_addresses(const DriverLibrary& library);

}  // namespace spillway::late_load
