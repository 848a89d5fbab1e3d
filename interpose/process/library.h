// `Library` owns all of Spillway's state in a process, from the first CUDA call until the process
// ends.
#pragma once

#include <atomic>

#include "interpose/ipc/exports.h"
#include "interpose/ipc/imports.h"
#include "interpose/native/allocations.h"
#include "interpose/native/cuda_streams.h"
#include "interpose/native/graph_memory.h"
#include "interpose/native/launch_reader.h"
#include "interpose/native/physical_memory.h"
#include "interpose/native/pinned_memory.h"
#include "interpose/native/stand_ins.h"
#include "interpose/process/registry.h"
#include "interpose/settings/settings.h"
#include "report/output/reporter.h"

namespace spillway {

/// The one instance is never destroyed, because destructors and other threads go on calling CUDA
/// while the process exits.
class Library {
 public:
  /// Returns the library. The first call creates it and reads the settings. Returns null in the
  /// forked child of a process that had used CUDA, where the driver is unusable and Spillway's
  /// locks may never be released.
  static Library* start();

  /// Returns the library, or null if it hasn't been started.
  static Library* running() noexcept { return running_.load(std::memory_order_acquire); }

  /// Whether this process is the forked child of a process that had used CUDA.
  static bool is_disabled() noexcept { return is_disabled_; }

  /// Turns on every kind of report. Call this once the driver is known to work. Later calls do
  /// nothing.
  void begin_reporting();
  void report_at_exit() noexcept;

  /// Drops everything that belonged to a destroyed context and to its green contexts. The caller
  /// must hold `context_lifetimes` exclusively.
  void forget(CUcontext ended);

  /// Tells each device's `Tensors` that a range is about to go back to the driver, in case it was
  /// part of PyTorch's cache.
  void forget_cache_of_tensors(Address base, size_t size);

  const Settings& settings() const noexcept { return settings_; }
  Reporter& reporter() noexcept { return reporter_; }
  CallSites& call_sites() noexcept { return reporter_.call_sites(); }
  Registry& registry() noexcept { return registry_; }
  Callers& callers() noexcept { return callers_; }
  LaunchReader& launch_reader() noexcept { return launch_reader_; }
  Captures& captures() noexcept { return captures_; }
  NativeAllocations& natives() noexcept { return natives_; }
  CudaStreams& cuda_streams() noexcept { return cuda_streams_; }
  StandIns& stand_ins() noexcept { return stand_ins_; }
  PhysicalMemory& physical() noexcept { return physical_; }
  PinnedMemory& pinned() noexcept { return pinned_; }
  GraphMemory& graph_memory() noexcept { return graph_memory_; }
  Exports& exports() noexcept { return exports_; }
  Imports& imports() noexcept { return imports_; }

 private:
  Library();

  /// Writes the process's final report and finishes the traces. Returns the report's path, if it
  /// wrote one.
  std::string report_ending(const Ending& ending) noexcept;

  void describe(Snapshot& snapshot);
  void add_notes(Snapshot& snapshot);
  static void forget_in_child() noexcept;

  static inline std::atomic<Library*> running_{nullptr};
  static inline std::atomic<bool> is_disabled_{false};

  Settings settings_;
  Reporter reporter_;
  Callers callers_;
  LaunchReader launch_reader_;
  Registry registry_;
  Captures captures_;
  NativeAllocations natives_;
  CudaStreams cuda_streams_;
  StandIns stand_ins_;
  PhysicalMemory physical_;
  PinnedMemory pinned_;
  GraphMemory graph_memory_;
  Exports exports_;
  Imports imports_;
  std::atomic<bool> reporting_{false};
};

/// Calls `ask` with each device in use until it returns true, and returns whether it did.
template <class Ask>
bool any_device(Ask ask) {
  Library* library = Library::running();
  return library != nullptr && library->registry().find_device(ask) != nullptr;
}

template <class Visit>
void for_each_device(Visit visit) {
  any_device([&](Device& device) {
    visit(device);
    return false;
  });
}

inline size_t bytes_spilled_by_all_devices() {
  size_t bytes = 0;
  for_each_device([&](Device& device) { bytes += device.allocator().totals().bytes_spilled.now; });
  return bytes;
}

/// Calls `visit` with the use log of each device that is so full that its launches are being
/// watched.
template <class Visit>
void for_each_watching_log(Visit visit) {
  for_each_device([&](Device& device) {
    if (device.uses().log.is_watching()) visit(device.uses().log);
  });
}

}  // namespace spillway
