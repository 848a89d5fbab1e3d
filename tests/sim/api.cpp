#include "tests/sim/api.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <thread>

#include "tests/sim/machine.h"

namespace sim {
namespace {

thread_local std::string_view call_in_progress;

struct Offers {
  std::map<int, void*> by_version;
  std::map<int, void*> per_thread_by_version;
};

std::map<std::string_view, Offers>& offers() {
  static auto* by_name = new std::map<std::string_view, Offers>;
  return *by_name;
}

void* newest(const std::map<int, void*>& by_version, int version) {
  const auto later = by_version.upper_bound(version);
  return later == by_version.begin() ? nullptr : std::prev(later)->second;
}

}  // namespace

std::mutex& big_lock() {
  static std::mutex mutex;
  return mutex;
}

std::string_view current_call() { return call_in_progress; }

void begin_call(std::string_view name) {
  call_in_progress = name;
  CallRecord& record = machine().calls[name];
  ++record.count;
  ++machine().any_call.count;
  if (const auto delay = std::max(record.delay, machine().any_call.delay); delay.count() > 0) {
    big_lock().unlock();
    std::this_thread::sleep_for(delay);
    big_lock().lock();
  }
  require(machine().out_of_service == CUDA_SUCCESS, machine().out_of_service);
  require(machine().initialised || name == "cuInit" || name.starts_with("cuGet") ||
              name == "cuDriverGetVersion",
          CUDA_ERROR_NOT_INITIALIZED);
  for (const CallRecord& each : {record, machine().any_call}) {
    require(each.count < each.first_to_fail || each.count > each.last_to_fail, each.fault);
  }
}

CUresult end_call(std::string_view name, CUresult result) {
  static const bool is_logged = std::getenv("SIMCUDA_LOG") != nullptr;
  if (is_logged) {
    std::fprintf(stderr, "sim: %.*s gives %d\n", static_cast<int>(name.size()), name.data(),
                 result);
  }
  return result;
}

bool offer(std::string_view symbol, int since, void* address) noexcept {
  Offers& forms = offers()[symbol.substr(0, symbol.find('_'))];
  (symbol.ends_with("_ptsz") ? forms.per_thread_by_version : forms.by_version)[since] = address;
  return true;
}

void* offered(std::string_view name, int version, bool per_thread_stream) {
  const auto found = offers().find(name);
  if (found == offers().end()) return nullptr;
  void* per_thread = newest(found->second.per_thread_by_version, version);
  return per_thread_stream && per_thread != nullptr ? per_thread
                                                    : newest(found->second.by_version, version);
}

}  // namespace sim
