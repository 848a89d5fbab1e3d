// Queries about an arena's blocks, for pointer attributes, IPC and reports. Each function takes the
// arena's lock.
#pragma once

#include "pools/heap/arena.h"
#include "pools/stats/fragmentation_map.h"

namespace spillway {

/// Where an address lies among an arena's segments.
struct Location {
  Extent segment;
  DriverContext* context = nullptr;
  BackendTraits traits;
  PoolKind listed_as{};
  bool shared = false;  ///< Whether the segment may hold other blocks.
  bool evictable = false;

  // The live block that contains the address. These fields are all zero if there is none.
  Address base = 0;
  size_t size = 0;  ///< As requested.
  std::uint64_t id = 0;
  bool synchronous = false;
  bool stream_ordered = false;

  /// Whether the segment comes from SPILLWAY_POOL=async or mapped. To the driver, such memory
  /// belongs to a device and to no context.
  bool is_async_or_mapped() const noexcept { return !traits.exportable && !traits.movable; }
};

/// Returns the segment and the block at `address`, or nothing if the address is in none of the
/// arena's segments.
std::optional<Location> locate(Arena& arena, Address address) ARENA_UNLOCKED;

/// Returns whether the block may be exported under its segment's IPC handle, and if so reserves the
/// handle for it. An importer must never find another block under that handle, so the block must
/// have the segment to itself. A shared pool's segment therefore gives its handle out only once,
/// and any other segment is released when its block is freed.
bool claim_segment_handle(Arena& arena, const Location& block) ARENA_UNLOCKED;

/// Records CU_POINTER_ATTRIBUTE_SYNC_MEMOPS for a block. The driver keeps that flag for a whole
/// segment, so a segment that holds only this block is not reused afterwards.
void set_synchronous(Arena& arena, const Location& block, bool synchronous) ARENA_UNLOCKED;

/// Returns which parts of each segment are in use, for a report.
std::vector<SegmentUse> map_fragmentation(Arena& arena) ARENA_UNLOCKED;

}  // namespace spillway
