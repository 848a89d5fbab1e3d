// Finds the device, segment and block that an address lies in, for the hooks that take a pointer.
#pragma once

#include <optional>

#include "interpose/process/this_thread.h"
#include "pools/heap/inspect.h"

namespace spillway {

struct FoundBlock : Location {
  Device* device = nullptr;
};

/// Returns nothing if the address is in none of Spillway's segments. If it is in a segment but in
/// no live block, the result's `size` is 0.
inline std::optional<FoundBlock> locate(Address address) {
  this_thread.catch_up();
  std::optional<FoundBlock> found;
  any_device([&](Device& device) {
    if (const auto location = locate(device.allocator().arena(), address))
      found = {*location, &device};
    return found.has_value();
  });
  return found;
}

}  // namespace spillway
