// Each thread's cache of the CUDA contexts that it has used, so that a request can get from the
// current `CUcontext` to Spillway's `Context` without a lock.
#pragma once

#include <array>

#include "interpose/process/library.h"

namespace spillway {

/// One entry of the cache: the `Context` that serves a thread's requests under `handle`, and the
/// account that those requests are charged to.
struct ThreadContext {
  CUcontext handle = nullptr;
  Context* context = nullptr;
  Account* account = nullptr;
};

class ThisThread {
 public:
  /// Returns the entry for the current CUDA context. Returns null if no context is current or
  /// Spillway can't serve it now, and the hook should then pass its call to the driver.
  const ThreadContext* current() {
    CUcontext handle = nullptr;
    if (driver().cuCtxGetCurrent(&handle) != CUDA_SUCCESS || handle == nullptr) return nullptr;
    catch_up();
    for (const ThreadContext& known : contexts_) {
      if (known.handle == handle) return &known;
    }
    return learn_context(handle);
  }

  /// Empties the cache if any context may have been destroyed since the last call. If another
  /// thread is still destroying one, waits until Spillway has forgotten that context's handle and
  /// addresses, which the driver may already be reusing.
  void catch_up() {
    if (epoch_ != Registry::epoch.load(std::memory_order_acquire)) [[unlikely]] {
      forget_contexts();
    }
  }

  /// Returns the account that this thread's requests on `device` are charged to, opening it if need
  /// be.
  Account& account_on(Device& device);

  /// Returns the id that this thread's accounts have on every device, or 0 if it has opened none.
  std::uint64_t account_id() const noexcept { return account_id_; }

 private:
  const ThreadContext* learn_context(CUcontext handle);
  Account& open_account(Device& device);
  void forget_contexts();
  static void at_thread_exit(void* self) noexcept;

  std::uint64_t epoch_ = 0;  ///< The `Registry::epoch` for which `contexts_` is valid.
  std::uint64_t account_id_ = 0;
  size_t contexts_learnt_ = 0;
  std::array<ThreadContext, 8> contexts_{};  ///< When full, the oldest entry is replaced.
};

/// `ThisThread` has no destructor, so that the destructors of the program's thread-local objects
/// can still call CUDA through it.
inline constinit thread_local ThisThread this_thread;

}  // namespace spillway
