// A range of addresses whose use is watched.
#pragma once

#include "pools/core/backend.h"

namespace spillway {

/// A segment of Spillway's, a mapping that the program has made, or a stream-ordered block.
struct Region {
  enum class Kind : std::uint8_t {
    movable,  ///< Spillway can move it.
    plain,    ///< It can't move, but would be movable under SPILLWAY_PLACEMENT=use.
    fixed     ///< It stays where it was placed under any setting.
  };

  Address end() const noexcept { return base + size; }
  bool is_on_host(size_t granule_index) const noexcept {
    return places != nullptr && places->is_on_host(granule_index);
  }

  Address base = 0;
  size_t size = 0;
  std::uint64_t serial = 0;  ///< Tells it from a later region at the same address.
  SiteId site = no_site;     ///< The call stack of the request that it was made for.
  Kind kind = Kind::fixed;

  /// Where its granules lie, or null if it stays on the device. Uses are counted some time after
  /// they happen, so the map is shared and may outlive its segment.
  std::shared_ptr<const GranuleMap> places;
};

}  // namespace spillway
