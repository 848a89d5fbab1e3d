// Linked with the library's own objects into a copy of it that tests can steer. Its device threads
// keep a clock that stands still until a test advances it. controls.py calls these functions.
#include <map>

#include "interpose/process/library.h"

#define CONTROL extern "C" __attribute__((visibility("default")))

using namespace spillway;

namespace {

class ManualClock final : public Clock {
 public:
  Instant now() override {
    const std::lock_guard locked(mutex_);
    return now_;
  }

  Instant coarse_now() override { return now(); }

  void sleep_until(Instant end, Alarm& alarm) override {
    std::unique_lock locked(mutex_);
    if (end <= now_) return;
    sleepers_[&alarm] = end;
    changed_.notify_all();
    locked.unlock();
    alarm.sleep_until(std::chrono::steady_clock::now() + std::chrono::hours(1));
    locked.lock();
    sleepers_.erase(&alarm);
  }

  /// Stops at each moment at which a thread has work due, and lets it finish that work.
  void advance(std::chrono::milliseconds by, size_t threads) {
    std::unique_lock locked(mutex_);
    for (const Instant end = now_ + by;;) {
      changed_.wait(locked, [&] { return sleepers_.size() == threads; });
      if (now_ == end) return;
      now_ = end;
      for (const auto& [alarm, due] : sleepers_) now_ = std::min(now_, due);
      for (auto each = sleepers_.begin(); each != sleepers_.end();) {
        const bool is_due = each->second <= now_;
        if (is_due) each->first->ring();
        each = is_due ? sleepers_.erase(each) : std::next(each);
      }
    }
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  Instant now_ = std::chrono::steady_clock::now();
  std::map<Alarm*, Instant> sleepers_;
};

ManualClock* manual_clock = nullptr;  // It is never destroyed, as the threads outlive `main`.

[[gnu::constructor]] void stop_the_clock() {
  manual_clock = new ManualClock;
  set_device_clock(*manual_clock);
}

DeviceAllocator& allocator_of(int device) {
  return Library::running()->registry().device_for(device)->allocator();
}

}  // namespace

CONTROL void controls_advance(int milliseconds) {
  size_t threads = 0;
  for_each_device([&](Device& /*device*/) { ++threads; });
  manual_clock->advance(std::chrono::milliseconds(milliseconds), threads);
}

CONTROL size_t controls_set_limit(int device, size_t bytes) {
  DeviceAllocator& allocator = allocator_of(device);
  Library::running()->registry().device_for(device)->set_limit(Size{bytes});
  while (!allocator.limit_state().is_settled) std::this_thread::yield();
  controls_advance(0);
  return saturating_sub(allocator.limit_state().on_device, bytes);
}

/// Calls back for each granule of each movable segment, with its `GranuleMap::Place`.
CONTROL void controls_visit_granules(int device, void (*visit)(Address address, int place)) {
  Arena& arena = allocator_of(device).arena();
  const Arena::Lock locked(arena);
  for (Address from = 0; const Segment* segment = arena.segments.first_from(from);) {
    from = segment->extent.end();
    for (size_t at = 0; segment->granules != nullptr && at < segment->granules->count(); ++at) {
      visit(segment->extent.base + at * GranuleMap::granule,
            static_cast<int>(segment->granules->place(at)));
    }
  }
}
