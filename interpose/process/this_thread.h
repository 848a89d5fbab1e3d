// What the calling thread remembers, so that a warm request finds its context without a lock.
#pragma once

#include <array>

#include "interpose/process/library.h"

namespace spillway {

/// Where a thread's requests in one context go, and whom they count for.
struct ThreadContext {
  CUcontext handle = nullptr;
  Context* context = nullptr;
  Account* account = nullptr;
};

class ThisThread {
 public:
  /// This thread's current context. Null if there is none, and the driver should answer.
  const ThreadContext* current() {
    CUcontext handle = nullptr;
    if (driver().cuCtxGetCurrent(&handle) != CUDA_SUCCESS || handle == nullptr) return nullptr;
    catch_up();
    for (const ThreadContext& known : contexts_) {
      if (known.handle == handle) return &known;
    }
    return learn_context(handle);
  }

  /// If a context is ending, waits until its handle and addresses are forgotten.
  void catch_up() {
    if (epoch_ != Registry::epoch.load(std::memory_order_acquire)) [[unlikely]] {
      forget_contexts();
    }
  }

  /// What this thread's requests on a device count for.
  Account& account_on(Device& device);

  /// The id of this thread's streams in reports. 0 if it has none.
  std::uint64_t account_id() const noexcept { return account_id_; }

 private:
  const ThreadContext* learn_context(CUcontext handle);
  Account& open_account(Device& device);
  void forget_contexts();
  static void at_thread_exit(void* self) noexcept;

  std::uint64_t epoch_ = 0;
  std::uint64_t account_id_ = 0;
  size_t contexts_learnt_ = 0;
  std::array<ThreadContext, 8> contexts_{};
};

/// It has no destructor, so that it still works for the destructors of other thread-locals.
inline constinit thread_local ThisThread this_thread;

}  // namespace spillway
