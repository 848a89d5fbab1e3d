// How tests look into the simulator and make it fail. README.md describes these calls.
#include <cstdlib>

#include "tests/sim/memory.h"
#include "tests/sim/migration.h"

using namespace sim;

SIM_EXPORT std::uint64_t simcuda_figure(const char* name, int device) {
  const std::lock_guard locked(big_lock());
  const std::string_view figure = name;
  if (figure == "used") return machine().device(device).used;
  if (figure == "peak") return machine().device(device).peak;
  if (figure == "free") return free_bytes(device);
  if (figure == "advised") return advice_for(device).preferring;
  if (figure == "allocations") return allocations().size();
  if (!figure.starts_with("cu")) std::abort();
  const auto calls = machine().calls.find(figure);
  return calls != machine().calls.end() ? calls->second.count : 0;
}

SIM_EXPORT void simcuda_fail(const char* call, int skipped, int times, int result) {
  const std::lock_guard locked(big_lock());
  static auto* names = new std::set<std::string>;
  CallRecord& record = machine().calls[*names->emplace(call).first];
  record.first_to_fail = record.count + skipped + 1;
  record.last_to_fail = record.count + skipped + times;
  record.fault = static_cast<CUresult>(result);
}
