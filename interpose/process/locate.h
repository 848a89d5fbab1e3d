// Which device's segment, and which block, an address lies in.
#pragma once

#include <optional>

#include "interpose/process/this_thread.h"
#include "pools/heap/inspect.h"

namespace spillway {

struct FoundBlock : Location {
  Device* device = nullptr;
};

/// Empty if it is in none of our segments.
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
