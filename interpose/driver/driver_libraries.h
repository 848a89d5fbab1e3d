// The driver libraries that are loaded, and which of them Spillway serves.
//
// A process may hold several: a program tries one and then another, or a forwarding libcuda.so.1
// loads the real one, as under WSL. The first through which the program does more than start and
// ask questions claims Spillway. Calls through the others go straight to their own functions.
#pragma once

#include <array>
#include <atomic>

#include "interpose/driver/driver.h"

namespace spillway {

class DriverLibrary {
 public:
  /// Whether Spillway serves this library's calls. Claims it if no other has.
  bool claim() noexcept {
    return claimant_.load(std::memory_order_acquire) == this || claim_or_explain();
  }

  /// For when Spillway holds nothing of the driver's. The program may then unload or change it.
  static void release_claim() noexcept;

  /// For a library that has been unloaded.
  void vacate() noexcept;

  Driver calls;
  const char* path = nullptr;  ///< The loader's own string. Null while the slot is vacant.

 private:
  bool claim_or_explain() noexcept;

  static inline std::atomic<DriverLibrary*> claimant_{nullptr};

  /// Keeps the claimant loaded, as Spillway's threads call it whenever they need to.
  static inline std::atomic<void*> claimants_handle_{nullptr};

  std::atomic<bool> is_explained_{false};
};

/// Each slot has a set of entry points of its own; exports.map and hooks/entry.cpp list the slots.
inline constinit std::array<DriverLibrary, 4> driver_libraries;

/// Set if the program can reach the driver's `cuMemFree` past the hooks. That would free a whole
/// segment under its other blocks, so from then on the driver serves every request.
inline constinit std::atomic<bool> frees_can_bypass_hooks{false};

}  // namespace spillway
