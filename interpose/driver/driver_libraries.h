// Tracks the loaded CUDA driver libraries (libcuda.so), and which of them Spillway serves.
//
// A process may have several. A program may try one and then another. Or libcuda.so.1 may be a
// "forwarding driver", as under WSL: a thin library that loads the real driver and passes calls on
// to it.
//
// Spillway manages the memory of only one library, the "claimant". That is the first library
// through which the program does more than initialise CUDA and make queries. Calls through the
// other libraries go straight to their own functions.
#pragma once

#include <array>
#include <atomic>

#include "interpose/driver/driver.h"

namespace spillway {

class DriverLibrary {
 public:
  /// Makes this library the claimant if there is none yet. Returns whether it is the claimant.
  bool claim() noexcept {
    return claimant_.load(std::memory_order_acquire) == this || claim_or_warn();
  }

  /// Gives up the claim, so that the program can unload the driver or switch to another. Call this
  /// only when Spillway holds none of the driver's resources.
  static void release_claim() noexcept;

  /// Clears this slot for reuse, after its library has been unloaded.
  void vacate() noexcept;

  Driver calls;

  /// The library's path, in a string that the dynamic loader owns. Null while the slot is unused.
  const char* path = nullptr;

 private:
  /// The slow path of `claim`. It also warns if the program is using two independent drivers.
  bool claim_or_warn() noexcept;

  static inline std::atomic<DriverLibrary*> claimant_{nullptr};

  /// A `dlopen` handle that keeps the claimant loaded even if the program closes it, because
  /// Spillway's own threads may call the driver at any time.
  static inline std::atomic<void*> claimants_handle_{nullptr};

  /// Whether this library has already been checked for the warning about two drivers.
  std::atomic<bool> has_checked_for_two_drivers_{false};
};

/// One slot for each loaded driver library. Each slot has its own set of entry points, which is how
/// a hook knows which library was called. The number of slots is repeated in loader/entry.cpp,
/// loader/exports.map and hooks/hook.h.
inline constinit std::array<DriverLibrary, 4> driver_libraries;

/// Set if the program might reach the driver's `cuMemFree` without passing a hook. Freeing a pooled
/// block that way could release its whole segment while other blocks in it are live. So once this
/// is set, every allocation goes straight to the driver.
inline constinit std::atomic<bool> frees_can_bypass_hooks{false};

}  // namespace spillway
