// The devices and contexts that the program has used.
#pragma once

#include <atomic>
#include <map>
#include <set>
#include <vector>

#include "interpose/process/context.h"

namespace spillway {

class Registry {
 public:
  Registry(const Settings& settings, Reporter& reporter, Callers& callers);

  /// Changes before any context can end. What a thread remembers under an older value is void.
  static inline std::atomic<std::uint64_t> epoch{1};

  /// The context that owns what is allocated under `handle`. Null if the driver doesn't know the
  /// handle as a context. Needs `context_lifetimes`.
  Context* context_for(CUcontext handle);

  /// Null if the driver has no such device.
  Device* device_for(CUdevice ordinal);

  /// Asks each device in use until `ask` returns true. Gives that device, or null. Takes no lock.
  template <class Ask>
  Device* find_device(Ask ask) const {
    Device* device = first_device_.load(std::memory_order_acquire);
    while (device != nullptr && !ask(*device)) device = device->next();
    return device;
  }

  /// A green context has no memory of its own. It uses that of its device's primary context.
  struct Green {
    CUcontext handle = nullptr;
    CUcontext primary = nullptr;
    CUdevice device = 0;
  };
  void add_green(CUgreenCtx context, const Green& green);
  std::optional<Green> find_green(CUgreenCtx context);
  void remove_green(CUgreenCtx context);
  std::vector<CUcontext> greens_of(CUcontext primary);

  /// The handle itself, unless it is that of a green context.
  CUcontext owner_of(CUcontext handle);

  /// For when a context's memory is about to go out of its peers' reach. A program counts on its
  /// frees having waited for their work.
  void finish_deferred_frees(CUcontext handle);

  HostBudget& host_budget() noexcept { return budget_; }
  EventCaches& events() noexcept { return events_; }

  /// Whether Spillway holds anything of the driver's, and so may call it at any time.
  bool needs_the_driver();

  /// For a context that has ended. Needs `context_lifetimes` exclusively.
  void forget(CUcontext handle);

 private:
  const Settings& settings_;
  Reporter& reporter_;
  Callers& callers_;
  Exporters exporters_;
  HostBudget budget_;
  EventCaches events_;

  Mutex mutex_;
  std::atomic<Device*> first_device_{nullptr};
  std::map<std::pair<CUcontext, CUdevice>, Context> contexts_ GUARDED_BY(mutex_);
  std::set<CUcontext> live_contexts_ GUARDED_BY(mutex_);
  std::map<CUgreenCtx, Green> greens_ GUARDED_BY(mutex_);
};

}  // namespace spillway
