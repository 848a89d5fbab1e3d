// Switches JAX and TensorFlow to allocators that can spill.
//
// By default each framework allocates one large "arena" of device memory (unrelated to Spillway's
// class `Arena`) and never asks for more, so Spillway would never see it run out. Each also has an
// on-demand allocator, based on `cudaMallocAsync`, which an environment variable selects.
//
// Spillway sets that variable from inside the process, just before the framework reads it. Only
// then can it know which release of the framework is running, and which variables a wrapper script
// or the program itself has set.
#pragma once

#include <cstdint>

#include "interpose/driver/driver.h"
#include "interpose/settings/settings.h"

namespace spillway::arenas {

enum class Owner : std::uint8_t { jax, tensorflow };

/// Called for each newly loaded module before its constructors run, to notice JAX's CUDA extension.
void note_module(std::string_view path) noexcept;

/// Called before each shared library's constructors run. Selects JAX's on-demand allocator when its
/// CUDA extension is being imported.
void on_library_start() noexcept;

/// Called after every successful `cuInit`. Selects TensorFlow's on-demand allocator, and undoes the
/// selection for JAX if a device has no stream-ordered pools.
void on_driver_start(const Driver& started, const Settings& settings);

/// Records that the framework has made a call that sizes or allocates an arena, for
/// `explain_failure`. Does nothing if the framework allocates on demand.
void note_request(Owner owner) noexcept;

/// Returns whether the framework allocates each array from the driver instead of from an arena, by
/// either Spillway's choice or the user's.
bool is_on_demand(Owner owner) noexcept;

/// Called when the process is ending in failure. If a framework had an arena, this logs once which
/// variable would have let it spill. It is safe in a signal handler.
void explain_failure() noexcept;

}  // namespace spillway::arenas
