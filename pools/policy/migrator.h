// Promotes spilled segments to the device when it has room again. A request that needs that room
// has them demoted, or a temporary that used to fit would spill every time. One that can't spill
// has any movable memory demoted.
//
// Under SPILLWAY_PLACEMENT=use it chooses nothing itself, and only makes the moves that it is
// given.
#pragma once

#include <set>

#include "pools/residency/budget.h"

namespace spillway {

class Migrator {
 public:
  Migrator(Arena& arena, Budget& budget, Placement placement = Placement::order)
      : arena_(arena), budget_(budget), by_use_(placement == Placement::use) {}

  /// For each new segment, and each that is removed.
  void track(const Segment& segment, SiteId site) ARENA_LOCKED;
  void forget(const Segment& segment) noexcept ARENA_LOCKED;

  /// Whether something could be promoted, once the idle segments were released.
  bool may_promote(const Heap& heap) const noexcept ARENA_LOCKED;

  /// How many of the idle bytes should be released for that.
  size_t room_wanted(const Heap& heap) const noexcept ARENA_LOCKED;

  /// As far as there is room. It never waits for the program's work.
  void promote() ARENA_LOCKED;

  /// Demotes at least `wanted` bytes if it can, and returns how many it has demoted. `unlimited` is
  /// for a call that doesn't say how much it needs. See `demotable` for what may go.
  size_t demote(size_t wanted, bool cannot_spill) ARENA_LOCKED;

  /// False if its segment has gone, or a move to the device would take room that isn't there.
  bool move(const Move& part) ARENA_LOCKED;

  void hold_off(unsigned sweeps) noexcept ARENA_LOCKED {
    next_sweep_ = std::max(next_sweep_, arena_.occupancy.sweeps + sweeps);
  }

  /// How much `demote` could move for a request. All movable memory makes way for one that can't
  /// spill. For any other, only what has been promoted does.
  size_t demotable(bool cannot_spill) const noexcept ARENA_LOCKED {
    return cannot_spill ? budget_.movable_device_bytes() : by_use_ ? 0 : promoted_now_;
  }
  void describe(DeviceUsage& usage) const noexcept ARENA_LOCKED {
    usage.bytes_promoted = ever_promoted_;
    usage.bytes_demoted = ever_demoted_;
  }

  /// Nothing is promoted while a request is looking for room, which it needs more.
  unsigned requests_under_way ARENA_GUARDED = 0;

 private:
  using Bases = std::set<Address>;

  /// The lowest busy segment of `bases` from `address` up whose context is live, or null.
  const Segment* next_in(const Bases& bases, Address address) const noexcept ARENA_LOCKED;

  /// Demotes up to `movable(segment)` bytes of each of those segments, until `wanted` have gone.
  size_t demote_from(const Bases& bases, size_t wanted, auto movable) ARENA_LOCKED;
  bool move(const Segment& segment, size_t host_bytes) ARENA_LOCKED;

  Arena& arena_;
  Budget& budget_;
  const bool by_use_;
  Bases movable_ ARENA_GUARDED;
  Bases on_host_ ARENA_GUARDED;   ///< Segments with a part on the host.
  Bases promoted_ ARENA_GUARDED;  ///< Segments with a promoted part.
  size_t promoted_now_ ARENA_GUARDED = 0;
  size_t ever_promoted_ ARENA_GUARDED = 0;
  size_t ever_demoted_ ARENA_GUARDED = 0;
  unsigned demotions_ ARENA_GUARDED = 0;
  std::uint64_t next_sweep_ ARENA_GUARDED = 0;  ///< Nothing is promoted before it.
};

}  // namespace spillway
