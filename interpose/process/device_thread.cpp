#include "interpose/process/device_thread.h"

#include <chrono>
#include <cstdlib>
#include <thread>

#include "interpose/process/library.h"
#include "report/base/background_thread.h"

namespace spillway {
namespace {

/// Every second look is a sweep. So an unused cache is released within a second and a half.
constexpr std::chrono::milliseconds between_looks{500};

std::atomic<bool> started{false};
std::atomic<bool> sweeping{false};
std::atomic<bool> exiting{false};

/// Destroying a context waits for its work, which the background thread must not do.
bool may_continue() {
  return !exiting && !Captures::any() && !context_lifetimes.is_any_thread_destroying();
}

void look() {
  static unsigned looks = 0;
  const bool is_sweep = ++looks % 2 == 0;
  sweeping = true;
  try {
    for_each_device([&](Device& device) {
      if (is_sweep && !exiting) device.allocator().sweep(may_continue);
      if (!exiting) device.allocator().release_cache_if_unused(may_continue);
    });
    if (is_sweep && !exiting) Library::running()->registry().host_budget().refresh();
  } catch (const std::bad_alloc&) {
    // The segments are still there for the next sweep.
  }
  sweeping = false;
}

/// It reads the log of uses whenever the thread wakes, as that may be filling up.
background::Wait place(bool /*descriptor_is_ready*/) {
  static background::Clock::time_point next_round;
  Library* library = Library::running();
  sweeping = true;
  try {
    for_each_device([](Device& device) { device.tensors().keep_log_whole(); });
    library->placer().catch_up();
    if (background::Clock::now() >= next_round) {
      for_each_device([](Device& device) {
        if (device.is_placed_by_use() && may_continue())
          device.uses().place(device.reported_capacity().on_device, may_continue);
      });
      const bool is_needed =
          UseLog::is_watching() || library->settings().placement == Placement::use;
      next_round = background::Clock::now() + (is_needed ? Placer::between_rounds : between_looks);
    }
  } catch (const std::bad_alloc&) {
    next_round = background::Clock::now() + between_looks;
  }
  sweeping = false;
  return {.until = next_round};
}

/// A sweep may be stuck behind work that will never end, or behind a lock that this thread holds.
void stop_sweeping() {
  exiting = true;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  while (sweeping && Library::running() != nullptr && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

}  // namespace

void start_sweeping() {
  if (started.exchange(true) || std::atexit(stop_sweeping) != 0) return;
  if (background::repeat(between_looks, look,
                         "idle pages go back only at the program's own calls")) {
    background::add(place, "nothing is placed by use");
  }
}

}  // namespace spillway
