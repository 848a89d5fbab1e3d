#include "pools/residency/sharing.h"

namespace spillway {
namespace {

using namespace std::chrono_literals;

/// The two readings that change the estimate of unshared bytes are this far apart, which is longer
/// than a neighbour's figures take to arrive.
constexpr auto between_estimates = 400ms;

/// A busy job wants the most that it has wanted in the last two of these periods, so that its share
/// doesn't follow each step up and down.
constexpr auto period_of_wanting = 2s;

/// A request stops waiting once the neighbours have yielded nothing for this long. No request waits
/// again for `rest_after_a_vain_wait`.
constexpr auto longest_vain_wait = 1s;
constexpr auto rest_after_a_vain_wait = 10s;

size_t distance(size_t one, size_t other) { return std::max(one, other) - std::min(one, other); }

size_t sum_of(std::span<const Neighbourhood::Neighbour> all, size_t ShareFigures::*figure) {
  size_t sum = 0;
  for (const auto& each : all) sum += each.figures.*figure;
  return sum;
}

}  // namespace

/// Neighbours must hear at once of room that has been taken, or they would take it too.
void Sharing::join(Neighbourhood& neighbourhood) {
  budget_.on_promotion = [this]() ARENA_LOCKED { announce_changes(); };
  neighbourhood_ = &neighbourhood;
}

bool Sharing::is_busy() noexcept {
  const Instant now = real_now();
  const Instant last = std::max(activity_.last_work(now, arena_.allocations), last_seen_running_);
  return waiting_bytes_ > 0 || now - last < Activity::time_until_idle;
}

ShareFigures Sharing::figures() noexcept {
  const size_t held = budget_.on_device();
  size_t wanted = held + budget_.spilled() + waiting_bytes_;
  // Spilled memory comes back only beside the automatic headroom.
  if (budget_.spilled() > 0) wanted += budget_.headroom() - budget_.fixed_headroom();
  wanted = std::min({wanted, budget_.device_limit(), options_.device_bytes});

  const bool is_job_busy = is_busy();
  if (const Instant now = real_now(); !is_job_busy || now - period_start_ >= period_of_wanting) {
    most_wanted_ = {0, is_job_busy ? most_wanted_[0] : 0};
    period_start_ = now;
  }
  most_wanted_[0] = std::max(most_wanted_[0], wanted);

  const Heap* heap = arena_.live_heap();
  return {.held = held,
          .fixed = residency_.has_failed_to_meet_limit() ? held : fixed_bytes(is_job_busy),
          .wanted = std::min(std::max(most_wanted_[0], most_wanted_[1]), budget_.device_limit()),
          .leftovers = heap != nullptr ? heap->backends.spill.leftover_bytes() : 0,
          .unshared = budget_.unshared(),
          .is_busy = is_job_busy,
          .is_waiting = waiting_bytes_ > 0};
}

/// Memory that is both movable and cached is subtracted twice. That only makes the job try to yield
/// a little more, until its caches are empty.
size_t Sharing::fixed_bytes(bool is_job_busy) const noexcept {
  const size_t cached = budget_.idle() + (is_job_busy ? 0 : framework_cache_);
  return saturating_sub(budget_.on_device(), budget_.movable_device_bytes() + cached);
}

void Sharing::announce_changes(bool always) noexcept {
  if (neighbourhood_ == nullptr || believed_.empty()) return;
  const ShareFigures now = figures();
  if (always ? now == announced_
             : distance(now.held, announced_.held) < least_change() &&
                   distance(now.wanted, announced_.wanted) < least_change() &&
                   now.is_busy == announced_.is_busy) {
    return;
  }
  announced_ = now;
  neighbourhood_->announce();
}

void Sharing::review() {
  if (neighbourhood_ == nullptr) return;
  // The other thread may be stuck in the driver, or be this one beneath a signal handler.
  for (const Instant end = real_now() + 100ms; is_reading_ && real_now() < end;) arena_.nap();
  if (!std::exchange(is_reading_, true)) {
    const ScopeExit done([this]() ARENA_LOCKED { is_reading_ = false; });
    read_neighbours(real_now());
  }
  divide();
  announce_changes();
}

/// The driver is asked after the neighbours, so that its figure includes all that they have named.
void Sharing::read_neighbours(Instant now) {
  std::vector<Neighbour> published =
      arena_.unlocked([neighbourhood = neighbourhood_] { return neighbourhood->neighbours(); });
  const bool is_estimate_due = now - last_estimate_ >= between_estimates;
  const bool is_alone = published.empty() && believed_.empty();
  if (published == published_ && (!is_estimate_due || (is_alone && budget_.spilled() == 0))) return;
  Heap* heap = arena_.live_heap();
  if (heap == nullptr) return;
  const bool was_moving = residency_.is_moving();
  const size_t mark = budget_.demotion_mark();
  const std::optional<Budget::Reading> reading = budget_.read_driver(*heap);
  if (!reading) return;

  const bool is_exact = !was_moving && !residency_.is_moving() &&
                        reading->used + sizing::granule <= options_.device_bytes;
  if (is_alone) {
    // The budget keeps the estimate then, but may have missed that a neighbour's context has gone.
    last_estimate_ = now;
    const size_t most = saturating_sub(reading->used, reading->held);
    if (is_exact && most < budget_.unshared()) budget_.set_neighbours(std::nullopt, most);
    return;
  }

  // A job that was there first has seen the device before any leftovers blurred it.
  std::optional<size_t> guess;
  if (believed_.empty()) guess = budget_.unshared();
  for (const Neighbour& each : published) {
    if (each.figures.held > 0 && std::ranges::count(believed_, each.id, &Neighbour::id) == 0) {
      guess = each.figures.unshared;
    }
  }
  published_ = published;
  believe(std::move(published), *reading, is_exact);

  const size_t theirs = sum_of(believed_, &ShareFigures::held);
  const UnsharedEstimate::Reading all{
      reading->used, reading->held + theirs,
      reading->leftovers + sum_of(believed_, &ShareFigures::leftovers), is_exact,
      budget_.demoted_since(demotion_mark_)};
  if (guess) {
    unshared_.restart(*guess, all);
  } else if (is_estimate_due) {
    unshared_.update(all, 4 * least_change());
  }
  if (guess || is_estimate_due) {
    last_estimate_ = now;
    demotion_mark_ = mark;
  }
  budget_.set_neighbours(believed_.empty() ? std::nullopt : std::optional(theirs),
                         unshared_.bytes());
  if (all.held + unshared_.bytes() > options_.device_bytes) residency_.suspect_evictions();
}

/// No neighbour can hold more than the driver counts beside this job's memory. The exception is
/// when some of this job's movable memory isn't really on the device.
void Sharing::believe(std::vector<Neighbour> published, const Budget::Reading& reading,
                      bool is_exact) {
  const size_t beside = saturating_sub(reading.used, reading.held) + least_change();
  for (Neighbour& each : published) {
    ShareFigures& figures = each.figures;
    figures.held = std::min(figures.held, beside + (is_exact ? 0 : budget_.movable_device_bytes()));
    if (each.is_silent) {
      figures.fixed = figures.wanted = figures.held;
      figures.is_busy = figures.is_waiting = false;
    }
    // `beside` includes this job's leftovers. If a false figure were merely cut to that, it would
    // grow with each yield, and cause the next.
    if (figures.fixed > beside) {
      const auto before = std::ranges::find(believed_, each.id, &Neighbour::id);
      figures.fixed = before != believed_.end() ? before->figures.fixed : 0;
    }
    figures.fixed = std::min(figures.fixed, figures.held);
  }
  believed_ = std::move(published);
}

void Sharing::divide() {
  if (believed_.empty()) {
    if (std::exchange(entitlement_, 0) > 0) residency_.resume_promotions();
    is_idle_beside_others_ = false;
    return budget_.set_share(unlimited);
  }
  std::vector<ShareFigures> jobs = all_figures();
  // After a failure the neighbours are told that nothing can move, but this job goes on trying.
  jobs[0].fixed = fixed_bytes(jobs[0].is_busy);
  const SharedRoom room = room_beside(budget_.unshared());
  const size_t before = std::exchange(entitlement_, entitlement_of(jobs, 0, room));
  const bool has_woken = std::exchange(is_idle_beside_others_, !jobs[0].is_busy) && jobs[0].is_busy;
  if (has_woken) residency_.suspect_evictions();
  if (has_woken || entitlement_ > before + least_change()) residency_.resume_promotions();

  const size_t share = share_of(jobs, 0, room);
  if (distance(share, budget_.share()) >= least_change() || share == 0) budget_.set_share(share);
  if (budget_.on_device() > budget_.share()) residency_.expect_limit_to_be_met();
}

void Sharing::watch_queued_work() {
  if (believed_.empty()) return;
  const Instant now = real_now();
  const Instant last_work = activity_.last_work(now, arena_.allocations);
  if (now - last_work < std::chrono::milliseconds(Activity::time_until_idle) / 2) return;
  if (std::exchange(fenced_work_, last_work) != last_work) {
    arena_.unlocked([this] { queued_work_.clear(); });
    for (Heap& heap : arena_.heaps) {
      if (!heap.backends.context.is_live()) continue;
      arena_.unlocked([&, lifetime = heap.lifetime.load()] {
        if (auto fence = heap.backends.context.fence(lifetime)) {
          queued_work_.push_back(std::move(fence));
        }
      });
    }
    return;  // Even on an idle GPU, a fence takes a moment to pass.
  }
  const bool is_running = arena_.unlocked([this] {
    std::erase_if(queued_work_, [](const auto& fence) { return fence->passed(); });
    return !queued_work_.empty();
  });
  // A fence that passes within a few rounds has only been waiting for its turn on the GPU.
  if (is_running &&
      now - last_work >= std::chrono::milliseconds(Activity::time_until_idle) * 3 / 4) {
    last_seen_running_ = now;
  }
}

bool Sharing::wait_for_room(size_t bytes) {
  if (neighbourhood_ == nullptr || bytes > options_.device_bytes) return false;
  const auto room = [this]()
                        ARENA_LOCKED { return budget_.room(budget_.headroom(Headroom::required)); };
  const size_t room_before = room();
  Activity::note_work();
  waiting_bytes_ += bytes;
  const ScopeExit done([&]() ARENA_LOCKED { waiting_bytes_ -= bytes; });
  size_t least_theirs = unlimited;
  for (Instant last_progress;;) {
    review();
    const Instant now = real_now();
    const size_t allowed =
        saturating_sub(std::min(budget_.share(), budget_.device_limit()), budget_.on_device());
    if (room() >= std::min(bytes, allowed) || now < no_waiting_until_ ||
        !is_any_neighbour_yielding()) {
      break;
    }
    if (const size_t theirs = sum_of(believed_, &ShareFigures::held); theirs < least_theirs) {
      least_theirs = theirs;
      last_progress = now;
    } else if (now - last_progress > longest_vain_wait) {
      no_waiting_until_ = now + rest_after_a_vain_wait;
      break;
    }
    announce_changes(true);
    arena_.unlocked([] { std::this_thread::sleep_for(500us); });
  }
  return room() > room_before;
}

/// Works out each neighbour's share as that neighbour will.
bool Sharing::is_any_neighbour_yielding() {
  const std::vector<ShareFigures> jobs = all_figures();
  for (size_t at = 1; at < jobs.size(); ++at) {
    const size_t share = share_of(jobs, at, room_beside(jobs[at].unshared));
    if (saturating_sub(jobs[at].held, share) >= least_change()) return true;
  }
  return false;
}

std::vector<ShareFigures> Sharing::all_figures() {
  std::vector<ShareFigures> jobs{figures()};
  for (const Neighbour& each : believed_) jobs.push_back(each.figures);
  return jobs;
}

SharedRoom Sharing::room_beside(size_t unshared) const noexcept {
  return {saturating_sub(options_.device_bytes, unshared + budget_.fixed_headroom()),
          options_.headroom ? 0 : sizing::automatic_headroom(options_.device_bytes, true)};
}

}  // namespace spillway
