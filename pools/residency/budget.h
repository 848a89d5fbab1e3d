// The budget of one device: how much of its memory is free, held by Spillway or used by others, and
// so whether a request may have more.
//
// The driver's figure of free memory isn't enough, for two reasons. The device part of a movable
// segment appears in that figure only once it has migrated, so the same bytes could be given to two
// requests. And the driver keeps "leftovers", device memory that managed pages have left or have
// yet to use, which look as if another process held them.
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
  /// Device memory that is set aside during a driver call, so that other threads don't count on it
  /// while the arena's lock is released. The reservation ends with its scope. Memory that the call
  /// has brought stays counted only if it has been passed to `commit`.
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

  /// The most that the process should hold beside its neighbours. It acts as a second limit.
  size_t share() const noexcept ARENA_LOCKED { return share_; }
  void set_share(size_t bytes) noexcept ARENA_LOCKED {
    share_ = bytes;
    publish();
  }

  /// `Sharing` says here what the sharing neighbours hold, or nothing if there are none, and what
  /// else is used outside this process. While there are neighbours, `observe` leaves both alone.
  void set_neighbours(std::optional<size_t> held, size_t unshared) noexcept ARENA_LOCKED;
  bool has_neighbours() const noexcept ARENA_LOCKED { return neighbours_.has_value(); }
  size_t unshared() const noexcept ARENA_LOCKED {
    return saturating_sub(outside_, neighbours_.value_or(0) + natives_.held() + slack_);
  }

  /// What counts against the limit: the pools' memory on the device, and native allocations.
  size_t on_device() const noexcept ARENA_LOCKED { return held_.now + natives_.held(); }

  /// Returns the device's size, or the limit if that is lower.
  size_t usable_bytes() const noexcept { return std::min(options_.device_bytes, device_limit()); }

  /// Updates the totals after some of a segment's granules have moved. `before` is its earlier
  /// split.
  void segment_moved(const Segment& segment, Split before) noexcept ARENA_LOCKED;

  /// Call `begin_demotion` before the driver is asked to move memory to the host, and
  /// `end_demotions` when all such moves have arrived. The driver's figure falls between the two.
  void begin_demotion(size_t bytes) noexcept ARENA_LOCKED { demotions_begun_ += bytes; }
  void end_demotions() noexcept ARENA_LOCKED { demotions_ended_ = demotions_begun_; }

  /// Take a mark before asking the driver for its figure. `demoted_since` is then the most by which
  /// this process's own demotions can have lowered that figure.
  size_t demotion_mark() const noexcept ARENA_LOCKED { return demotions_ended_; }
  size_t demoted_since(size_t mark) const noexcept ARENA_LOCKED { return demotions_begun_ - mark; }

  /// Waits until a request for `bytes` may call the driver. Requests call it concurrently while
  /// there is room for all of them. On a fuller device they take turns, so that no request is
  /// refused because of a reservation that is then not used. After the wait, the caller calls
  /// `reserve`.
  void wait_for_turn(size_t bytes, size_t headroom) ARENA_LOCKED;
  [[nodiscard]] Reservation reserve(size_t bytes) ARENA_LOCKED { return {*this, bytes}; }
  bool has_reservations() const noexcept ARENA_LOCKED { return in_reservations_ > 0; }

  /// Call the first two around a release to the driver. The segment counts as held until the driver
  /// has it back. For a trim of one of the driver's pools, `segment` is null. `wait_for_releases`
  /// waits until no release is under way in any thread.
  void begin_release(const Segment* segment) noexcept ARENA_LOCKED;
  void end_release(const Segment* segment) noexcept ARENA_LOCKED;
  void wait_for_releases() ARENA_LOCKED;

  /// These count a native block, which the driver has allocated for the program itself. Until the
  /// next `observe`, the block is assumed to take exactly its own size from the device.
  void add(const NativeBlock& block) noexcept ARENA_LOCKED;
  void remove(const NativeBlock& block) noexcept ARENA_LOCKED;

  /// Asks the driver how much the program's stream-ordered pools hold.
  void follow_program_pools() ARENA_LOCKED;

  /// Makes those pools release their caches, and returns how many bytes that has freed.
  size_t trim_program_pools() ARENA_LOCKED;

  /// Whether a native request may go to the driver unchecked: there is no limit or headroom to
  /// keep, nothing has spilled, and there is no movable memory that the driver would evict.
  bool can_skip_budget() const noexcept { return can_skip_budget_.load(std::memory_order_relaxed); }

  /// Asks the driver how much memory is free, and from that updates the estimate of what is used
  /// outside the pools. See `DriverContext::free_bytes` for `lifetime`.
  Status observe(Heap& heap, std::optional<std::uint64_t> lifetime = {}) ARENA_LOCKED;

  /// The driver's figure of used bytes, with how much of it this process holds for certain, and how
  /// much more it may hold.
  struct Reading {
    size_t used = 0;
    size_t held = 0;
    size_t leftovers = 0;
  };

  /// Like `observe`, for any thread, but it changes no estimate. Returns nothing if the driver has
  /// failed, or if segments have both come and gone meanwhile.
  std::optional<Reading> read_driver(Heap& heap) ARENA_LOCKED;

  /// Updates the totals from the size of the heap's `BackendCache`, if it has one. Makes no driver
  /// call.
  void follow_backend_cache(const Heap& heap, size_t change_in_blocks = 0) noexcept ARENA_LOCKED;

  /// Sets `bytes` to the free memory that `cuMemGetInfo` should report: what can be allocated
  /// without spilling, or with up to `extra` bytes spilled. Idle segments count as free.
  /// `entitlement` is what the process could hold once its neighbours had yielded.
  Status quote(Heap& heap, std::optional<std::uint64_t> lifetime, size_t extra, size_t entitlement,
               size_t& bytes) ARENA_LOCKED;

  /// Returns the headroom of that kind in bytes. Every family of calls and every move gets its
  /// headroom from here.
  size_t headroom(Headroom kind = Headroom::preferred) const noexcept ARENA_LOCKED;

  /// Whether a request may take the headroom. An automatic headroom holds no request back until
  /// something has spilled.
  bool may_use_headroom() const noexcept ARENA_LOCKED {
    return !options_.headroom && spilled_.now == 0;
  }

  /// Whether new memory should be movable, so that it can be placed by its use. Under
  /// SPILLWAY_PLACEMENT=auto that is so from the first spill on.
  bool wants_movable_memory() const noexcept ARENA_LOCKED {
    return options_.placement == Placement::use ||
           (options_.placement == Placement::automatic && has_ever_spilled());
  }
  bool has_ever_spilled() const noexcept ARENA_LOCKED { return spilled_.peak > 0; }

  /// The headroom that the user has set, or 0.
  size_t fixed_headroom() const noexcept { return options_.headroom.value_or(0); }

  /// Returns how many more bytes the pools may hold with `headroom` left free, if they first
  /// released `released` bytes.
  size_t room(size_t headroom, size_t released = 0) const noexcept ARENA_LOCKED {
    const size_t ceiling = saturating_sub(options_.device_bytes - outside_, headroom);
    return saturating_sub(std::min(limit(), ceiling), held_.now - released);
  }

  /// Whether the budget allows asking the driver for `bytes`. `cost` is what they would take from
  /// the device's free memory, which rounding or packing can make more or less than `bytes`.
  bool admits(size_t bytes, size_t cost, size_t headroom) const noexcept ARENA_LOCKED;

  bool is_within_limit(size_t bytes) const noexcept ARENA_LOCKED {
    return bytes <= saturating_sub(limit(), held_.now);
  }

  size_t beyond_limit() const noexcept ARENA_LOCKED {
    return saturating_sub(on_device(), std::min(device_limit(), share_));
  }

  /// Returns how many bytes have to leave the device to meet the limit and to leave `headroom`
  /// free.
  size_t excess(size_t headroom) const noexcept ARENA_LOCKED {
    return std::max(beyond_limit(), saturating_sub(headroom, free()));
  }

  /// Whether a request that doesn't fit should be refused before it spills. See `Refusal`.
  bool should_refuse_first(size_t bytes, Refusal refusal) const noexcept ARENA_LOCKED;

  /// Call this after a request has spilled. If its caller had already emptied its cache, the next
  /// first refusal is put off: see `sizing::refusal_is_due`.
  void note_spill(Refusal refusal) noexcept ARENA_LOCKED {
    if (refusal == Refusal::done) refusal_mark_ = std::max(refusal_mark_.value_or(0), spilled());
  }

  /// Whether the live blocks and one more request would fit if each were a driver allocation of its
  /// own. This compares only byte counts.
  bool would_fit_unpooled(size_t request) const noexcept ARENA_LOCKED;

  /// Whether a request that would fit unpooled may take the process slightly beyond the device's
  /// capacity. See `sizing::most_overcommitted`.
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

  /// If set, it is called under the lock whenever granules have begun to move to the device.
  std::function<void()> on_promotion ARENA_GUARDED;

 private:
  /// A reading of `observe`, with the budget's counters as they were before it asked the driver.
  struct Observation : Reading {
    std::uint64_t number = 0;
    std::uint64_t releases = 0;
    size_t demotion_mark = 0;
  };

  void notice_exits(const Observation& now) noexcept ARENA_LOCKED;
  void count_segment(const Segment& segment) noexcept ARENA_LOCKED;
  void change(const Pool* pool, Split before, Split after) noexcept ARENA_LOCKED;
  void change_natives(auto change) noexcept ARENA_LOCKED;
  void change_spilled(size_t before, size_t after) noexcept ARENA_LOCKED;
  void follow_packing() noexcept ARENA_LOCKED;
  void publish() noexcept ARENA_LOCKED;

  /// Returns how much of the limit and the share the native allocations leave for the pools.
  size_t limit() const noexcept ARENA_LOCKED {
    return saturating_sub(std::min(device_limit(), share_), natives_.held());
  }
  size_t free() const noexcept ARENA_LOCKED {
    return saturating_sub(options_.device_bytes - outside_, held_.now);
  }

  Arena& arena_;
  const AllocatorOptions& options_;
  ProgramPools* program_pools_;  ///< Null in a model of a device, as is `uses_`.
  UseLog* uses_;
  std::atomic<size_t> device_limit_;
  std::atomic<bool> can_skip_budget_;

  size_t share_ ARENA_GUARDED = unlimited;
  std::optional<size_t> neighbours_ ARENA_GUARDED;  ///< The part of `outside_` that they hold.
  Gauge yielded_ ARENA_GUARDED;  ///< The part of `spilled_` that has left to meet the share.

  Observation last_observed_ ARENA_GUARDED;
  size_t demotions_begun_ ARENA_GUARDED = 0;  ///< In bytes, over the whole run, as is the next.
  size_t demotions_ended_ ARENA_GUARDED = 0;

  /// The pools' device bytes, including those of movable segments that have yet to migrate.
  Gauge held_ ARENA_GUARDED;

  Gauge held_for_sizing_ ARENA_GUARDED;       ///< `held_` without `PoolTraits::set_apart` pools.
  Gauge spilled_ ARENA_GUARDED;               ///< Bytes on the host.
  size_t spilled_natives_ ARENA_GUARDED = 0;  ///< The part of `spilled_` in native blocks.
  size_t movable_device_bytes_ ARENA_GUARDED = 0;  ///< The device parts of movable segments.

  /// Device memory that is used outside the pools: by other processes, contexts, modules and native
  /// allocations. It includes `natives_` and `slack_`.
  size_t outside_ ARENA_GUARDED = 0;

  NativeUsage natives_ ARENA_GUARDED;

  /// The unused parts of the granules into which the driver has packed small segments.
  size_t slack_ ARENA_GUARDED = 0;

  size_t in_reservations_ ARENA_GUARDED = 0;
  size_t ever_reserved_ ARENA_GUARDED = 0;  ///< The sum of all reservations so far.
  size_t bytes_leaving_ ARENA_GUARDED = 0;  ///< Device bytes of segments being released.
  unsigned releases_under_way_ ARENA_GUARDED = 0;
  std::uint64_t releases_ ARENA_GUARDED = 0;  ///< How many releases have finished.

  // `follow_program_pools` numbers its queries, so that an old answer never replaces a newer one.
  std::uint64_t pool_queries_ ARENA_GUARDED = 0;
  std::uint64_t latest_pool_answer_ ARENA_GUARDED = 0;

  /// The `mark` of `sizing::refusal_is_due`. It falls with the spilled bytes.
  std::optional<size_t> refusal_mark_ ARENA_GUARDED;
};

}  // namespace spillway
