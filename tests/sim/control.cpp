// How tests look into the simulator and make it fail. README.md describes these calls.
#include <cstdio>
#include <cstdlib>

#include "tests/sim/memory.h"
#include "tests/sim/migration.h"
#include "tests/sim/nvml/card_state.h"
#include "tests/sim/work.h"

using namespace sim;

namespace {

CallRecord& record_of(const char* call) {
  static auto* names = new std::set<std::string>;
  return call == nullptr ? machine().any_call : machine().calls[*names->emplace(call).first];
}

size_t pinned_bytes() {
  size_t bytes = 0;
  for (const auto& [base, each] : allocations()) {
    if (each.kind == Allocation::Kind::pinned) bytes += each.size;
  }
  return bytes;
}

}  // namespace

SIM_EXPORT void simcuda_delay(const char* call, int milliseconds) {
  const std::lock_guard locked(big_lock());
  record_of(call).delay = std::chrono::milliseconds(milliseconds);
}

SIM_EXPORT void simcuda_while_ending(void (*callback)()) {
  const std::lock_guard locked(big_lock());
  machine().while_ending = callback;
}

SIM_EXPORT void simcuda_occupy(int device, int mebibytes) {
  const std::lock_guard locked(big_lock());
  try {
    charge(device, static_cast<size_t>(mebibytes) << 20);
  } catch (const Failure&) {
    std::fprintf(stderr, "simulator: device %d has no %d MiB to occupy\n", device, mebibytes);
    std::abort();
  }
}

SIM_EXPORT std::uint64_t simcuda_figure(const char* name, int device) {
  const std::lock_guard locked(big_lock());
  const std::string_view figure = name;
  if (figure == "used") return machine().device(device).used;
  if (figure == "peak") return machine().device(device).peak;
  if (figure == "free") return free_bytes(device);
  if (figure == "advised") return page_figures(device).preferring;
  if (figure == "migrated") return page_figures(device).resident;
  if (figure == "unused") return page_figures(device).unused;
  if (figure == "faults") return machine().device(device).faults;
  if (figure == "link") return machine().device(device).link_bytes;
  if (figure == "largest_prefetch") return machine().device(device).largest_prefetch;
  if (figure == "host") return page_figures(device).host + pinned_bytes() + bytes_in_host_handles();
  if (figure == "cgroup") return page_figures(device).host + pinned_bytes();
  if (figure == "rss") return page_figures(device).mapped + pinned_bytes();
  if (figure == "allocations") return allocations().size();
  if (figure == "handles") return handle_references();
  if (figure == "calls") return machine().any_call.count;
  if (figure == "events") return events().size();
  if (!figure.starts_with("cu")) std::abort();
  const auto calls = machine().calls.find(figure);
  return calls != machine().calls.end() ? calls->second.count : 0;
}

SIM_EXPORT bool simcuda_card_state(int ordinal, CardState& state) {
  const std::lock_guard locked(big_lock());
  if (ordinal < 0 || static_cast<size_t>(ordinal) >= machine().devices.size()) return false;
  Device& device = machine().device(ordinal);
  state = {
      device.index, {}, device.capacity, free_bytes(ordinal), device.card.plain_bytes_by_pid()};
  std::ranges::copy(device.uuid.bytes, state.uuid.begin());
  return true;
}

SIM_EXPORT size_t simcuda_bytes_on_host(CUdeviceptr address, size_t bytes) {
  const std::lock_guard locked(big_lock());
  size_t on_host = 0;
  for_each_granule(address, bytes, [&](CUdeviceptr start, size_t part) {
    if (is_on_host(start)) on_host += part;
  });
  return on_host;
}

SIM_EXPORT void simcuda_fail(const char* call, int skipped, int times, int result) {
  const std::lock_guard locked(big_lock());
  CallRecord& record = record_of(call);
  record.first_to_fail = record.count + skipped + 1;
  record.last_to_fail = record.count + skipped + times;
  record.fault = static_cast<CUresult>(result);
}
