// A heap holds one context's memory: its pools, its live blocks and its segments. A segment is busy
// while it has a live or pending block, and idle otherwise.
#pragma once

#include <atomic>

#include "pools/core/address_table.h"
#include "pools/heap/packed_segments.h"
#include "pools/stats/usage.h"
#include "pools/suballoc/pool_set.h"

namespace spillway {

/// How the segments of all a device's heaps are used. The peaks decide how much is cached.
struct Occupancy {
  Gauge busy;                ///< Device bytes in segments that have a block in use.
  Gauge live;                ///< Requested bytes in live blocks.
  size_t footprints = 0;     ///< What those blocks would take as separate driver allocations.
  size_t idle = 0;           ///< Device bytes in idle segments.
  size_t reserved_idle = 0;  ///< The part of `idle` that is in `PoolTraits::reserved` pools.
  std::uint64_t sweeps = 0;  ///< Counts the sweeps. Idle segments age by this clock.
};

/// The arena's lock guards a heap, except for `backends`, `lifetime` and `blocks.probably_holds`.
class Heap {
 public:
  using Segments = std::list<Segment>;

  Heap(const Backends& backends, BlockStore& store, Occupancy& occupancy,
       std::unique_ptr<Router> router)
      : backends(backends),
        pools(backends, store, std::move(router)),
        backend_cache(cache_behind(pools)),
        occupancy_(occupancy) {}

  /// Adds an idle segment. Changes nothing if it throws.
  Segment& add(Pool& pool, const Extent& extent, const GrowthPlan& plan) ARENA_LOCKED;

  /// Forgets a segment and its blocks. The segment's record moves to `leaving`, where the caller
  /// keeps it until the memory has been released.
  void remove(Segment& segment, Segments& leaving) noexcept ARENA_LOCKED;

  /// Marks the segments of a block as busy, after a pool has given the block out. In a mapped pool
  /// a block can span several segments.
  void occupy(const Block& block) noexcept ARENA_LOCKED {
    Segment* segment = block.segment;
    do {
      if (segment->blocks_in_use++ == 0) make_busy(*segment);
    } while ((segment = segment->next) != nullptr && segment->extent.base < block.end());
  }

  /// Makes a block free for reuse.
  void release(Block& block) noexcept ARENA_LOCKED {
    Segment& first = *block.segment;
    for (Segment* further = first.next; further != nullptr && further->extent.base < block.end();
         further = further->next) {
      if (--further->blocks_in_use == 0) make_idle(*further);
    }
    if (--first.blocks_in_use == 0) make_idle(first);
    first.pool->release(block);
  }

  /// Calls `change()`, which moves some of the segment's granules between the device and the host,
  /// and updates the occupancy to match.
  void change_split(Segment& segment, auto change) noexcept ARENA_LOCKED {
    // An idle segment's list depends on how much of it is on the device, so take it out and list it
    // anew.
    const bool is_idle = segment.blocks_in_use == 0;
    if (is_idle) make_busy(segment);
    const size_t before = segment.device_bytes();
    change();
    occupancy_.busy.replace(before, segment.device_bytes());
    if (is_idle) make_idle(segment);
  }

  const Backends backends;
  PoolSet pools ARENA_GUARDED;
  BackendCache* const backend_cache;  ///< Null unless the backend of its pools keeps a cache.
  AddressTable blocks;                ///< The live blocks, by address.
  PackedSegments packed ARENA_GUARDED;

  /// The idle segments, in the order in which to release them: first those that aren't worth
  /// caching, and then the longest idle. Segments of `PoolTraits::reserved` pools have a list of
  /// their own.
  Segments idle ARENA_GUARDED;
  Segments idle_reserved ARENA_GUARDED;

  /// The idle segments that small spilled blocks have shared. They lie wholly on the host, so
  /// releasing them makes no room on the device.
  Segments idle_on_host ARENA_GUARDED;

  /// Whether small blocks have ever shared an evictable segment. See `Budget::may_overcommit`.
  bool has_had_shared_evictable ARENA_GUARDED = false;

  /// The value of `DriverContext::lifetime` that the segments belong to.
  std::atomic<std::uint64_t> lifetime{backends.context.lifetime()};
  /// The same context's second heap, or null. It holds the stand-ins: blocks that Spillway serves
  /// in place of a stream-ordered pool's. They have to outlive the context, so they share no
  /// segment with other blocks.
  Heap* stand_ins = nullptr;

  /// Links a device's heaps, so that a free can search them without the lock.
  Heap* older = nullptr;

 private:
  static BackendCache* cache_behind(const PoolSet& pools) noexcept {
    return pools.routed().empty() ? nullptr : pools.routed().front()->backend.cache();
  }

  Segments& idle_list(const Segment& segment) noexcept ARENA_LOCKED {
    if (segment.pool->traits.reserved) return idle_reserved;
    return segment.device_bytes() == 0 && segment.pool->traits.shared ? idle_on_host : idle;
  }

  void make_busy(Segment& segment) noexcept ARENA_LOCKED {
    busy_.splice(busy_.end(), idle_list(segment), segment.place);
    occupancy_.busy.add(segment.device_bytes());
    count_idle(segment, -segment.device_bytes());
  }

  void make_idle(Segment& segment) noexcept ARENA_LOCKED {
    occupancy_.busy.subtract(segment.device_bytes());
    list_as_idle(segment, busy_);
  }

  void list_as_idle(Segment& segment, Segments& from) noexcept ARENA_LOCKED {
    Segments& list = idle_list(segment);
    list.splice(segment.cached ? list.end() : list.begin(), from, segment.place);
    segment.idle_since = occupancy_.sweeps;
    count_idle(segment, segment.device_bytes());
  }

  /// A decrease is passed as a negated `change`, which relies on unsigned wrap-around.
  void count_idle(const Segment& segment, size_t change) noexcept ARENA_LOCKED {
    occupancy_.idle += change;
    if (segment.pool->traits.reserved) occupancy_.reserved_idle += change;
  }

  Occupancy& occupancy_;
  Segments busy_ ARENA_GUARDED;
};

}  // namespace spillway
