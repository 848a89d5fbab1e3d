// Everything that one report says, and its JSON form. docs/reports.md defines the format.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "pools/usage.h"
#include "report/process.h"

namespace spillway {

inline constexpr int report_format = 1;

enum class Reason : std::uint8_t { exit, signal, oom, api };

struct DeviceIdentity {
  int ordinal = 0;
  std::string name;
  std::string uuid;
  std::string pci_bus_id;
};

struct DeviceSnapshot {
  DeviceIdentity identity;
  std::string spill_tier;
  DeviceUsage usage;
};

/// Something that happened to one request.
struct Event {
  double seconds = 0;
  std::string kind;
  int device = 0;
  size_t bytes = 0;
  std::string message;
};

struct Snapshot {
  Reason reason = Reason::exit;
  Process process;
  double seconds = 0;
  std::vector<std::pair<std::string, std::string>> settings;
  std::vector<DeviceSnapshot> devices;
  std::vector<Event> events;
};

std::string to_json(const Snapshot& snapshot);

/// Whether `text` is the start of a report that a process of `run` wrote.
bool is_report_of_run(std::string_view text, const std::string& run);

}  // namespace spillway
