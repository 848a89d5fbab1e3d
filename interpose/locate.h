// Which device's segment, and which block, an address lies in.
#pragma once

#include <optional>

#include "interpose/this_thread.h"
#include "pools/heap/inspect.h"

namespace spillway {

struct Found : Location {
  Device* device = nullptr;
};

/// Empty if it is in none of our segments.
inline std::optional<Found> locate(Address address) {
  this_thread.catch_up();
  std::optional<Found> found;
  any_device([&](Device& device) {
    if (const auto location = locate(device.allocator().arena(), address))
      found = {*location, &device};
    return found.has_value();
  });
  return found;
}

}  // namespace spillway
