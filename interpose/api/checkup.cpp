// What `spillway doctor` asks. Each answer comes from the code that a program's run would use.
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "interpose/api/exported.h"
#include "interpose/backends/async_pool.h"
#include "interpose/backends/vmm_backend.h"
#include "interpose/spill/host_budget.h"
#include "interpose/spill/tier_choice.h"
#include "report/output/report_path.h"
#include "report/stacks/call_sites.h"

using namespace spillway;

namespace {

using Json = nlohmann::ordered_json;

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
  for (const auto& [choice, tier] : tiers_in_order(device)) {
    std::string obstacle;
    if (TierChoice(device, choice).settle(obstacle) != nullptr) obstacle.clear();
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

SPILLWAY_EXPORT const char* spillway_internal_host() { return answer_with(describe_host); }

/// It needs a current context, and leaves a pool behind. So it is for a process of its own.
SPILLWAY_EXPORT const char* spillway_internal_device() {
  return answer_with(describe_current_device);
}
