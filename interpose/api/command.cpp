// What the `spillway` command asks, so that it and the library can't disagree. These functions are
// for the command of the same release only.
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

/// The command has one thread, so the text is good until the next answer. Null if memory runs out.
const char* answer_with(Json (*describe)()) noexcept try {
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

/// Each obstacle is empty if there is none.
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

/// The settings table, and what is wrong with the present environment.
SPILLWAY_EXPORT const char* spillway_internal_settings() { return answer_with(describe_settings); }

SPILLWAY_EXPORT const char* spillway_internal_host() { return answer_with(describe_host); }

/// It needs a current context, and leaves a pool behind. So it is for a process of its own.
SPILLWAY_EXPORT const char* spillway_internal_device() {
  return answer_with(describe_current_device);
}

/// False for text that is no number of bytes.
SPILLWAY_EXPORT bool spillway_internal_size(const char* text, size_t* bytes) {
  const std::optional<Size> size = parse_size(text);
  *bytes = size ? size->bytes : 0;
  return size && size->percent == 0;
}

/// Uses the environment's settings, except the device limit, and `setting` of the form NAME=VALUE.
/// False if the host runs out of memory.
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

/// Moves `*offset` past the rows that it reads.
SPILLWAY_EXPORT size_t spillway_internal_read_usual_rows(const char* text, size_t* offset,
                                                         size_t length, std::uint64_t first_line,
                                                         TraceRow* rows, size_t room) {
  std::string_view rest = std::string_view(text, length).substr(*offset);
  const size_t count = read_usual_rows(rest, first_line, {rows, room});
  *offset = length - rest.size();
  return count;
}

/// False if the host runs out of memory.
SPILLWAY_EXPORT bool spillway_internal_pair_rows(const TraceRow* rows, size_t count, Step* steps,
                                                 Pairing* answer) {
  return guarded([&] { *answer = pair_rows({rows, count}, steps); }) == CUDA_SUCCESS;
}
