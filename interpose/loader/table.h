// The calls of calls.h as a table, for finding them by name or by address.
#pragma once

#include <span>
#include <string_view>

#include "interpose/driver/driver_libraries.h"

namespace spillway {

inline constexpr size_t entry_point_size = 64;

struct CallRow {
  bool is_hooked() const noexcept;

  /// Where a hooked call through this library is redirected to.
  Address entry_point(const DriverLibrary& library) const noexcept;

  std::string_view name;
  void*& (*address_in)(Driver& calls);
};

std::span<const CallRow> hooked_calls() noexcept;

/// Among the hooked calls and the others. Null if there is none.
const CallRow* call_named(const char* name) noexcept;

/// The library that an entry point belongs to. Null for any other address.
DriverLibrary* library_of_entry_point(Address address) noexcept;

}  // namespace spillway
