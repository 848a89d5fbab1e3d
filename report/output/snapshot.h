// A snapshot is a copy of everything that one report says. This file declares it, and its
// conversion to JSON. docs/reports.md defines the format.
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

/// Why a report is written. docs/reports.md describes each reason.
enum class Reason : std::uint8_t { exit, signal, interval, spill, oom, term, api };

/// How the program is ending, for its final report.
struct Ending {
  Reason reason = Reason::exit;
  const char* cause = nullptr;  ///< The name of the call or the signal.
  bool can_fail = false;        ///< The program may go on after all, as when `exec` fails.
};

/// A brief report leaves out the call sites, the timeline and the list of segments (`pages`).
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

  /// For the live page, which gets no `tensors`: PyTorch's live tensors, and the rest of its cache.
  std::optional<std::pair<size_t, size_t>> tensors_and_cache;
  std::vector<SegmentUse> segments;
  std::optional<Traffic> traffic;  ///< Set only once the device has spilled.
  bool would_use_help = false;     ///< See `Device::would_use_help`.
  std::vector<SiteUsage> history;  ///< See `heaviest_stacks`.
  std::vector<SiteUsage> history_of_tensors;
};

/// The result of a search for the Python variables that keep tensors alive.
struct Holders {
  std::string json;    ///< A valid JSON array.
  double seconds = 0;  ///< When the search ended, since the library was loaded.
};

struct Snapshot {
  Reason reason = Reason::exit;
  const char* ended_by = nullptr;
  Detail detail = Detail::full;

  /// The id of an account (a host thread or a CUDA stream) that must get its own entry, even if
  /// there are too many accounts to list them all. 0 for none.
  std::uint64_t wanted_account = 0;
  Process process;
  double seconds = 0;              ///< When the snapshot was taken, since the library was loaded.
  Sample::Clock::time_point time;  ///< The same moment, by the timeline's clock.
  std::vector<std::pair<std::string, std::string>> settings;
  std::vector<DeviceSnapshot> devices;
  Gauge host_memory;  ///< The host memory that the spills of all devices hold.
  std::optional<LedgerUsage> pinned;
  std::vector<SiteUsage> history_of_pinned;
  std::set<std::string> frameworks;

  /// Maps the path of each framework's library to the framework's name.
  std::map<std::string, std::string> framework_modules;
  std::map<SiteId, Stack> stacks;
  std::vector<std::string> notes;
  Events events;
  std::optional<Holders> holders;
};

std::string to_json(const Snapshot& snapshot);

/// Returns whether `text`, the start of a file, is a report that a process of `run` wrote.
bool is_report_of_run(std::string_view text, const std::string& run);

}  // namespace spillway
