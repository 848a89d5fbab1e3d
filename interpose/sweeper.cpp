#include "interpose/sweeper.h"

#include <chrono>
#include <cstdlib>
#include <thread>

#include "interpose/library.h"
#include "report/thread.h"

namespace spillway {
namespace {

/// Every second look is a sweep. So an unused cache goes back within a second and a half.
constexpr std::chrono::milliseconds between_looks{500};

std::atomic<bool> started{false};
std::atomic<bool> sweeping{false};
std::atomic<bool> exiting{false};

/// The end of a context needs no mention here: each call to the driver shares `context_lifetimes`.
bool may_go_on() { return !exiting && !Captures::any(); }

void* sweep_until_exit(void* /*argument*/) {
  pthread_setname_np(pthread_self(), "spillway-sweep");
  for (bool is_sweep = false; !exiting; is_sweep = !is_sweep) {
    std::this_thread::sleep_for(between_looks);
    sweeping = true;
    try {
      for_each_device([&](Device& device) {
        if (is_sweep) device.allocator().sweep(may_go_on);
        device.allocator().return_cache_if_unused(may_go_on);
      });
      if (is_sweep && !exiting) Library::running()->registry().host_budget().refresh();
    } catch (const std::bad_alloc&) {
      // The pages are still there for the next sweep.
    }
    sweeping = false;
  }
  return nullptr;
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
  start_thread_or_warn(sweep_until_exit, nullptr,
                       "idle pages go back only at the program's own calls");
}

}  // namespace spillway
