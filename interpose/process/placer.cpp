#include "interpose/process/placer.h"

namespace spillway {

void Placer::catch_up() {
  const LockGuard locked(map_mutex_);
  read_log();
}

/// Launches beyond a limit of work are left out, so that the thread's other tasks get their turn.
void Placer::read_log() {
  constexpr std::uint64_t most_visits = 20'000'000;
  log.take(batch_);
  const std::uint64_t last_visit = map_.visits() + most_visits;
  std::span<const Address> pointers = batch_.pointers;
  for (const UseEvent& event : batch_.events) {
    const size_t own = event.kind == UseEvent::Kind::launch ? event.size : 0;
    if (event.kind > UseEvent::Kind::range || map_.visits() < last_visit) {
      apply(event, pointers.first(own));
    }
    pointers = pointers.subspan(own);
  }
  if (batch_.has_lost_tensors) log.forget_tensors();

  // A stretch without launches is a pause, and says nothing about the job's pace.
  const Clock::time_point now = Clock::now();
  if (now - pace_start_ < between_rounds / 2) return;
  const std::chrono::duration<double> stretch = now - std::exchange(pace_start_, now);
  const HeatMap::Time launches = map_.now() - std::exchange(launches_at_pace_start_, map_.now());
  if (launches > 0) map_.note_pace(launches, std::min(stretch.count(), 0.5));
}

void Placer::apply(const UseEvent& event, std::span<const Address> pointers) {
  switch (event.kind) {
    using enum UseEvent::Kind;
    case launch:
      return map_.launch(event.address, pointers);
    case range:
      return map_.use_range(event.address, event.size);
    case tensor:
      return map_.buffer_ends.add_tensor(event.address, event.size);
    case tensor_freed:
      return map_.buffer_ends.remove_tensor(event.address);
    case tensors_void:
      return map_.buffer_ends.forget_tensors();
    case added:
      return map_.add(event.device, {event.address, event.size, event.host_bytes, event.serial,
                                     event.site, event.region_kind});
    case removed:
      return map_.remove(event.address, event.serial);
    case moved:
      return map_.set_host_bytes(event.address, event.host_bytes);
  }
}

void Placer::place(int device, DeviceAllocator& allocator, size_t device_bytes,
                   ShouldContinue should_continue) {
  const bool afresh = Clock::now() >= next_look_at_others_[device];
  if (afresh) next_look_at_others_[device] = Clock::now() + 7 * between_rounds;
  if (const std::optional<Room> room = allocator.room_for_placing(afresh)) {
    move(device, allocator, *room, most_swapped_in_a_round(device_bytes), should_continue);
  }
}

size_t Placer::demote(int device, DeviceAllocator& allocator, size_t bytes) {
  return move(device, allocator, {.excess = bytes}, 0, [] { return true; });
}

size_t Placer::move(int device, DeviceAllocator& allocator, Room room, size_t most_swapped,
                    ShouldContinue should_continue) {
  const LockGuard one_round(moving_);
  std::vector<Move> moves;
  {
    const LockGuard locked(map_mutex_);
    read_log();
    moves = choose_moves(map_, device, room, most_swapped);
  }
  size_t demoted = 0;
  size_t unfilled = 0;  // Room that was made for memory which then couldn't come.
  for (const Move& each : moves) {
    if (each.to_host && unfilled >= each.bytes) {
      unfilled -= each.bytes;
      continue;
    }
    if (!should_continue() || !allocator.move(each)) {
      unfilled += each.to_host ? 0 : each.bytes;
      continue;
    }
    demoted += each.to_host ? each.bytes : 0;
    const LockGuard locked(map_mutex_);
    map_.apply(each);
  }
  return demoted;
}

std::optional<Traffic> Placer::traffic(int device) try {
  const LockGuard locked(map_mutex_);
  read_log();
  return map_.traffic(device);
} catch (const Reentered&) {
  return std::nullopt;  // A signal handler has interrupted a launch, and called `exit`.
}

}  // namespace spillway
