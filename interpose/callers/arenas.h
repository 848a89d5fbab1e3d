// JAX and TensorFlow take one arena and never ask for more, so Spillway would never see them run
// out. Each also has an allocator that takes memory on demand, which a variable selects.
//
// The variable is set inside the process, just before the framework reads it. Only then is it known
// which release is running, and which variables a wrapper script or the program itself has set.
#pragma once

#include <cstdint>

#include "interpose/driver/driver.h"
#include "interpose/settings/settings.h"

namespace spillway::arenas {

enum class Owner : std::uint8_t { jax, tensorflow };

/// For each module that is loaded, before it starts.
void note_module(std::string_view path) noexcept;

/// For the start of every library. Selects JAX's allocator when its CUDA plugin is imported.
void on_library_start() noexcept;

/// For every `cuInit` that succeeds. Selects TensorFlow's allocator, and takes JAX's back if a
/// device can't support it.
void on_driver_start(const Driver& started, const Settings& settings);

/// The framework has made one of the calls with which it sizes or makes an arena.
void note_request(Owner owner) noexcept;

/// Whether the framework takes each array from the driver, by Spillway's choice or the user's.
bool is_on_demand(Owner owner) noexcept;

/// For a process that is ending in failure. Says, once, how an arena could have spilled. It is safe
/// in a signal handler.
void explain_failure() noexcept;

}  // namespace spillway::arenas
