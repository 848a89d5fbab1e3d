#include "pools/heat/use_tracker.h"

namespace spillway {

JobTime UseTracker::catch_up(Instant now) {
  constexpr std::chrono::milliseconds shortest_measurement{50};
  constexpr double longest_seconds = 0.5;
  const LockGuard locked(mutex_);
  read_log();
  // Launches that aren't watched aren't counted, so only the clock can tell the time then.
  const JobTime time{now, map_.now(), log.is_watching() ? map_.step() : 0};
  if (now - pace_start_ < shortest_measurement) return time;
  const std::chrono::duration<double> elapsed = now - std::exchange(pace_start_, now);
  const HeatMap::Time launches = map_.now() - std::exchange(launches_at_pace_start_, map_.now());
  // A time without launches is a pause, and says nothing about the job's pace.
  if (launches > 0) map_.note_pace(launches, std::min(elapsed.count(), longest_seconds));
  return time;
}

std::optional<Traffic> UseTracker::traffic() try {
  return with_heat([](const HeatMap& map) { return map.traffic(); });
} catch (const Reentered&) {
  return std::nullopt;  // A signal handler has interrupted a launch, and called `exit`.
}

/// Once a batch has taken a certain amount of work, its remaining launches are left out. That
/// bounds how long a report or a request can wait for the heat map.
void UseTracker::read_log() {
  constexpr std::uint64_t most_visits = 20'000'000;
  log.take(batch_);
  const std::uint64_t last_visit = map_.visits() + most_visits;
  std::span<const Address> pointers = batch_.pointers;
  auto next_map = batch_.maps.begin();
  for (const UseEvent& event : batch_.events) {
    const size_t own = event.kind == UseEvent::Kind::launch ? event.size : 0;
    if (event.kind > UseEvent::Kind::range || map_.visits() < last_visit) {
      const HeatMap::Time before = map_.now();
      apply(event, pointers.first(own), event.has_map ? std::move(*next_map++) : nullptr);
      // Copies and sets count as launches of one kernel.
      const std::uint64_t kernel = event.kind == UseEvent::Kind::range ? 0 : event.address;
      if (map_.now() != before) pace_.count(kernel, event.time, map_.step());
    } else {
      pace_.interrupt();
    }
    pointers = pointers.subspan(own);
  }
  if (batch_.has_lost_tensors) log.forget_tensors();
}

void UseTracker::apply(const UseEvent& event, std::span<const Address> pointers,
                       std::shared_ptr<const GranuleMap> map) {
  switch (event.kind) {
    using enum UseEvent::Kind;
    case launch:
      return map_.launch(event.address, pointers);
    case unread_graph:
      return map_.launch_unread_graph();
    case upload:
      return map_.note_upload(event.address, event.size, event.serial);
    case range:
      return map_.use_range(event.address, event.size);
    case tensor:
      return map_.buffer_ends.add_tensor(event.address, event.size);
    case tensor_freed:
      return map_.buffer_ends.remove_tensor(event.address);
    case tensors_forgotten:
      pace_.interrupt();
      return map_.buffer_ends.forget_tensors();
    case added:
      return map_.add(
          {event.address, event.size, event.serial, event.site, event.region_kind, std::move(map)});
    case removed:
      return map_.remove(event.address, event.serial);
    case moved_to_host:
    case moved_to_device:
      return map_.note_move(event.address, event.size, event.kind == moved_to_host);
  }
}

}  // namespace spillway
