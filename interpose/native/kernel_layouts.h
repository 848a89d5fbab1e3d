// Caches the offset and size of each kernel's parameters, which Spillway needs to find the pointers
// in a launch's arguments. The driver is asked once for each kernel, and most look-ups take no
// lock.
#pragma once

#include <array>
#include <atomic>
#include <set>
#include <unordered_map>
#include <vector>

#include "interpose/driver/driver.h"
#include "pools/base/cache_slot.h"
#include "pools/base/spin_lock.h"

namespace spillway {

class KernelLayouts {
 public:
  struct Parameter {
    size_t offset = 0;
    size_t size = 0;

    auto operator<=>(const Parameter&) const = default;
  };
  using Layout = std::vector<Parameter>;

  /// Returns the kernel's parameters, or null if the driver can't describe them. `function` may
  /// also be a `CUkernel`. The returned layout is never freed.
  const Layout* of(CUfunction function) {
    const Kernel* kernel = recent(function).load(std::memory_order_acquire);
    if (kernel != nullptr && kernel->function == function && kernel->epoch == epoch_) [[likely]] {
      return kernel->layout;
    }
    return look_up(function);
  }

  /// Invalidates every cached layout. Call this when code has been unloaded, because the driver may
  /// reuse its handles for other kernels.
  void forget() noexcept { ++epoch_; }

 private:
  /// An entry is valid while its `epoch` equals `epoch_`. Writers hold the lock and store `layout`
  /// before `epoch`. Entries are never removed, so any thread may read one without the lock.
  struct Kernel {
    explicit Kernel(CUfunction handle) : function(handle) {}

    CUfunction function;
    std::atomic<const Layout*> layout{nullptr};
    std::atomic<std::uint64_t> epoch{0};
  };

  static constexpr unsigned hash_bits = 12;

  /// Returns the function's slot in a direct-mapped, lock-free cache in front of `kernels_`.
  std::atomic<const Kernel*>& recent(CUfunction function) noexcept {
    return recent_[cache_slot(reinterpret_cast<std::uint64_t>(function), hash_bits)];
  }

  const Layout* look_up(CUfunction function);

  std::atomic<std::uint64_t> epoch_{1};
  std::array<std::atomic<const Kernel*>, size_t{1} << hash_bits> recent_{};
  SpinLock lock_;
  std::unordered_map<CUfunction, Kernel> kernels_ GUARDED_BY(lock_);

  /// One copy of each different layout. None is ever removed, because a launch may be reading it.
  std::set<Layout> distinct_ GUARDED_BY(lock_);
};

}  // namespace spillway
