// The registry of the devices and contexts that the program has used. It creates Spillway's
// `Device` and `Context` objects on first use.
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

  /// Incremented before any context may be destroyed. A thread must discard what it has cached
  /// about contexts under an older value.
  static inline std::atomic<std::uint64_t> epoch{1};

  /// Returns the context that owns the memory allocated while `handle` is current, or null if the
  /// driver doesn't know the handle as a context. The caller must hold `context_lifetimes`.
  Context* context_for(CUcontext handle);

  /// Returns the device, or null if the driver has no such device. The first call for a device
  /// creates it and starts its device thread.
  Device* device_for(CUdevice ordinal);

  /// Returns the first device in use for which `ask` returns true, or null. Takes no lock.
  template <class Ask>
  Device* find_device(Ask ask) const {
    Device* device = first_device_.load(std::memory_order_acquire);
    while (device != nullptr && !ask(*device)) device = device->next();
    return device;
  }

  /// A green context (`cuGreenCtxCreate`) has no memory of its own. It uses the memory of its
  /// device's primary context.
  struct Green {
    CUcontext handle = nullptr;
    CUcontext primary = nullptr;
    CUdevice device = 0;
  };
  void add_green(CUgreenCtx context, const Green& green);
  std::optional<Green> find_green(CUgreenCtx context);
  void remove_green(CUgreenCtx context);
  std::vector<CUcontext> greens_of(CUcontext primary);

  /// Returns the primary context if `handle` is a green context, and otherwise `handle` itself.
  CUcontext owner_of(CUcontext handle);

  /// Waits for the context's deferred frees (SPILLWAY_FREE=deferred). Call this before the context
  /// is destroyed or a peer loses access to it, because the program assumes that its frees have
  /// waited for the work that used the memory.
  void finish_deferred_frees(CUcontext handle);

  /// Returns a context on the device that hasn't been destroyed, or null.
  CUcontext any_context_on(CUdevice ordinal);

  /// The limit of every device, including those that the program has yet to use. It starts as
  /// SPILLWAY_DEVICE_LIMIT. Neither call waits for the driver.
  std::optional<Size> device_limit();
  void set_device_limit(const std::optional<Size>& limit);

  HostBudget& host_budget() noexcept { return budget_; }
  EventCaches& events() noexcept { return events_; }

  /// Whether Spillway holds any resource of the driver's, and so may call the driver at any time.
  bool needs_the_driver();

  /// Drops the memory and events of a destroyed context. The caller must hold `context_lifetimes`
  /// exclusively.
  void forget(CUcontext handle);

 private:
  const Settings& settings_;
  Reporter& reporter_;
  Callers& callers_;
  Exporters exporters_;
  HostBudget budget_;
  EventCaches events_;

  Mutex limit_mutex_;
  std::optional<Size> limit_ GUARDED_BY(limit_mutex_) = settings_.device_limit;
  bool has_limit_changed_ GUARDED_BY(limit_mutex_) = false;

  Mutex mutex_;
  std::atomic<Device*> first_device_{nullptr};
  std::map<std::pair<CUcontext, CUdevice>, Context> contexts_ GUARDED_BY(mutex_);
  std::set<CUcontext> live_contexts_ GUARDED_BY(mutex_);
  std::map<CUgreenCtx, Green> greens_ GUARDED_BY(mutex_);
};

}  // namespace spillway
