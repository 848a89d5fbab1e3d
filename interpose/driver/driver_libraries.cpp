#include "interpose/driver/driver_libraries.h"

#include <dlfcn.h>

#include "report/base/log.h"

namespace spillway {

// This uses compare-and-swap instead of a lock. A thread that calls CUDA from a library's
// constructor holds the dynamic loader's lock. It would deadlock with another thread that held a
// lock of Spillway's here and was waiting for the loader in `dlopen`.
bool DriverLibrary::claim_or_warn() noexcept {
  DriverLibrary* claimant = claimant_;
  if (claimant == nullptr) {
    void* handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    active_driver = &calls;
    if (claimant_.compare_exchange_strong(claimant, this)) {
      handle = claimants_handle_.exchange(handle);
      claimant = this;
    }
    active_driver = &claimant->calls;
    if (handle != nullptr) dlclose(handle);
  }
  if (claimant == this || has_checked_for_two_drivers_) return claimant == this;

  // Another library holds the claim. Warn if this one is an independent driver, whose memory
  // Spillway won't see. The real driver behind a forwarder needs no warning, and is recognised by
  // having the same current context as the forwarder.
  CUcontext context = nullptr;
  if (calls.cuCtxGetCurrent(&context) != CUDA_SUCCESS || context == nullptr) return false;
  if (!has_checked_for_two_drivers_.exchange(true) && context != current_context()) {
    log(LogLevel::warn,
        "the program uses two CUDA driver libraries at once, so the memory that it allocates "
        "through %s is not pooled, spilled or reported; Spillway handles only the calls to %s",
        path, claimant->path);
  }
  return false;
}

void DriverLibrary::release_claim() noexcept {
  void* handle = claimants_handle_.exchange(nullptr);
  claimant_ = nullptr;
  if (handle != nullptr) dlclose(handle);
}

void DriverLibrary::vacate() noexcept {
  const Driver* own = &calls;
  active_driver.compare_exchange_strong(own, &no_driver);
  calls = {};
  path = nullptr;
  has_checked_for_two_drivers_ = false;
}

}  // namespace spillway
