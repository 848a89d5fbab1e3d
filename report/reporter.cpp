#include "report/reporter.h"

#include <utility>

#include "report/log.h"
#include "report/report_file.h"
#include "report/report_path.h"

namespace spillway {

Reporter::Reporter(const std::optional<std::string>& pattern, Describe describe)
    : describe_(std::move(describe)) {
  if (pattern) path_ = report_path(*pattern, process_);
}

void Reporter::record(Event event) {
  event.seconds = process_.seconds();
  const std::lock_guard locked(events_mutex_);
  if (events_.size() < most_events) events_.push_back(std::move(event));
}

Snapshot Reporter::snapshot(Reason reason) {
  Snapshot snapshot;
  snapshot.reason = reason;
  snapshot.process = process_;
  snapshot.seconds = process_.seconds();
  describe_(snapshot);
  for (DeviceSnapshot& device : snapshot.devices) {
    for (StreamUsage& stream : device.usage.streams) {
      // Threads are often named after they have started work.
      if (stream.ended || stream.is_cuda_stream()) continue;
      if (std::string name = thread_name(stream.thread_id); !name.empty()) {
        stream.name = std::move(name);
      }
    }
  }
  const std::lock_guard locked(events_mutex_);
  snapshot.events = events_;
  return snapshot;
}

std::string Reporter::write(Reason reason) noexcept {
  const std::lock_guard locked(writing_);
  if (!path_ || finished_) return {};
  finished_ = reason == Reason::exit;
  try {
    const unsigned number = finished_ ? 0 : ++numbered_reports_;
    std::string path = write_report_file(*path_, number, to_json(snapshot(reason)), process_);
    log(LogLevel::info, "wrote %s", path.c_str());
    return path;
  } catch (const std::exception& error) {
    if (!std::exchange(warned_, true)) {
      log(LogLevel::warn, "can't write the report %s: %s; SPILLWAY_REPORT sets another path",
          path_->c_str(), error.what());
    }
    return {};
  }
}

}  // namespace spillway
