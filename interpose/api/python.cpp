// The functions that Spillway's Python package calls inside a user's program, for
// `spillway.enable()`, notebooks and the pytest plugin. They are not a stable interface: only the
// package of the same release may call them.
#include "interpose/callers/test_meter.h"
#include "interpose/hooks/hook.h"
#include "interpose/loader/redirect.h"
#include "report/output/frame_table.h"
#include "report/stacks/notebook_cells.h"

using namespace spillway;

namespace {

using Json = FrameTable::Json;

Json json_of(const TestMeter::Reading& reading) {
  Json json{{"bytes_spilled", reading.bytes_spilled}, {"sites", Json::array()}};
  std::map<SiteId, std::vector<Address>> addresses;
  for (const auto& [address, site] : reading.live_blocks) addresses[site].push_back(address);
  FrameTable table;
  for (const auto& [id, site] : reading.sites) {
    if (site.bytes_live + site.bytes_at_peak == 0) continue;
    json["sites"].push_back(
        {{"bytes_live", site.bytes_live},
         {"bytes_at_peak", site.bytes_at_peak},
         {"addresses", addresses[id]},
         {"stack", table.indices_of(Library::running()->call_sites().stack_of(id))}});
  }
  json["frame_table"] = table.frames();
  return json;
}

}  // namespace

/// Call this once the library has been loaded with RTLD_GLOBAL. `has_cuda_started` says whether the
/// program has called `cuInit`. Returns whether Spillway can serve the program's requests.
SPILLWAY_EXPORT bool spillway_internal_enable(bool has_cuda_started) {
  return guarded([&] { redirect_after_late_load(has_cuda_started); }) == CUDA_SUCCESS &&
         !frees_can_bypass_hooks;
}

/// Returns whether the settings have been read, after which they can't change.
SPILLWAY_EXPORT bool spillway_internal_has_started() {
  return Library::running() != nullptr || Library::is_disabled();
}

/// Returns whether the process has spilled or been refused memory, which is cheap to ask.
SPILLWAY_EXPORT bool spillway_internal_has_run_short() {
  bool has_events = false;
  guarded([&] { has_events = Library::running() && Library::running()->reporter().has_events(); });
  return has_events;
}

SPILLWAY_EXPORT void spillway_internal_name_cell(const char* file, const char* name,
                                                 const char* source) {
  guarded([&] { NotebookCells::all().add(file, name, source); });
}

/// While spills are forbidden, every thread behaves as if it were in a resident mode scope.
SPILLWAY_EXPORT void spillway_internal_forbid_spills(bool are_forbidden) {
  ModeScopes::set_all_resident(are_forbidden);
}

/// Devices that are first used after the first call are metered, and PyTorch's tensors always are.
SPILLWAY_EXPORT void spillway_internal_restart_meter() {
  guarded([] {
    TestMeter::create().restart(bytes_spilled_by_all_devices());
    if (Library* library = Library::running()) library->call_sites().start_if_automatic();
  });
}

SPILLWAY_EXPORT void spillway_internal_pause_meter(bool is_paused) {
  guarded([&] { TestMeter::create().set_paused(is_paused, bytes_spilled_by_all_devices()); });
}

/// Returns JSON text that is valid until the next call, or null if the host is out of memory.
SPILLWAY_EXPORT const char* spillway_internal_read_meter() {
  static std::string text;
  const CUresult result = guarded([] {
    const bool has_sites = Library::running() != nullptr;
    text = json_of(has_sites ? TestMeter::create().read() : TestMeter::Reading{})
               .dump(-1, ' ', true, Json::error_handler_t::replace);
  });
  return result == CUDA_SUCCESS ? text.c_str() : nullptr;
}
