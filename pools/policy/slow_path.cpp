#include "pools/policy/slow_path.h"

#include "pools/base/no_cancellation.h"

namespace spillway {
namespace {

class SlowPath {
 public:
  SlowPath(Policies& device, SlowRequest& request)
      : device_(device), budget_(device.budget), request_(request), outcome_(request.outcome) {}

  /// Returns whether a step has ended the request.
  bool run() ARENA_LOCKED {
    const Residency::RequestUnderWay under_way(device_.residency);
    device_.sharing.review();
    if (request_.allocate_as_usual()) return true;
    const NoCancellation no_cancellation;  // These steps make driver calls that the program didn't.
    return request_.reclaim_and_allocate() ||
           (budget_.may_use_headroom() && request_.allocate_in_headroom()) || ask_neighbours() ||
           refuse_first() ||
           demote_and_allocate(Headroom::before_spilling, request_.must_stay_on_device()) ||
           spill() || give_up_headroom();
  }

 private:
  bool ask_neighbours() ARENA_LOCKED {
    return device_.sharing.wait_for_room(request_.in_granules()) &&
           request_.allocate_on_device(Headroom::required);
  }

  /// A caller with a cache of its own empties that after a refusal, and may then need no spill.
  bool refuse_first() ARENA_LOCKED {
    outcome_.refused_first =
        request_.may_spill() &&
        budget_.should_refuse_first(request_.in_granules(), request_.options.refusal);
    // The room that the caller is about to free is meant for its retry.
    if (outcome_.refused_first) device_.residency.pause_promotions(2);
    return outcome_.refused_first;
  }

  /// Nothing is demoted unless that makes enough room to leave `headroom` free. It may be smaller
  /// than the headroom of a device that has spilled, since the block that this request replaces may
  /// have been placed before the first spill. Once memory moves, the larger one is cleared too.
  bool demote_and_allocate(Headroom headroom, bool cannot_spill) ARENA_LOCKED {
    // A probe for the largest size that fits must not push other memory out.
    const bool may_demote_any = cannot_spill && !request_.options.expects_refusal;
    const size_t demotable = device_.residency.demotable(may_demote_any);
    if (demotable == 0 || demotable < lacking(headroom)) return false;
    // If the budget sees room that the driver has refused, there is no telling how much is needed.
    const size_t wanted = lacking(Headroom::spilling);
    outcome_.demoted += device_.residency.demote(wanted > 0 ? wanted : unlimited, may_demote_any);
    return request_.observe() || request_.allocate_on_device(headroom);
  }

  bool spill() ARENA_LOCKED {
    if (request_.options.resident) {
      outcome_.why_not_spilled = why_resident;
      return false;
    }
    const bool may_demote = request_.may_demote_after_failed_spill();
    return request_.spill(Headroom::spilling) ||
           (may_demote && demote_and_allocate(Headroom::before_spilling, true));
  }

  /// An automatic headroom is a precaution, and isn't worth a refusal. A headroom that the user has
  /// set is meant for requests that must stay on the device, and the others keep out of it.
  bool give_up_headroom() ARENA_LOCKED {
    const bool must_stay = request_.must_stay_on_device();
    if (device_.options.headroom && !must_stay) return false;
    return request_.allocate_on_device(Headroom::none) ||
           demote_and_allocate(Headroom::none, must_stay) ||
           (request_.may_spill() && request_.spill(Headroom::none));
  }

  size_t lacking(Headroom kind) const noexcept ARENA_LOCKED {
    const size_t headroom = budget_.headroom(kind);
    return saturating_sub(request_.cost(headroom), budget_.room(headroom));
  }

  Policies& device_;
  Budget& budget_;
  SlowRequest& request_;
  Outcome& outcome_;
};

}  // namespace

Outcome run_slow_path(Policies& device, SlowRequest& request) {
  const AllocOptions& options = request.options;
  device.arena.stats.prepare(options.site);
  if (!SlowPath(device, request).run() || request.outcome.refused_first) {
    device.arena.stats.refused(request.account, options.site, request.bytes, options.call);
  }
  device.residency.note_demand();
  device.sharing.announce_changes();
  return std::move(request.outcome);
}

}  // namespace spillway
