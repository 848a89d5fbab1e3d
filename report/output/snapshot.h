// Everything that one report says, and its JSON form. docs/reports.md defines the format.
#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "pools/heat/heat_map.h"
#include "pools/stats/fragmentation_map.h"
#include "pools/stats/usage.h"
#include "report/base/process.h"
#include "report/output/events.h"

namespace spillway {

inline constexpr int report_format = 1;

enum class Reason : std::uint8_t { exit, signal, interval, spill, oom, term, api };

/// How a program ends.
struct Ending {
  Reason reason = Reason::exit;
  const char* cause = nullptr;  ///< A call or a signal, by name.
  bool can_fail = false;        ///< The program may go on after all, as when `exec` fails.
};

/// The brief kind has no sites, timeline or pages.
enum class Detail : std::uint8_t { full, brief };

struct DeviceIdentity {
  int ordinal = 0;
  std::string name;
  std::string uuid;
  std::string pci_bus_id;
};

struct DeviceSnapshot {
  DeviceIdentity identity;
  std::string spill_tier;
  size_t bytes_limit = unlimited;
  DeviceUsage usage;
  std::optional<TensorUsage> tensors;
  std::vector<SegmentUse> segments;
  std::optional<Traffic> traffic;  ///< Only after a spill.
  std::vector<SiteUsage> history;  ///< See `heaviest_stacks`.
  std::vector<SiteUsage> history_of_tensors;
};

struct Snapshot {
  Reason reason = Reason::exit;
  const char* ended_by = nullptr;
  Detail detail = Detail::full;
  std::uint64_t wanted_account = 0;  ///< It is listed however many streams there are.
  Process process;
  double seconds = 0;
  Sample::Clock::time_point time;  ///< The same moment, by the timeline's clock.
  std::vector<std::pair<std::string, std::string>> settings;
  std::vector<DeviceSnapshot> devices;
  Gauge host_memory;  ///< What the spills of all devices hold.
  std::optional<LedgerUsage> pinned;
  std::vector<SiteUsage> history_of_pinned;
  std::set<std::string> frameworks;
  std::map<std::string, std::string>
      framework_modules;  ///< Each one's name, by its library's path.
  std::map<SiteId, Stack> stacks;
  std::vector<std::string> notes;
  Events events;
};

std::string to_json(const Snapshot& snapshot);

/// Whether `text` is the start of a report that a process of `run` wrote.
bool is_report_of_run(std::string_view text, const std::string& run);

}  // namespace spillway
