// The devices and contexts that the program has used.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "interpose/context.h"

namespace spillway {

class Registry {
 public:
  Registry(const Settings& settings, Reporter& reporter);

  /// Changes before any context can end. What a thread remembers under an older value is void.
  static inline std::atomic<std::uint64_t> epoch{1};

  /// Null if the driver doesn't know the handle as a context. Needs `context_lifetimes`.
  Context* context_for(CUcontext handle);

  /// Asks each device in use until `ask` returns true. Gives that device, or null. Takes no lock.
  template <class Ask>
  Device* find_device(Ask ask) const {
    Device* device = first_device_.load(std::memory_order_acquire);
    while (device != nullptr && !ask(*device)) device = device->next();
    return device;
  }

  /// Runs `call`, which returns the context that it has ended or null, and forgets that context.
  template <class Call>
  void while_ending(Call call) {
    const std::lock_guard alone(context_lifetimes);
    ++epoch;
    if (CUcontext ended = call()) forget(ended);
  }

 private:
  Device* device_for(CUdevice ordinal);
  void forget(CUcontext handle);

  const Settings& settings_;
  Reporter& reporter_;
  HostBudget budget_;

  std::mutex mutex_;
  std::atomic<Device*> first_device_{nullptr};
  std::map<std::pair<CUcontext, CUdevice>, Context> contexts_;
};

}  // namespace spillway
