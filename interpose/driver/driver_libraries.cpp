#include "interpose/driver/driver_libraries.h"

#include <dlfcn.h>

#include "report/base/log.h"

namespace spillway {

// Threads race rather than lock: one that is running a constructor holds the loader's lock, and
// would deadlock with another that held ours and waited for the loader.
bool DriverLibrary::claim_or_explain() noexcept {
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
  if (claimant == this || is_explained_) return claimant == this;

  // The library behind a forwarder has the forwarder's contexts. Any other is a driver of its own.
  CUcontext context = nullptr;
  if (calls.cuCtxGetCurrent(&context) != CUDA_SUCCESS || context == nullptr) return false;
  if (!is_explained_.exchange(true) && context != current_context()) {
    log(LogLevel::warn,
        "the program uses two drivers at once, so what it allocates through %s is not pooled, "
        "spilled or reported; Spillway serves %s",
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
  is_explained_ = false;
}

}  // namespace spillway
