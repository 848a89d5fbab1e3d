// One device's log of uses, and the heat map that the log is worked into. Nothing here calls the
// driver or waits for a thread that does, so a report can ask even while the driver is blocked.
#pragma once

#include "pools/heat/heat_map.h"
#include "pools/heat/pace_meter.h"
#include "pools/heat/use_log.h"

namespace spillway {

class UseTracker {
 public:
  /// `reader` wakes the thread that calls `catch_up`.
  UseTracker(Alarm& reader, Clock& clock) : log(reader, clock) {}

  /// Brings the heat map up to date, and tells it how fast the job is launching. Returns the job's
  /// time.
  JobTime catch_up(Instant now);

  /// Returns the samples of the job's pace that have ended since the last call.
  std::vector<PaceSample> take_pace_samples() {
    const LockGuard locked(mutex_);
    return pace_.take();
  }

  /// Brings the heat map up to date, and returns `read(map)`.
  auto with_heat(auto read) {
    const LockGuard locked(mutex_);
    read_log();
    return read(std::as_const(map_));
  }

  /// See `HeatMap::traffic`.
  std::optional<Traffic> traffic();

  UseLog log;

 private:
  void read_log() REQUIRES(mutex_);
  void apply(const UseEvent& event, std::span<const Address> pointers,
             std::shared_ptr<const GranuleMap> map) REQUIRES(mutex_);

  Mutex mutex_;
  HeatMap map_ GUARDED_BY(mutex_);
  PaceMeter pace_ GUARDED_BY(mutex_);
  UseBatch batch_ GUARDED_BY(mutex_);
  Instant pace_start_ GUARDED_BY(mutex_);
  HeatMap::Time launches_at_pace_start_ GUARDED_BY(mutex_) = 0;
};

}  // namespace spillway
