// How the allocator tells placement by use where memory lies, and asks it for room.
#pragma once

#include "pools/core/backend.h"

namespace spillway {

/// A range whose use is watched: a segment, a mapping of the program's, or a stream-ordered block.
struct Region {
  enum class Kind : std::uint8_t {
    movable,
    movable_by_use,  ///< Not as it is, but SPILLWAY_PLACEMENT=use would have made it so.
    fixed
  };

  Address base = 0;
  size_t size = 0;
  size_t host_bytes = 0;     ///< At its end.
  std::uint64_t serial = 0;  ///< Tells it from a later region at the same address.
  SiteId site = no_site;     ///< Of the request that it was made for.
  Kind kind = Kind::fixed;
};

/// All but `demote` may be called under the arena's lock, and must not block.
class UseSink {
 public:
  virtual ~UseSink() = default;

  virtual void added(const Region& region) noexcept = 0;
  virtual void removed(Address base, std::uint64_t serial) noexcept = 0;

  /// For a region of which just the last `host_bytes` now lie on the host.
  virtual void moved(Address base, size_t host_bytes) noexcept = 0;

  /// Whether the device is so full that launches are worth looking at.
  virtual void watch(bool is_wanted) noexcept = 0;

  /// Moves at least `bytes` of the coldest memory to the host if it can, and returns how many.
  virtual size_t demote(size_t bytes) ARENA_UNLOCKED = 0;
};

/// What a device's budget says, in bytes. At most one of the two is above 0.
struct Room {
  size_t free = 0;
  size_t excess = 0;  ///< Beyond the limit, or into the headroom.
};

/// Part of a region that is to change sides.
struct Move {
  Address base = 0;  ///< The region's.
  std::uint64_t serial = 0;
  size_t offset = 0;
  size_t bytes = 0;
  bool to_host = false;
};

}  // namespace spillway
