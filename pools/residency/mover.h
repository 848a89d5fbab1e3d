// Carries out a planner's moves on one device. No other class has a backend move memory, and no
// other changes a granule map.
//
// The mover starts a batch of moves and puts a fence behind it. It doesn't wait for the fence: the
// next call looks whether it has passed. Only a request that needs the room waits.
#pragma once

#include <deque>
#include <thread>

#include "pools/residency/budget.h"
#include "pools/residency/movable_segments.h"

namespace spillway {

/// Background work asks this between its steps, and stops at the first false.
using ShouldContinue = bool (*)();
inline bool always() { return true; }

class Mover {
 public:
  /// The right to plan and to move, which one thread has at a time. The granule maps don't change
  /// while another thread's planner reads them, although the arena's lock is released for that.
  class Turn {
   public:
    /// Without `may_wait` the turn is false if another thread has it. It is also false if this
    /// thread has it already, as in a signal handler that has interrupted a move.
    Turn(Mover& mover, bool may_wait) ARENA_LOCKED;
    Turn(Turn&&) = delete;
    ~Turn() ARENA_LOCKED {
      if (is_ours_) mover_.owner_ = {};
    }
    explicit operator bool() const noexcept { return is_ours_; }

   private:
    Mover& mover_;
    bool is_ours_ = false;
  };

  /// Each move that starts is added to `log`, unless that is null.
  Mover(Arena& arena, Budget& budget, MovableSegments& segments, UseLog* log)
      : arena_(arena), budget_(budget), segments_(segments), log_(log) {}

  // The next four calls need a turn.

  /// Takes a new plan in place of what is left of the last one, and starts its first batch.
  void start(const std::vector<Move>& plan, ShouldContinue should_continue) ARENA_LOCKED;

  /// Records the moves that have arrived, and starts those that were waiting for their room.
  void advance(ShouldContinue should_continue) ARENA_LOCKED;

  /// Drops what is left of the last plan, makes these moves, and waits until every move has
  /// arrived. It waits for none of the program's work, and runs during a stream capture too.
  void move_and_wait(const std::vector<Move>& plan) ARENA_LOCKED;

  /// Renews these segments' granules on the device, and waits for that. See `SpillBackend::renew`.
  void renew(const std::vector<MovableSegment>& segments) ARENA_LOCKED;

  /// Whether no move is planned or on its way.
  bool is_idle() const noexcept ARENA_LOCKED { return planned_.empty() && on_the_way_.empty(); }
  bool is_demoting() const noexcept ARENA_LOCKED { return is_demoting_; }

  /// The bases of the segments that the backend has failed to move since the plan was taken.
  const std::set<Address>& failed() const noexcept ARENA_LOCKED { return failed_; }

  /// The bytes of all the moves that have started, over the whole run.
  size_t bytes_promoted() const noexcept ARENA_LOCKED { return bytes_promoted_; }
  size_t bytes_demoted() const noexcept ARENA_LOCKED { return bytes_demoted_; }

  /// How much may come to the device now. That normally leaves the headroom free. But requests may
  /// have used an automatic headroom before the first spill, and a swap may refill what it vacates
  /// there, or it would cost the job that room.
  size_t room_to_fill() const noexcept ARENA_LOCKED;

  size_t bytes_vacated() const noexcept ARENA_LOCKED { return vacated_; }

  /// Free room that promotions have filled, less what requests have taken back. Swaps don't count.
  size_t bytes_in_borrowed_room() const noexcept ARENA_LOCKED { return borrowed_; }

  /// Set while all that has spilled would fit with an automatic headroom used up.
  bool may_fill_headroom ARENA_GUARDED = false;

  /// Nothing is promoted while a request is looking for room, as the request needs the room more.
  unsigned requests_under_way ARENA_GUARDED = 0;

 private:
  void take_plan(const std::vector<Move>& plan) ARENA_LOCKED;
  void start_batch(ShouldContinue should_continue, bool is_urgent) ARENA_LOCKED;

  /// Returns the backend that has accepted the move, or null.
  SpillBackend* start_one(const Move& move, bool is_urgent) ARENA_LOCKED;
  void count(const Move& move) noexcept ARENA_LOCKED;
  bool may_promote(size_t bytes) const noexcept ARENA_LOCKED;

  /// Records every move that is on its way as arrived, if all the fences have passed.
  void land(bool may_wait) ARENA_LOCKED;

  /// Null if the move's segment has been released.
  Segment* segment_of(const Move& move) const noexcept ARENA_LOCKED;

  /// Calls `change(map)`, and brings every figure that follows from the map up to date.
  void record(Segment& segment, auto change) noexcept ARENA_LOCKED;

  Arena& arena_;
  Budget& budget_;
  MovableSegments& segments_;
  UseLog* log_;
  std::thread::id owner_ ARENA_GUARDED;  ///< The thread that has the turn.

  std::deque<Move> planned_ ARENA_GUARDED;
  std::vector<Move> on_the_way_ ARENA_GUARDED;
  bool is_demoting_ ARENA_GUARDED = false;      ///< A move of `on_the_way_` goes to the host.
  std::vector<std::unique_ptr<Fence>> fences_;  ///< The turn guards these, and not the lock.
  std::set<Address> failed_ ARENA_GUARDED;

  /// Room that this plan has made for granules which then couldn't come. Later moves to the host
  /// are skipped until it is used up.
  size_t unfilled_room_ ARENA_GUARDED = 0;
  bool is_swapping_ ARENA_GUARDED = false;  ///< The plan moves granules both ways.
  size_t vacated_ ARENA_GUARDED = 0;        ///< Room that swaps have made, and not yet refilled.
  size_t borrowed_ ARENA_GUARDED = 0;
  size_t bytes_promoted_ ARENA_GUARDED = 0;
  size_t bytes_demoted_ ARENA_GUARDED = 0;
};

}  // namespace spillway
