// Tracks "first refusals". When the device is full, Spillway fails a request from a framework such
// as PyTorch before it spills, because the framework then empties its own cache and retries, which
// often avoids the spill.
//
// This class recognises the retry, which may spill. It also notices a caller that never retries,
// because its user has to be told why a request failed that could have spilled.
#pragma once

#include <atomic>
#include <utility>

#include "pools/core/options.h"
#include "report/base/log.h"
#include "report/base/text.h"

namespace spillway {

class FirstRefusals {
 public:
  /// Returns how many times in a row this thread has just been refused a request for the same
  /// device and size. A different request means that the caller has given up on the previous one.
  ///
  /// A wrapper between the caller and the driver may repeat a request by itself, before the caller
  /// has seen the error and emptied its cache. The caller's own retry comes from a different place
  /// in its code. So a repeat with the same nonzero `site_above_wrapper` doesn't count as a retry,
  /// except after `most_repeats` of them, in case the wrapper never gives up.
  unsigned times_refused(int device, size_t bytes, std::uint64_t site_above_wrapper) noexcept {
    constexpr unsigned most_repeats = 16;
    if (last_.device != device || last_.bytes != bytes) note_that_this_thread_gave_up();
    const bool is_repeat = std::exchange(last_site_, site_above_wrapper) == site_above_wrapper &&
                           site_above_wrapper != 0 && last_.times > 0;
    repeats_ = is_repeat ? repeats_ + 1 : 0;
    if (is_repeat && repeats_ <= most_repeats && --last_.times == 0) --unanswered_;
    return last_.times;
  }

  /// Records the outcome of a request. Call this for every request that was passed to
  /// `times_refused`.
  void note(int device, size_t bytes, bool was_refused_first) noexcept {
    if (last_.times > 0) --unanswered_;
    last_ = {device, bytes, was_refused_first ? last_.times + 1 : 0};
    if (!was_refused_first) return;
    latest_device_ = device;
    latest_bytes_ = bytes;
    ++unanswered_;
  }

  /// Like `note`, for `cuMemCreate`. With expandable segments, PyTorch serves one tensor with a
  /// "run" of `cuMemCreate` calls, and maps all the handles at the end. Its retry is a new run, in
  /// which the first handles may fit although later ones don't. So every handle of that run counts
  /// as part of the retry, until `cuMemMap` calls `note_end_of_run`.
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

  /// Called at the end of the process. Warns if any thread's refused request was never retried.
  void explain_unanswered() noexcept {
    if (unanswered_ > 0) explain(latest_device_, latest_bytes_);
  }

 private:
  struct Refused {
    int device;
    size_t bytes;
    unsigned times;
  };

  /// This can't throw: the text of a size fits in `std::string`'s inline buffer, so nothing is
  /// allocated.
  static void explain(int device, size_t bytes) noexcept {
    WARN_ONCE(
        "device %d was full, so Spillway refused a request for %s, expecting the caller to empty "
        "its cache and retry, but the caller didn't ask again (this happens inside "
        "torch.cuda.use_mem_pool, and in CuPy with no memory pool); set SPILLWAY_REFUSE_FIRST=off "
        "to let such a request spill",
        device, readable_size(bytes).c_str());
  }

  static inline thread_local Refused last_{};
  static inline thread_local std::uint64_t last_site_ = 0;
  static inline thread_local unsigned repeats_ = 0;
  static inline thread_local bool is_in_retried_run_ = false;

  /// How many threads have been refused and have not yet retried.
  std::atomic<int> unanswered_{0};
  std::atomic<int> latest_device_{0};
  std::atomic<size_t> latest_bytes_{0};
};

}  // namespace spillway
