#include "pools/residency/residency.h"

namespace spillway {

using sizing::granule;

/// The driver packs smaller segments into shared granules. They never move, and count for little.
static bool is_watched(const Segment& segment) { return segment.extent.size >= granule; }

void Residency::track(const Segment& segment, SiteId site) {
  const bool is_movable = segment.granules != nullptr;
  if (is_movable) segments_.add(segment);
  if (uses_ == nullptr || !is_watched(segment)) return;
  // Where the ordinary pools are movable, a plain segment has been made plain on purpose.
  const bool is_meant_plain = segment.heap->backends.movable != nullptr;
  using enum Region::Kind;
  const Region::Kind kind = is_movable ? movable : is_meant_plain ? fixed : plain;
  const Extent& extent = segment.extent;
  uses_->log.add_region({extent.base, extent.size, extent.serial, site, kind, segment.granules});
}

void Residency::forget(const Segment& segment) noexcept {
  if (segment.granules != nullptr) segments_.remove(segment);
  if (uses_ != nullptr && is_watched(segment)) {
    uses_->log.remove_region(segment.extent.base, segment.extent.serial);
  }
}

/// The log of uses is read first under any planner, so that earlier launches count where the memory
/// lay when they ran.
std::vector<Move> Residency::plan(const Planner& planner,
                                  const std::vector<MovableSegment>& segments, Room room) {
  if (segments.empty()) return {};
  const auto run = [&](const HeatMap& heat) { return planner({segments, room, heat}); };
  return arena_.unlocked([&] { return uses_ != nullptr ? uses_->with_heat(run) : run({}); });
}

void Residency::follow(const Planner& planner, ShouldContinue should_continue) {
  follow(planner, room(), should_continue);
}

void Residency::follow(const Planner& planner, Room room, ShouldContinue should_continue) {
  const Mover::Turn turn(mover_, false);
  if (!turn) return;
  mover_.advance(should_continue);
  if (!mover_.is_idle()) return;
  mover_.start(plan(planner, segments_.select(Selection::all), room), should_continue);
}

bool Residency::advance(ShouldContinue should_continue) {
  if (mover_.is_idle()) return false;
  if (const Mover::Turn turn(mover_, false); turn) mover_.advance(should_continue);
  return !mover_.is_idle();
}

void Residency::place_by_use(Instant now, bool observe, ShouldContinue should_continue) {
  // The pace of a job with nothing on the host is no measure for its pace after a spill.
  const bool has_been_spilled = std::exchange(was_spilled_, budget_.spilled_segments() > 0);
  const size_t spilled = budget_.spilled();
  is_heat_known_ = arena_.unlocked([&] {
    for (const PaceSample& sample : uses_->take_pace_samples()) {
      if (has_been_spilled) trials_.observe(sample, spilled);
    }
    if (!has_been_spilled) trials_.forget_paces(now);
    return uses_->with_heat([](const HeatMap& heat) { return heat.are_extents_known(); });
  });
  swaps_ = trials_.describe();
  if (budget_.spilled_segments() == 0 || advance(should_continue)) return;
  if (!mover_.failed().empty() && !observe) return;  // Moves that fail are tried less often.
  if (const Segment* any = arena_.segments.first_from(0); observe && any != nullptr) {
    observe_at(any->extent.base);
  }
  Room room = this->room();
  if (room.excess > 0) return follow(demotion_planner(true), room, should_continue);
  if (is_paused()) room.free = std::min(room.free, mover_.bytes_vacated());
  const size_t device_bytes = budget_.usable_bytes();
  follow([&](const Situation& situation) { return trials_.plan(situation, device_bytes, now); },
         room, should_continue);
}

/// Each offer prefetches all the other segments, and modules load early in a run. So only the first
/// few are made.
void Residency::offer_for_eviction(Address base) try {
  constexpr size_t most_offers = 8;
  if (offered_.size() == most_offers || !offered_.insert(base).second) return;
  if (const Mover::Turn turn(mover_, true); turn) {
    mover_.renew(segments_.select(Selection::all, unlimited, offered_));
  }
} catch (const std::exception&) {
  // The request has succeeded, and the program must get its block.
}

void Residency::recall_evicted_pages(const JobTime& time) {
  // Beside sharing neighbours, the shares keep room free, and the budget's figure is up to date.
  const bool is_full =
      budget_.has_neighbours() ? budget_.excess(granule) > 0 : lacks_headroom(true);
  if (!has_been_full_ || is_full) roomy_since_ = time;
  if (!time.has_run_since(roomy_since_, 1)) return;
  if (const Mover::Turn turn(mover_, false); turn && mover_.is_idle()) {
    has_been_full_ = false;
    mover_.renew(segments_.select(Selection::all));
  }
}

void Residency::note_demand() noexcept {
  has_been_full_ |= budget_.movable_device_bytes() > 0 && lacks_headroom(false);
  const size_t room =
      budget_.room(budget_.fixed_headroom(), budget_.idle()) + budget_.spare_in_program_pools();
  if (budget_.spilled_segments() <= room) return;
  has_been_short_ = true;
  mover_.may_fill_headroom = false;
}

bool Residency::notice_that_job_fits(const JobTime& time) noexcept {
  note_demand();
  if (std::exchange(has_been_short_, false) || budget_.spilled_segments() == 0) {
    fits_since_ = time;
    mover_.may_fill_headroom = false;
    return false;
  }
  if (!time.has_run_since(fits_since_, 1)) return false;
  paused_until_ = 0;
  mover_.may_fill_headroom = true;
  return true;
}

void Residency::promote(ShouldContinue should_continue) try {
  if (is_heat_known_ || budget_.spilled_segments() == 0 || is_paused()) return;
  const Mover::Turn turn(mover_, false);
  if (!turn || mover_.requests_under_way > 0 || mover_.is_demoting()) return;
  const std::vector<MovableSegment> first = segments_.select(Selection::with_host_granules, 1);
  if (first.empty() || !arena_.segments.find(first[0].base)->heap->backends.spill.can_move() ||
      observe_at(first[0].base) != Status::ok) {
    return;
  }
  const size_t free = round_down(room().free, granule);
  const auto segments = segments_.select(Selection::with_host_granules, free);
  mover_.start(plan(plan_promotion, segments, {.free = free}), should_continue);
  if (!mover_.failed().empty()) pause_promotions(2);  // Every free would otherwise try again.
} catch (const std::exception&) {
  // The free that called this has succeeded, and a sweep will try again.
}

bool Residency::may_promote(const Heap& heap) const noexcept {
  return budget_.spilled_segments() > 0 && !is_paused() && heap.backends.spill.can_move() &&
         budget_.room(headroom(), budget_.idle() + budget_.bytes_leaving()) >= granule;
}

size_t Residency::room_wanted(const Heap& heap) const noexcept {
  if (!may_promote(heap)) return 0;
  const size_t room = budget_.room(headroom(), budget_.bytes_leaving());
  return saturating_sub(budget_.spilled_segments(), round_down(room, granule));
}

size_t Residency::demote(size_t wanted, bool cannot_spill) {
  if (demotable(cannot_spill) == 0) return 0;
  // A job whose requests keep taking the room back should see the moving die down.
  pause_promotions(sizing::sweeps_before_promoting(++demotions_));
  if (wanted == unlimited) {
    // The call gets all that was promoted, and at least what the headroom would have kept for it.
    const size_t headroom = sizing::automatic_headroom(arena_.pressure.capacity, true);
    wanted = std::max(demotable(false), headroom);
  }
  return demote_and_wait(wanted, cannot_spill);
}

/// If the backend fails to move a segment, the planner is asked again without that segment.
size_t Residency::demote_and_wait(size_t wanted, bool may_demote_any) {
  const Mover::Turn turn(mover_, true);
  if (!turn) return 0;
  mover_.move_and_wait({});
  const size_t before = mover_.bytes_demoted();
  std::set<Address> failed;
  do {
    const size_t lacking = saturating_sub(wanted, mover_.bytes_demoted() - before);
    const auto segments =
        may_demote_any || is_heat_known_
            ? segments_.select(Selection::all, unlimited, failed)
            : segments_.select(Selection::with_promoted_granules, lacking, failed);
    mover_.move_and_wait(plan(demotion_planner(may_demote_any), segments, {.excess = lacking}));
    failed.insert(mover_.failed().begin(), mover_.failed().end());
  } while (!mover_.failed().empty());
  return mover_.bytes_demoted() - before;
}

Planner Residency::demotion_planner(bool may_demote_any) const {
  if (is_heat_known_) return [](const Situation& now) { return plan_by_use(now, 0); };
  return [may_demote_any](const Situation& now) { return plan_demotion(now, may_demote_any); };
}

/// The host may have room for less than a whole part, so a part that fails is halved.
void Residency::demote_towards_limit() {
  const size_t part = std::max(budget_.usable_bytes() / 16, 16 * granule);
  bool has_moved = false;
  for (size_t bytes = round_up(std::min(budget_.beyond_limit(), part), granule);
       bytes >= granule && !has_moved && budget_.movable_device_bytes() > 0; bytes /= 2) {
    has_moved = demote_and_wait(bytes, true) > 0;
  }
  is_limit_due_ = budget_.beyond_limit() > 0 && has_moved;
  has_failed_limit_ = budget_.beyond_limit() > 0 && !has_moved;
}

void Residency::sweep(ShouldContinue should_continue) {
  has_failed_limit_ = has_failed_to_meet_limit();
  if (has_failed_limit_) return retry_limit();
  promote(should_continue);
}

Status Residency::observe_at(Address base) {
  const Segment& segment = *arena_.segments.find(base);
  return budget_.observe(*segment.heap, segment.extent.lifetime);
}

/// Nothing is demoted to restore an automatic headroom. It is there to be used by modules.
Room Residency::room() const noexcept {
  return {mover_.room_to_fill(), budget_.excess(budget_.fixed_headroom())};
}

}  // namespace spillway
