// Follows the requests that were refused so that their caller would empty its cache. Some callers
// never ask again, and their user has to be told why a request failed that could have spilled.
#pragma once

#include <atomic>
#include <utility>

#include "pools/core/options.h"
#include "report/base/log.h"
#include "report/base/text.h"

namespace spillway {

class FirstRefusals {
 public:
  /// How often in a row this thread has just been refused this very request. Any other request
  /// shows that the caller has given up on the last one.
  ///
  /// A wrapper below the caller may repeat a request by itself, before the caller has heard of the
  /// refusal. The caller's own retry comes from another place in its code, so a repeat with the
  /// same `site_above_wrapper` doesn't count, unless the wrapper never seems to give up.
  unsigned times_refused(int device, size_t bytes, std::uint64_t site_above_wrapper) noexcept {
    constexpr unsigned most_repeats = 16;
    if (last_.device != device || last_.bytes != bytes) note_that_this_thread_gave_up();
    const bool is_repeat = std::exchange(last_site_, site_above_wrapper) == site_above_wrapper &&
                           site_above_wrapper != 0 && last_.times > 0;
    repeats_ = is_repeat ? repeats_ + 1 : 0;
    if (is_repeat && repeats_ <= most_repeats && --last_.times == 0) --unanswered_;
    return last_.times;
  }

  /// For each request that `times_refused` was asked about.
  void note(int device, size_t bytes, bool was_refused_first) noexcept {
    if (last_.times > 0) --unanswered_;
    last_ = {device, bytes, was_refused_first ? last_.times + 1 : 0};
    if (!was_refused_first) return;
    latest_device_ = device;
    latest_bytes_ = bytes;
    ++unanswered_;
  }

  /// PyTorch serves one request with a run of `cuMemCreate`s, and maps them all at the end. Its
  /// retry is a new run, whose first handles may fit where the later ones don't.
  void note_handle(int device, size_t bytes, const Outcome& outcome) noexcept {
    is_in_retried_run_ = outcome.status == Status::ok && (is_in_retried_run_ || last_.times > 0);
    note(device, bytes, outcome.refused_first);
  }
  static void note_end_of_run() noexcept { is_in_retried_run_ = false; }
  static bool is_in_retried_run() noexcept { return is_in_retried_run_; }

  bool is_this_thread_expected_to_retry() const noexcept { return last_.times > 0; }

  void note_that_this_thread_gave_up() noexcept {
    if (last_.times > 0) explain(last_.device, last_.bytes);
    note(0, 0, false);
  }

  /// For the end of the process.
  void explain_unanswered() noexcept {
    if (unanswered_ > 0) explain(latest_device_, latest_bytes_);
  }

 private:
  struct Refused {
    int device;
    size_t bytes;
    unsigned times;
  };

  /// A size is short enough to need no allocation.
  static void explain(int device, size_t bytes) noexcept {
    WARN_ONCE(
        "device %d was full, so a request for %s was refused to make its caller empty its cache, "
        "but the caller didn't ask again, as in torch.cuda.use_mem_pool or CuPy with no pool; "
        "SPILLWAY_REFUSE_FIRST=off lets such a request spill",
        device, readable_size(bytes).c_str());
  }

  static inline thread_local Refused last_{};
  static inline thread_local std::uint64_t last_site_ = 0;
  static inline thread_local unsigned repeats_ = 0;
  static inline thread_local bool is_in_retried_run_ = false;
  std::atomic<int> unanswered_{0};
  std::atomic<int> latest_device_{0};
  std::atomic<size_t> latest_bytes_{0};
};

}  // namespace spillway
