// Where each kernel's parameters lie. The driver is asked once, and most look-ups take no lock.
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

  /// Null if the driver doesn't say. `function` may be a `CUkernel`.
  const Layout* of(CUfunction function) {
    const Kernel* kernel = recent(function).load(std::memory_order_acquire);
    if (kernel != nullptr && kernel->function == function && kernel->epoch == epoch_) [[likely]] {
      return kernel->layout;
    }
    return look_up(function);
  }

  /// For when code has been unloaded, and its handles may be given to other kernels.
  void forget() noexcept { ++epoch_; }

 private:
  /// Written under the lock, the layout first. It is never removed, so any thread may read it.
  struct Kernel {
    explicit Kernel(CUfunction handle) : function(handle) {}

    CUfunction function;
    std::atomic<const Layout*> layout{nullptr};
    std::atomic<std::uint64_t> epoch{0};
  };

  static constexpr unsigned hash_bits = 12;

  std::atomic<const Kernel*>& recent(CUfunction function) noexcept {
    return recent_[cache_slot(reinterpret_cast<std::uint64_t>(function), hash_bits)];
  }

  const Layout* look_up(CUfunction function);

  std::atomic<std::uint64_t> epoch_{1};
  std::array<std::atomic<const Kernel*>, size_t{1} << hash_bits> recent_{};
  SpinLock lock_;
  std::unordered_map<CUfunction, Kernel> kernels_ GUARDED_BY(lock_);
  std::set<Layout> distinct_ GUARDED_BY(lock_);  ///< Kept for good, as a launch may be reading one.
};

}  // namespace spillway
