// One device's residency engine. It decides when memory should move, asks the right planner which
// granules, and hands the plan to the mover.
//
// To promote is to move a granule from the host to the device, and to demote is to move it back.
#pragma once

#include "pools/heat/use_tracker.h"
#include "pools/residency/mover.h"
#include "pools/residency/trials.h"

namespace spillway {

class Residency {
 public:
  /// Marks a request as looking for room. See `Mover::requests_under_way`.
  class RequestUnderWay {
   public:
    explicit RequestUnderWay(Residency& residency) ARENA_LOCKED : mover_(residency.mover_) {
      ++mover_.requests_under_way;
    }
    RequestUnderWay(RequestUnderWay&&) = delete;
    ~RequestUnderWay() ARENA_LOCKED { --mover_.requests_under_way; }

   private:
    Mover& mover_;
  };

  /// `uses` is null in a model of a device, where all memory counts as cold.
  Residency(Arena& arena, Budget& budget, Placement placement, UseTracker* uses)
      : arena_(arena),
        budget_(budget),
        uses_(uses),
        segments_(arena),
        mover_(arena, budget, segments_,
               placement != Placement::order && uses != nullptr ? &uses->log : nullptr) {}

  /// Every segment is passed to `track` when it is added, and to `forget` when it is removed.
  void track(const Segment& segment, SiteId site) ARENA_LOCKED;
  void forget(const Segment& segment) noexcept ARENA_LOCKED;

  /// Shows a planner every movable segment, and starts its moves. It waits for no move. It does
  /// nothing while an earlier plan is unfinished, or while another thread is moving memory.
  void follow(const Planner& planner, ShouldContinue should_continue) ARENA_LOCKED;

  /// Lets a plan that has been started go on. Returns whether it is still unfinished.
  bool advance(ShouldContinue should_continue) ARENA_LOCKED;

  /// One round of placement by use, if anything has spilled. With `observe` it first asks the
  /// driver what other processes use. Only the device thread may call this.
  void place_by_use(Instant now, bool observe, ShouldContinue should_continue) ARENA_LOCKED;

  /// Call `note_demand` after each slow request, and `notice_that_job_fits` in each round. That
  /// returns true once all the job's memory would have fitted the device for a whole step and a
  /// second. Promotions then resume, however often requests have taken the room back before.
  void note_demand() noexcept ARENA_LOCKED;
  bool notice_that_job_fits(const JobTime& time) noexcept ARENA_LOCKED;

  /// Has the driver evict the segment at `base` if a module needs room, after those that have been
  /// offered before and ahead of all others.
  void offer_for_eviction(Address base) ARENA_LOCKED;

  /// For each round. The driver may have evicted pages while the device was full. They are brought
  /// back once it has had room for a whole step and a second.
  void recall_evicted_pages(const JobTime& time) ARENA_LOCKED;

  /// Starts to promote as much as there is room for. Where the heat is known it leaves that to the
  /// next round, which picks the hottest granules.
  void promote(ShouldContinue should_continue = always) ARENA_LOCKED;

  /// Whether something could be promoted, once the idle segments were released.
  bool may_promote(const Heap& heap) const noexcept ARENA_LOCKED;

  /// How many of the idle bytes should be released to make room for promotions.
  size_t room_wanted(const Heap& heap) const noexcept ARENA_LOCKED;

  /// `promote` does nothing for this many sweeps.
  void pause_promotions(unsigned sweeps) noexcept ARENA_LOCKED {
    paused_until_ = std::max(paused_until_, arena_.occupancy.sweeps + sweeps);
  }

  /// How much `demote` could move. Any movable memory makes way for a request that can't spill. For
  /// other requests only promoted memory does, or a temporary that used to fit would spill every
  /// time. Where the heat is known, as much of the coldest memory does instead.
  size_t demotable(bool cannot_spill) const noexcept ARENA_LOCKED {
    if (cannot_spill) return budget_.movable_device_bytes();
    return std::min(segments_.promoted_bytes(), mover_.bytes_in_borrowed_room());
  }

  /// Makes room for a request: demotes at least `wanted` bytes if it can, waits until they have
  /// left, and returns how many have. `unlimited` is for a call that doesn't say how much it needs.
  size_t demote(size_t wanted, bool cannot_spill) ARENA_LOCKED;

  /// Call this when the process may hold more than its limit or its share, after either has been
  /// lowered. `is_limit_due` is then true until that has been met or has failed. A sweep makes it
  /// true again after a failure.
  void expect_limit_to_be_met() noexcept ARENA_LOCKED { is_limit_due_ |= !has_failed_limit_; }
  void retry_limit() noexcept ARENA_LOCKED { is_limit_due_ = true; }
  bool is_limit_due() const noexcept ARENA_LOCKED { return is_limit_due_; }
  bool has_failed_to_meet_limit() const noexcept ARENA_LOCKED {
    return has_failed_limit_ && budget_.beyond_limit() > 0;
  }

  /// Demotes a part of what lies beyond the limit, and waits for that. The parts are small, so that
  /// a neighbour can begin to fill the room.
  void demote_towards_limit() ARENA_LOCKED;

  /// Ends any pause of `promote`, as there is new room.
  void resume_promotions() noexcept ARENA_LOCKED { paused_until_ = 0; }

  /// Has `recall_evicted_pages` act, as the device may have been full for other processes' reasons.
  void suspect_evictions() noexcept ARENA_LOCKED { has_been_full_ = true; }
  bool is_moving() const noexcept ARENA_LOCKED { return !mover_.is_idle(); }

  /// For once a second. It promotes, or has a limit that it has failed to meet tried again.
  void sweep(ShouldContinue should_continue) ARENA_LOCKED;

  void describe(DeviceUsage& usage) const noexcept ARENA_LOCKED {
    usage.bytes_promoted = mover_.bytes_promoted();
    usage.bytes_demoted = mover_.bytes_demoted();
    usage.swaps = swaps_;
  }

 private:
  using Selection = MovableSegments::Selection;

  /// Runs a planner without the arena's lock. The caller has the mover's turn.
  std::vector<Move> plan(const Planner& planner, const std::vector<MovableSegment>& segments,
                         Room room) ARENA_LOCKED;
  void follow(const Planner& planner, Room room, ShouldContinue should_continue) ARENA_LOCKED;
  size_t demote_and_wait(size_t wanted, bool may_demote_any) ARENA_LOCKED;
  Planner demotion_planner(bool may_demote_any) const ARENA_LOCKED;

  /// Asks the driver what others use, through the context of the segment at `base`.
  Status observe_at(Address base) ARENA_LOCKED;
  size_t headroom() const noexcept ARENA_LOCKED {
    return mover_.may_fill_headroom ? budget_.fixed_headroom() : budget_.headroom();
  }
  /// Whether less of the device is free than an automatic headroom, before or after a spill.
  bool lacks_headroom(bool after_a_spill) const noexcept ARENA_LOCKED {
    return budget_.excess(sizing::automatic_headroom(budget_.usable_bytes(), after_a_spill)) > 0;
  }
  Room room() const noexcept ARENA_LOCKED;
  bool is_paused() const noexcept ARENA_LOCKED { return arena_.occupancy.sweeps < paused_until_; }

  Arena& arena_;
  Budget& budget_;
  UseTracker* uses_;
  MovableSegments segments_;
  Mover mover_;
  Trials trials_;  ///< Only the device thread uses it.
  Swaps swaps_ ARENA_GUARDED;

  /// Whether memory is placed by use, and the last round found the buffers' extents known.
  bool is_heat_known_ ARENA_GUARDED = false;

  bool was_spilled_ ARENA_GUARDED = false;     ///< At the last round.
  bool has_been_short_ ARENA_GUARDED = false;  ///< Since the last round. See `note_demand`.
  JobTime fits_since_ ARENA_GUARDED;
  bool has_been_full_ ARENA_GUARDED = false;  ///< Since the last recall of evicted pages.
  JobTime roomy_since_ ARENA_GUARDED;
  std::set<Address> offered_ ARENA_GUARDED;  ///< See `offer_for_eviction`.
  unsigned demotions_ ARENA_GUARDED = 0;     ///< How many requests have had room made for them.
  std::uint64_t paused_until_ ARENA_GUARDED = 0;  ///< In sweeps.
  bool is_limit_due_ ARENA_GUARDED = false;
  bool has_failed_limit_ ARENA_GUARDED = false;
};

}  // namespace spillway
