// This job's side of sharing a device under SPILLWAY_SHARE=on. It gives the job's figures to its
// neighbours, checks theirs against the driver's, and turns them into a share for the budget. It
// moves nothing itself, as a new share is just a new limit to the residency engine.
#pragma once

#include "pools/heat/activity.h"
#include "pools/residency/residency.h"
#include "pools/residency/shares.h"

namespace spillway {

/// The other sharing jobs on one device. Its calls are thread-safe, and never wait for those jobs.
class Neighbourhood {
 public:
  struct Neighbour {
    std::uint64_t id = 0;
    ShareFigures figures;

    /// It has stopped publishing, as a stopped process does. So it will yield nothing.
    bool is_silent = false;

    bool operator==(const Neighbour&) const = default;
  };

  virtual ~Neighbourhood() = default;

  virtual std::vector<Neighbour> neighbours() = 0;

  /// Has this job's figures published now, and not only at their next regular time. It takes no
  /// lock, and may be called under the arena's.
  virtual void announce() noexcept = 0;
};

class Sharing {
 public:
  Sharing(Arena& arena, Budget& budget, Residency& residency, const AllocatorOptions& options)
      : arena_(arena), budget_(budget), residency_(residency), options_(options) {}

  /// Until this is called, only `is_busy` does anything.
  void join(Neighbourhood& neighbourhood) ARENA_LOCKED;

  bool is_busy() noexcept ARENA_LOCKED;

  /// Makes no driver call.
  ShareFigures figures() noexcept ARENA_LOCKED;

  /// Takes in the neighbours' latest figures, and sets the budget's share.
  void review() ARENA_LOCKED;

  /// Says how much a framework would release from its cache if the job had to yield while idle.
  void note_framework_cache(size_t bytes) noexcept ARENA_LOCKED { framework_cache_ = bytes; }

  /// A job that is waiting for a long kernel launches nothing, but isn't idle. The device thread
  /// calls this in each round to find that out.
  void watch_queued_work() ARENA_LOCKED;

  /// For a request that doesn't fit. It tells the neighbours, and waits while any of them is
  /// yielding. Returns whether the request now has more room.
  bool wait_for_room(size_t bytes) ARENA_LOCKED;

  /// Publishes the job's figures at once if they have changed by much, or with `always` at all.
  void announce_changes(bool always = false) noexcept ARENA_LOCKED;

  /// How much the job could hold once its neighbours had yielded. It is 0 without neighbours.
  size_t entitlement() const noexcept ARENA_LOCKED { return entitlement_; }

  /// Whether the job had neighbours and was idle at the last review.
  bool is_idle_beside_others() const noexcept ARENA_LOCKED { return is_idle_beside_others_; }

 private:
  using Neighbour = Neighbourhood::Neighbour;

  void read_neighbours(Instant now) ARENA_LOCKED;
  void believe(std::vector<Neighbour> published, const Budget::Reading& reading,
               bool is_exact) ARENA_LOCKED;
  void divide() ARENA_LOCKED;
  bool is_any_neighbour_yielding() ARENA_LOCKED;

  size_t fixed_bytes(bool is_job_busy) const noexcept ARENA_LOCKED;

  /// This job's figures come first.
  std::vector<ShareFigures> all_figures() ARENA_LOCKED;
  SharedRoom room_beside(size_t unshared) const noexcept;

  /// Smaller changes than this neither move a share nor get published early.
  size_t least_change() const noexcept {
    return std::max(options_.device_bytes / 128, sizing::granule);
  }

  Arena& arena_;
  Budget& budget_;
  Residency& residency_;
  const AllocatorOptions& options_;
  Neighbourhood* neighbourhood_ ARENA_GUARDED = nullptr;

  size_t framework_cache_ ARENA_GUARDED = 0;
  Activity activity_ ARENA_GUARDED;
  bool is_idle_beside_others_ ARENA_GUARDED = false;

  /// Fences behind the work that was queued when the job fell quiet. Only the device thread uses
  /// them.
  std::vector<std::unique_ptr<Fence>> queued_work_;
  Instant fenced_work_;  ///< The time of the last work before those fences.
  Instant last_seen_running_ ARENA_GUARDED;

  /// The most that the job has wanted in the current period, and in the one before.
  std::array<size_t, 2> most_wanted_ ARENA_GUARDED{};
  Instant period_start_ ARENA_GUARDED;
  size_t waiting_bytes_ ARENA_GUARDED = 0;  ///< Of the requests in `wait_for_room`.
  Instant no_waiting_until_ ARENA_GUARDED;
  ShareFigures announced_ ARENA_GUARDED;

  bool is_reading_ ARENA_GUARDED = false;  ///< A thread is in `read_neighbours`.
  std::vector<Neighbour> published_ ARENA_GUARDED;
  std::vector<Neighbour> believed_ ARENA_GUARDED;
  UnsharedEstimate unshared_ ARENA_GUARDED;
  Instant last_estimate_ ARENA_GUARDED;
  size_t demotion_mark_ ARENA_GUARDED = 0;  ///< From the last reading that `unshared_` has had.
  size_t entitlement_ ARENA_GUARDED = 0;
};

}  // namespace spillway
