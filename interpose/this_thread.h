// What the calling thread remembers, so that a warm request finds its context without a lock.
#pragma once

#include <array>

#include "interpose/library.h"

namespace spillway {

/// Where a thread's requests in one context go, and whom they count for.
struct Route {
  CUcontext handle = nullptr;
  Context* context = nullptr;
  StreamUsage* stream = nullptr;
};

class ThisThread {
 public:
  /// The route for the current context. Null if there is none, and the driver should answer.
  const Route* route() {
    CUcontext handle = nullptr;
    if (driver().cuCtxGetCurrent(&handle) != CUDA_SUCCESS || handle == nullptr) return nullptr;
    catch_up();
    for (const Route& known : routes_) {
      if (known.handle == handle) return &known;
    }
    return learn_route(handle);
  }

  /// If a context is ending, waits until its handle and addresses are forgotten.
  void catch_up() {
    if (epoch_ != Registry::epoch.load(std::memory_order_acquire)) [[unlikely]] {
      forget_routes();
    }
  }

  /// What this thread's requests on a device count for.
  StreamUsage& stream_on(Device& device);

  /// The id of this thread's streams in reports. 0 if it has none.
  std::uint64_t stream_id() const noexcept { return stream_id_; }

 private:
  const Route* learn_route(CUcontext handle);
  StreamUsage& open_stream(Device& device);
  void forget_routes();
  static void at_thread_exit(void* self) noexcept;

  std::uint64_t epoch_ = 0;
  std::uint64_t stream_id_ = 0;
  size_t routes_learnt_ = 0;
  std::array<Route, 8> routes_{};
};

/// It has no destructor, so that it still works for the destructors of other thread-locals.
inline constinit thread_local ThisThread this_thread;

}  // namespace spillway
