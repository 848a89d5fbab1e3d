// How much of one device is free, held and promised, and so whether a request may have more.
//
// The driver's free figure isn't enough. The device part of a movable segment shows there only once
// it has migrated, so by that figure the same bytes could be promised twice.
#pragma once

#include "pools/heap/arena.h"
#include "pools/policy/driver_pool_cache.h"

namespace spillway {

/// The device memory that a request leaves free, for modules and kernels' local memory.
enum class Headroom : std::uint8_t {
  normal,
  spilling,      ///< As it is once something has spilled. An automatic one is larger then.
  not_spilling,  ///< As it is until then.
  none
};

class Budget {
 public:
  /// Room that is set aside during a driver call. It goes back at the end of its scope, unless the
  /// memory that the call brought has been committed by then.
  class Reservation {
   public:
    Reservation(Budget& budget, size_t bytes) ARENA_LOCKED : budget_(budget), bytes_(bytes) {
      budget_.in_reservations_ += bytes_;
      budget_.ever_reserved_ += bytes_;
    }
    Reservation(Reservation&&) = delete;
    ~Reservation() ARENA_LOCKED { budget_.in_reservations_ -= bytes_; }

    /// `before` is empty for a new segment.
    void commit(const Segment& segment, const Extent& before = {}) noexcept ARENA_LOCKED {
      budget_.count_segment(segment, before);
    }

   private:
    Budget& budget_;
    size_t bytes_;
  };

  Budget(Arena& arena, const AllocatorOptions& options) : arena_(arena), options_(options) {
    publish();
  }

  /// Requests reach the driver side by side while there is room for all of them. On a fuller device
  /// they take turns, so that no request is refused for a reservation that then goes back.
  void wait_for_turn(size_t bytes, size_t headroom) ARENA_LOCKED;
  [[nodiscard]] Reservation reserve(size_t bytes) ARENA_LOCKED { return {*this, bytes}; }
  bool has_reservations() const noexcept ARENA_LOCKED { return in_reservations_ > 0; }

  /// A segment counts as held until the driver has it back. A trim of the driver's pool has none.
  void begin_release(const Segment* segment) noexcept ARENA_LOCKED;
  void end_release(const Segment* segment) noexcept ARENA_LOCKED;
  void wait_for_releases() ARENA_LOCKED;

  /// Until the next `observe`, a native block is taken to cost the device just its size.
  void add(const NativeBlock& block) noexcept ARENA_LOCKED;
  void remove(const NativeBlock& block) noexcept ARENA_LOCKED;

  /// Asks the driver what is free, and so learns what others use. See `DriverContext::free_bytes`.
  Status observe(Heap& heap, std::optional<std::uint64_t> lifetime = {}) ARENA_LOCKED;
  void follow_driver_pool(const Heap& heap, size_t change_in_blocks = 0) noexcept ARENA_LOCKED;

  /// Answers `cuMemGetInfo`: what can be allocated without spilling.
  Status quote(Heap& heap, size_t& bytes) ARENA_LOCKED;

  size_t headroom(const Heap& heap, Headroom kind = Headroom::normal) const noexcept ARENA_LOCKED;

  /// An automatic headroom holds no request back until something has spilled.
  bool may_use_headroom() const noexcept ARENA_LOCKED {
    return !options_.headroom && spilled_.now == 0;
  }

  /// What more the process may hold with `headroom` left free, if it first released `released`.
  size_t room(size_t headroom, size_t released = 0) const noexcept ARENA_LOCKED {
    const size_t ceiling = saturating_sub(options_.device_bytes - outside_, headroom);
    return saturating_sub(std::min(options_.limit, ceiling), held_.now - released);
  }

  /// Whether to ask the driver for `bytes`, which take `cost` from the device's free memory.
  bool admits(size_t bytes, size_t cost, size_t headroom) const noexcept ARENA_LOCKED;

  /// Whether the live blocks and one more would fit if nothing were pooled, by bytes alone.
  bool would_fit_unpooled(size_t request) const noexcept ARENA_LOCKED;
  bool may_overcommit(size_t request) const noexcept ARENA_LOCKED;

  size_t idle() const noexcept ARENA_LOCKED { return arena_.occupancy.idle + driver_pool.idle(); }
  size_t spilled() const noexcept ARENA_LOCKED { return spilled_.now; }
  size_t promised() const noexcept ARENA_LOCKED { return promised_; }
  size_t bytes_leaving() const noexcept ARENA_LOCKED { return bytes_leaving_; }
  std::uint64_t releases() const noexcept ARENA_LOCKED { return releases_; }
  void describe(DeviceUsage& usage) const noexcept ARENA_LOCKED;

  DriverPoolCache driver_pool ARENA_GUARDED;

  /// The `mark` of `sizing::refusal_is_due`. It falls with the spilled bytes.
  std::optional<size_t> refusal_mark ARENA_GUARDED;

 private:
  void count_segment(const Segment& segment, const Extent& before) noexcept ARENA_LOCKED;
  void change(const Pool* pool, const Extent& before, const Extent& after) noexcept ARENA_LOCKED;
  void follow_packing() noexcept ARENA_LOCKED;
  void publish() noexcept ARENA_LOCKED;
  size_t free() const noexcept ARENA_LOCKED {
    return saturating_sub(options_.device_bytes - outside_, held_.now);
  }

  Arena& arena_;
  const AllocatorOptions& options_;
  Gauge held_ ARENA_GUARDED;  ///< Device bytes, including the promised ones.
  Gauge held_for_sizing_ ARENA_GUARDED;
  Gauge spilled_ ARENA_GUARDED;
  size_t promised_ ARENA_GUARDED = 0;  ///< The device parts of movable segments.
  size_t outside_ ARENA_GUARDED = 0;  ///< Used by other processes and by calls that no pool serves.
  size_t native_ ARENA_GUARDED = 0;   ///< These two are parts of `outside_`.
  size_t slack_ ARENA_GUARDED = 0;
  size_t in_reservations_ ARENA_GUARDED = 0;
  size_t ever_reserved_ ARENA_GUARDED = 0;
  size_t bytes_leaving_ ARENA_GUARDED = 0;
  unsigned releases_under_way_ ARENA_GUARDED = 0;
  std::uint64_t releases_ ARENA_GUARDED = 0;
};

}  // namespace spillway
