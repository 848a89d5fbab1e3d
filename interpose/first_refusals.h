// Follows the requests that were refused so that their caller would empty its cache. Some callers
// never ask again, and their user has to be told why a request failed that could have spilled.
#pragma once

#include <atomic>

#include "pools/core/options.h"
#include "report/base/log.h"

namespace spillway {

class FirstRefusals {
 public:
  /// How often in a row this thread has just been refused this very request. Any other request
  /// shows that the caller has given up on the last one.
  unsigned times_refused(int device, size_t bytes) noexcept;

  /// For each request that `times_refused` was asked about.
  void note(int device, size_t bytes, bool was_refused_first) noexcept;

  bool is_this_thread_expected_to_retry() const noexcept { return last_.times > 0; }
  void note_that_this_thread_gave_up() noexcept;

  /// For the end of the process.
  void explain_unanswered() noexcept;

 private:
  struct Refused {
    int device;
    size_t bytes;
    unsigned times;
  };

  void explain(int device, size_t bytes) noexcept;

  static inline thread_local Refused last_{};
  std::atomic<int> unanswered_{0};
  std::atomic<int> latest_device_{0};
  std::atomic<size_t> latest_bytes_{0};
  Once once_;
};

}  // namespace spillway
