// How calls reach the hooks. Spillway defines none of the driver's names for the loader. It changes
// the driver's own symbol table instead, so that whatever would have bound to the driver binds to
// an entry point, by any route, and whatever would have bound elsewhere still does.
#pragma once

namespace spillway {

/// Redirects every driver library that has been loaded since the last call. Cheap where no library
/// has been loaded or unloaded.
void redirect_drivers() noexcept;

/// Whether each library that is loaded calls that as it starts. If not, `dlsym` has to.
bool sees_every_library_start() noexcept;

/// Stops serving requests, and says why.
void disable_hooks(const char* why) noexcept;

}  // namespace spillway
