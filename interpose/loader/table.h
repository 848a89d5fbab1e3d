// A run-time table of the driver calls that driver/calls.h lists. It finds a call by its name, and
// converts between calls and the addresses of their entry points.
#pragma once

#include <span>
#include <string_view>

#include "interpose/driver/driver_libraries.h"

namespace spillway {

/// The distance in bytes between consecutive entry points in entry.cpp.
inline constexpr size_t entry_point_size = 64;

/// One function of the driver API.
struct CallRow {
  bool is_hooked() const noexcept;

  /// Returns the entry point that replaces this call in `library`. The call must be a hooked one.
  Address entry_point(const DriverLibrary& library) const noexcept;

  std::string_view name;

  /// Returns the field of `calls` that holds the real address of this function.
  void*& (*address_in)(Driver& calls);
};

std::span<const CallRow> hooked_calls() noexcept;

/// Returns the row for a symbol such as "cuMemAlloc_v2", hooked or not, or null if calls.h doesn't
/// list it.
const CallRow* call_named(const char* name) noexcept;

/// Returns the driver library whose entry point is at `address`, or null if `address` isn't in one
/// of Spillway's entry points.
DriverLibrary* library_of_entry_point(Address address) noexcept;

}  // namespace spillway
