// Spillway's state in a process, from its first CUDA call to its very end.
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

/// Never destroyed: destructors and other threads go on calling CUDA while the process exits.
class Library {
 public:
  /// Reads the settings at the first call. Null in the child of a process that had used CUDA, where
  /// the driver is unusable and our locks may be held for good.
  static Library* start();

  /// As `start`, but null if nothing has started it.
  static Library* running() noexcept { return running_.load(std::memory_order_acquire); }

  /// Whether this is such a child.
  static bool is_disabled() noexcept { return is_disabled_; }

  /// Turns on every kind of report, once the driver is known to work.
  void begin_reporting();
  void report_at_exit() noexcept;

  /// Drops all that belonged to a destroyed context. Needs `context_lifetimes` exclusively.
  void forget(CUcontext ended);

  /// For memory that is about to go back to the driver, and may have been PyTorch's.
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

/// Asks each device in use until `ask` returns true, and says whether it did.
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

/// Visits the log of each device that is so full that its uses are being counted.
template <class Visit>
void for_each_watching_log(Visit visit) {
  for_each_device([&](Device& device) {
    if (device.uses().log.is_watching()) visit(device.uses().log);
  });
}

}  // namespace spillway
