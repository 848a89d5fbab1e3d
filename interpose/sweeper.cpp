#include "interpose/sweeper.h"

#include <chrono>
#include <cstdlib>
#include <thread>

#include "interpose/library.h"
#include "report/thread.h"

namespace spillway {
namespace {

constexpr std::chrono::seconds between_sweeps{1};

std::atomic<bool> started{false};
std::atomic<bool> sweeping{false};
std::atomic<bool> exiting{false};

/// The end of a context needs no mention here: each call to the driver shares `context_lifetimes`.
bool may_go_on() { return !exiting && !Captures::any(); }

void* sweep_until_exit(void* /*argument*/) {
  pthread_setname_np(pthread_self(), "spillway-sweep");
  while (!exiting) {
    std::this_thread::sleep_for(between_sweeps);
    sweeping = true;
    try {
      for_each_device([](Device& device) { device.allocator().sweep(may_go_on); });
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
