#include "tests/sim/timing.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <span>
#include <thread>

#include "tests/sim/memory.h"
#include "tests/sim/migration.h"
#include "tests/sim/work.h"

/// Only the copy of the library that tests can steer has this. See tests/support/controls.cpp.
extern "C" [[gnu::weak]] void controls_advance(int milliseconds);

namespace sim::timing {
namespace {

/// In GB/s. README.md gives the source of each.
struct Rates {
  std::string_view card;
  double device;
  double in_place;
  double copy;
  double fault;
};

constexpr std::array<Rates, 3> known_cards{
    {{"rtx4090", 920, 24, 20, 10}, {"h100", 3000, 44, 42, 12}, {"gh200", 3330, 340, 150, 30}}};

constexpr double seconds_to_move_no_bytes = 10e-6;

[[noreturn]] void refuse(const char* variable, const char* allowed) {
  std::fprintf(stderr, "simulator: %s must be %s, and not '%s'\n", variable, allowed,
               std::getenv(variable));
  std::_Exit(1);
}

const Rates* chosen_card() {
  const char* name = std::getenv("SIMCUDA_TIMING");
  if (name == nullptr || *name == '\0') return nullptr;
  for (const Rates& each : known_cards) {
    if (each.card == name) return &each;
  }
  refuse("SIMCUDA_TIMING", "rtx4090, h100 or gh200");
}

double positive_number(const char* variable, double fallback) {
  const char* text = std::getenv(variable);
  if (text == nullptr) return fallback;
  char* end = nullptr;
  const double value = std::strtod(text, &end);
  if (*end != '\0' || !std::isfinite(value) || value <= 0) refuse(variable, "a number above 0");
  return value;
}

/// What has happened since the last `simcuda_end_step`.
struct StepRecord {
  double start = 0;
  double host_seconds = 0;
  size_t used = 0;
  size_t used_on_host = 0;
  size_t moved = 0;
  std::map<CUdeviceptr, size_t> used_by_granule;
};

struct Model {
  double seconds_for(size_t bytes, double rate) const {
    return static_cast<double>(bytes) * scale / (rate * 1e9);
  }
  double seconds_on_device(size_t bytes) const {
    return seconds_for(bytes, rates->device) * factor;
  }
  double seconds_in_place(size_t bytes) const { return seconds_for(bytes, rates->in_place); }

  /// Returns when the link will have finished with this, which waits for all that came before it.
  double occupy_link(double seconds) {
    return link_idle_at = std::max(link_idle_at, now) + seconds;
  }

  const Rates* rates = chosen_card();
  double factor = positive_number("SIMCUDA_TIMING_FACTOR", 2);
  double scale = positive_number("SIMCUDA_TIMING_SCALE", 1);
  bool may_sleep = std::getenv("SIMCUDA_TIMING_NO_SLEEP") == nullptr;
  bool logs_granules = std::getenv("SIMCUDA_TIMING_LOG_GRANULES") != nullptr;

  double now = 0;
  double link_idle_at = 0;
  std::uint64_t milliseconds_passed = 0;  ///< How much of `now` the process has lived through.
  StepRecord step;
};

Model& model() {
  static auto* only = new Model;
  return *only;
}

/// Moves the clock on by at most a millisecond, towards `end`. Returns whether the process has a
/// whole millisecond to live through, which it also has if a blocking wait has left it behind.
bool tick_towards(double end) {
  const std::lock_guard locked(big_lock());
  const double next_tick = static_cast<double>(model().milliseconds_passed + 1) / 1000;
  wait_until(std::min(next_tick, end));
  if (next_tick > now()) return false;
  ++model().milliseconds_passed;
  return true;
}

/// The caller must not hold the big lock, as the library's threads call the driver meanwhile. The
/// time passes in single milliseconds, so that those threads find the link as it is at that moment.
void pass_time_until(double end) {
  auto real_time = std::chrono::steady_clock::now();
  while (tick_towards(end)) {
    if (controls_advance != nullptr) {
      controls_advance(1);
    } else if (model().may_sleep) {
      std::this_thread::sleep_until(real_time += std::chrono::milliseconds(1));
    }
  }
}

struct Range {
  CUdeviceptr address;
  size_t bytes;
};

/// Touches the ranges, and returns when a kernel that uses them and starts now will end.
double start_kernel(std::span<const Range> ranges) {
  for (const Stream& stream : streams()) advance(stream.last);
  const CUdevice device = context_stack().empty() ? 0 : current_context().device;
  StepRecord& step = model().step;
  size_t on_device = 0;
  size_t on_host = 0;
  bool needs_link = false;
  for (const Range& range : ranges) {
    for_each_granule(range.address, range.bytes, [&](CUdeviceptr address, size_t bytes) {
      touch(address, bytes, device);
      (is_on_host(address) ? on_host : on_device) += bytes;
      needs_link |= arrival_of(address) > now();
      if (model().logs_granules) step.used_by_granule[address / granule] += bytes;
    });
  }
  step.used += on_device + on_host;
  step.used_on_host += on_host;
  const double link_part_ends =
      needs_link || on_host > 0 ? model().occupy_link(model().seconds_in_place(on_host)) : now();
  return link_part_ends + model().seconds_on_device(on_device);
}

void write_step(std::ostream& log, const StepRecord& step) {
  log.precision(12);
  log << R"({"seconds": )" << now() - step.start;
  log << R"(, "host_seconds": )" << step.host_seconds;
  log << R"(, "seconds_if_on_device": )" << model().seconds_on_device(step.used);
  log << R"(, "seconds_if_on_host": )" << model().seconds_in_place(step.used);
  log << R"(, "used": )" << step.used;
  log << R"(, "used_on_host": )" << step.used_on_host;
  log << R"(, "moved": )" << step.moved;
  log << R"(, "peak": )" << machine().device(0).peak;
  log << R"(, "used_by_granule": {)";
  const char* separator = "";
  for (const auto& [number, bytes] : step.used_by_granule) {
    log << std::exchange(separator, ", ") << '"' << number << R"(": )" << bytes;
  }
  log << "}}\n";
}

}  // namespace

bool is_on() { return model().rates != nullptr; }

double now() { return model().now; }

void wait_until(double end) { model().now = std::max(model().now, end); }

double link_idle_at() { return model().link_idle_at; }

double queue_on_link(Transfer transfer) {
  if (!is_on()) return 0;
  Model& state = model();
  if (transfer == Transfer::no_bytes) {
    return state.occupy_link(seconds_to_move_no_bytes * state.scale);
  }
  state.step.moved += granule;
  const double rate = transfer == Transfer::copy ? state.rates->copy : state.rates->fault;
  return state.occupy_link(state.seconds_for(granule, rate));
}

SIM_EXPORT void simcuda_run_kernel(const Range* ranges, size_t count) {
  std::unique_lock locked(big_lock());
  if (!is_on()) return;
  const double end = start_kernel({ranges, count});
  locked.unlock();
  pass_time_until(end);
}

SIM_EXPORT void simcuda_spend_host_time(double seconds) {
  std::unique_lock locked(big_lock());
  if (!is_on()) return;
  model().step.host_seconds += seconds;
  const double end = now() + seconds;
  locked.unlock();
  pass_time_until(end);
}

SIM_EXPORT double simcuda_clock() {
  const std::lock_guard locked(big_lock());
  return now();
}

SIM_EXPORT void simcuda_end_step() {
  const std::lock_guard locked(big_lock());
  const StepRecord step = std::exchange(model().step, {.start = now()});
  const char* path = std::getenv("SIMCUDA_TIMING_LOG");
  if (!is_on() || path == nullptr) return;
  std::ofstream log(path, std::ios::app);
  if (!log) refuse("SIMCUDA_TIMING_LOG", "a file that can be written");
  write_step(log, step);
}

}  // namespace sim::timing
