// How much of one device is free, held and promised, and so whether a request may have more.
//
// The driver's free figure isn't enough. The device part of a movable segment shows there only once
// it has migrated, so by that figure the same bytes could be promised twice. And the driver keeps
// device memory that managed pages have left or have yet to use, which looks like a neighbour's.
#pragma once

#include "pools/heap/arena.h"
#include "pools/heat/use_log.h"
#include "pools/residency/backend_cache_usage.h"
#include "pools/residency/native_usage.h"

namespace spillway {

/// How much device memory a request leaves free, for modules and for kernels' local memory. If the
/// user has set SPILLWAY_HEADROOM, every kind but `none` is that size. Otherwise the headroom is
/// automatic: it is small until something has spilled, and larger from then on.
enum class Headroom : std::uint8_t {
  required,   ///< What a request must leave now. Until something has spilled, that is nothing.
  preferred,  ///< What a request leaves now if it can: `before_spilling` or `spilling`.
  before_spilling,
  spilling,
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

    /// Counts the new segment that the call has brought.
    void commit(const Segment& segment) noexcept ARENA_LOCKED { budget_.count_segment(segment); }

   private:
    Budget& budget_;
    size_t bytes_;
  };

  Budget(Arena& arena, const AllocatorOptions& options, ProgramPools* program_pools = nullptr,
         UseLog* uses = nullptr)
      : arena_(arena),
        options_(options),
        program_pools_(program_pools),
        uses_(uses),
        device_limit_(options.limit) {
    publish();
  }

  /// The most device memory that the process may hold. It starts as SPILLWAY_DEVICE_LIMIT.
  size_t device_limit() const noexcept { return device_limit_.load(std::memory_order_relaxed); }
  void set_device_limit(size_t bytes) noexcept ARENA_LOCKED {
    device_limit_ = bytes;
    publish();
  }

  /// The device's size, cut to that limit.
  size_t usable_bytes() const noexcept { return std::min(options_.device_bytes, device_limit()); }

  /// For a segment whose granule map has just changed.
  void segment_moved(const Segment& segment, Split before) noexcept ARENA_LOCKED;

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

  /// Asks the driver what the program's pools hold.
  void follow_program_pools() ARENA_LOCKED;

  /// Has them give back their caches, and returns how much that was.
  size_t trim_program_pools() ARENA_LOCKED;

  /// Whether the driver alone may judge a native request: there is no limit or headroom to keep,
  /// and no movable memory that it would evict.
  bool can_skip_budget() const noexcept { return can_skip_budget_.load(std::memory_order_relaxed); }

  /// Asks the driver what is free, and so learns what others use. See `DriverContext::free_bytes`.
  Status observe(Heap& heap, std::optional<std::uint64_t> lifetime = {}) ARENA_LOCKED;
  void follow_backend_cache(const Heap& heap, size_t change_in_blocks = 0) noexcept ARENA_LOCKED;

  /// Answers `cuMemGetInfo`: what can be allocated without spilling, or with up to `extra` spilled.
  Status quote(Heap& heap, size_t extra, size_t& bytes) ARENA_LOCKED;

  /// The one rule for the headroom, which every family of calls and every move follows.
  size_t headroom(Headroom kind = Headroom::preferred) const noexcept ARENA_LOCKED;

  /// An automatic headroom holds no request back until something has spilled.
  bool may_use_headroom() const noexcept ARENA_LOCKED {
    return !options_.headroom && spilled_.now == 0;
  }

  /// What more the process may hold with `headroom` left free, if it first released `released`.
  size_t room(size_t headroom, size_t released = 0) const noexcept ARENA_LOCKED {
    const size_t ceiling = saturating_sub(options_.device_bytes - outside_, headroom);
    return saturating_sub(std::min(limit(), ceiling), held_.now - released);
  }

  /// Whether to ask the driver for `bytes`, which take `cost` from the device's free memory.
  bool admits(size_t bytes, size_t cost, size_t headroom) const noexcept ARENA_LOCKED;

  bool is_within_limit(size_t bytes) const noexcept ARENA_LOCKED {
    return bytes <= saturating_sub(limit(), held_.now);
  }

  size_t beyond_limit() const noexcept ARENA_LOCKED {
    return saturating_sub(held_.now + natives_.held(), device_limit());
  }

  /// By how much the process is beyond its limit, or into `headroom`.
  size_t excess(size_t headroom) const noexcept ARENA_LOCKED {
    return std::max(beyond_limit(), saturating_sub(headroom, free()));
  }

  /// Whether a request that doesn't fit should be refused before it spills. See `Refusal`.
  bool should_refuse_first(size_t bytes, Refusal refusal) const noexcept ARENA_LOCKED;

  /// For a request that has put bytes on the host.
  void note_spill(Refusal refusal) noexcept ARENA_LOCKED {
    if (refusal == Refusal::done) refusal_mark_ = std::max(refusal_mark_.value_or(0), spilled());
  }

  /// Whether the live blocks and one more would fit if nothing were pooled, by bytes alone.
  bool would_fit_unpooled(size_t request) const noexcept ARENA_LOCKED;
  bool may_overcommit(size_t request) const noexcept ARENA_LOCKED;

  size_t idle() const noexcept ARENA_LOCKED { return arena_.occupancy.idle + backend_cache.idle(); }
  size_t spilled() const noexcept ARENA_LOCKED { return spilled_.now; }
  size_t spilled_segments() const noexcept ARENA_LOCKED { return spilled_.now - spilled_natives_; }
  size_t spare_in_program_pools() const noexcept ARENA_LOCKED { return natives_.spare(); }
  size_t movable_device_bytes() const noexcept ARENA_LOCKED { return movable_device_bytes_; }
  size_t bytes_leaving() const noexcept ARENA_LOCKED { return bytes_leaving_; }
  std::uint64_t releases() const noexcept ARENA_LOCKED { return releases_; }
  void describe(DeviceUsage& usage) const noexcept ARENA_LOCKED;

  BackendCacheUsage backend_cache ARENA_GUARDED;

 private:
  void count_segment(const Segment& segment) noexcept ARENA_LOCKED;
  void change(const Pool* pool, Split before, Split after) noexcept ARENA_LOCKED;
  void change_natives(auto change) noexcept ARENA_LOCKED;
  void change_spilled(size_t before, size_t after) noexcept ARENA_LOCKED;
  void follow_packing() noexcept ARENA_LOCKED;
  void publish() noexcept ARENA_LOCKED;

  /// What native allocations leave of the device limit.
  size_t limit() const noexcept ARENA_LOCKED {
    return saturating_sub(device_limit(), natives_.held());
  }
  size_t free() const noexcept ARENA_LOCKED {
    return saturating_sub(options_.device_bytes - outside_, held_.now);
  }

  Arena& arena_;
  const AllocatorOptions& options_;
  ProgramPools* program_pools_;  ///< These two are null in a model of a device.
  UseLog* uses_;
  std::atomic<size_t> device_limit_;
  std::atomic<bool> can_skip_budget_;
  Gauge held_ ARENA_GUARDED;  ///< Device bytes, including the promised ones.
  Gauge held_for_sizing_ ARENA_GUARDED;
  Gauge spilled_ ARENA_GUARDED;
  size_t spilled_natives_ ARENA_GUARDED = 0;       ///< The part of that which lies in no segment.
  size_t movable_device_bytes_ ARENA_GUARDED = 0;  ///< The device parts of movable segments.
  size_t outside_ ARENA_GUARDED = 0;  ///< Used by other processes and by calls that no pool serves.
  NativeUsage natives_ ARENA_GUARDED;  ///< These two are parts of `outside_`.
  size_t slack_ ARENA_GUARDED = 0;
  size_t in_reservations_ ARENA_GUARDED = 0;
  size_t ever_reserved_ ARENA_GUARDED = 0;
  size_t bytes_leaving_ ARENA_GUARDED = 0;
  unsigned releases_under_way_ ARENA_GUARDED = 0;
  std::uint64_t releases_ ARENA_GUARDED = 0;
  std::uint64_t pool_queries_ ARENA_GUARDED = 0;
  std::uint64_t latest_pool_answer_ ARENA_GUARDED = 0;

  /// The `mark` of `sizing::refusal_is_due`. It falls with the spilled bytes.
  std::optional<size_t> refusal_mark_ ARENA_GUARDED;
};

}  // namespace spillway
