// The functions that the `spillway` command calls through ctypes (scripts/spillway/library.py). The
// command asks the library instead of reimplementing its rules in Python, so that the two can't
// disagree. These functions are not a stable interface: only the command of the same release may
// call them.
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "interpose/backends/async_pool.h"
#include "interpose/backends/vmm_backend.h"
#include "interpose/hooks/hook.h"
#include "interpose/spill/host_budget.h"
#include "interpose/spill/tier_choice.h"
#include "pools/replay/trace_rows.h"
#include "report/output/report_path.h"
#include "report/stacks/call_sites.h"

using namespace spillway;

namespace {

using Json = nlohmann::ordered_json;

/// Returns the result of `describe()` as JSON text, or null if it throws, as when host memory runs
/// out. The text is valid until the next call. One static buffer is enough, because the command has
/// only one thread.
const char* json_text_of(Json (*describe)()) noexcept try {
  static std::string text;
  text = describe().dump(-1, ' ', false, Json::error_handler_t::replace);
  return text.c_str();
} catch (const std::exception&) {
  return nullptr;
}

Json describe_settings() {
  Json json{{"settings", Json::array()}, {"problems", Json::array()}};
  for (const Setting& setting : settings_table()) {
    json["settings"].push_back({{"variable", setting.variable},
                                {"default", setting.fallback},
                                {"accepts", setting.accepts},
                                {"meaning", setting.meaning}});
  }
  for (const Settings::Problem& problem : Settings::read(environ).problems) {
    json["problems"].push_back(problem.what);
  }
  return json;
}

/// Describes this host's memory, and what the settings mean on it. "frames" is the depth of a trial
/// stack walk, from which `spillway doctor` tells whether stacks can be recorded here.
Json describe_host() {
  const Settings settings = Settings::read(environ);
  const HostMemory host = HostMemory::read();
  const std::uint64_t ranks = ranks_on_this_host();
  CallSites sites(CallStack::greatest_depth);
  return {{"bytes", host.total},
          {"ranks", ranks},
          {"spill_limit", HostBudget(settings.spill_limit, ranks, nullptr).limit_on(host)},
          {"report", settings.report ? report_path(*settings.report, Process::current()) : ""},
          {"frames", sites.stack_of(sites.here()).size()},
          {"why_slow", sites.walker.why_slow()}};
}

/// Describes which spill tiers and pools work on the current device. An "obstacle" is the reason
/// why a tier or pool can't be used, and is empty if it can. "unless_named" is the reason why
/// SPILLWAY_SPILL=auto skips a tier, which may still work if the user names it.
Json describe_current_device() {
  const CUdevice device = current_device().value();
  Json tiers = Json::array();
  for (const SpillChoice choice : tiers_in_order(device)) {
    const SpillTier* tier = &tier_named(choice);
    std::string obstacle;
    if (TierChoice(device, choice).choose(obstacle) != nullptr) obstacle.clear();
    const char* unless_named = tier->obstacle(device, false);
    tiers.push_back({{"name", tier->name},
                     {"obstacle", obstacle},
                     {"unless_named", unless_named != nullptr ? unless_named : ""}});
  }
  std::string async_obstacle;
  AsyncPool::create(device, ExportHandle::none, std::nullopt, async_obstacle);
  return {{"tiers", tiers},
          {"pools", {{"mapped", VmmBackend::obstacle(device)}, {"async", async_obstacle}}}};
}

}  // namespace

/// Returns JSON that lists every setting, and every invalid or unknown SPILLWAY_ variable in the
/// current environment.
SPILLWAY_EXPORT const char* spillway_internal_settings() { return json_text_of(describe_settings); }

SPILLWAY_EXPORT const char* spillway_internal_host() { return json_text_of(describe_host); }

/// The caller must have a current CUDA context. The probe creates a stream-ordered pool and never
/// destroys it, so call this from a short-lived process.
SPILLWAY_EXPORT const char* spillway_internal_device() {
  return json_text_of(describe_current_device);
}

/// Parses a size such as "4G" into `*bytes`. Returns false if the text is invalid or is a nonzero
/// percentage.
SPILLWAY_EXPORT bool spillway_internal_size(const char* text, size_t* bytes) {
  const std::optional<Size> size = parse_size(text);
  *bytes = size ? size->bytes : 0;
  return size && size->percent == 0;
}

/// Replays a trace's allocations and frees through the pools, on a modelled device of
/// `device_bytes`, and stores the result in `*answer`. The settings come from the environment,
/// except that `setting` (of the form NAME=VALUE) overrides one of them and the device limit is
/// ignored. Returns false if the host runs out of memory.
SPILLWAY_EXPORT bool spillway_internal_what_if(const Step* steps, size_t count, char* setting,
                                               size_t device_bytes, bool may_spill,
                                               WhatIf* answer) {
  const auto replay = [&] {
    std::vector<char*> variables{setting};
    for (char** each = environ; *each != nullptr; ++each) variables.push_back(*each);
    variables.push_back(nullptr);
    AllocatorOptions options = Settings::read(variables.data()).options_for(device_bytes);
    options.limit = unlimited;
    *answer = what_if({steps, count}, options, may_spill);
  };
  return guarded(replay) == CUDA_SUCCESS;
}

/// Parses up to `room` lines of a trace's CSV from `text + *offset`, and stops at the first line
/// that isn't formatted exactly as Spillway and RMM write it. Advances `*offset` past the parsed
/// lines, and returns how many there were.
SPILLWAY_EXPORT size_t spillway_internal_read_usual_rows(const char* text, size_t* offset,
                                                         size_t length, std::uint64_t first_line,
                                                         TraceRow* rows, size_t room) {
  std::string_view rest = std::string_view(text, length).substr(*offset);
  const size_t count = read_usual_rows(rest, first_line, {rows, room});
  *offset = length - rest.size();
  return count;
}

/// Matches each free in `rows` with its allocation, and writes the steps that
/// `spillway_internal_what_if` replays. `steps` needs room for two steps for each allocation.
/// Returns false if the host runs out of memory.
SPILLWAY_EXPORT bool spillway_internal_pair_rows(const TraceRow* rows, size_t count, Step* steps,
                                                 Pairing* answer) {
  return guarded([&] { *answer = pair_rows({rows, count}, steps); }) == CUDA_SUCCESS;
}
