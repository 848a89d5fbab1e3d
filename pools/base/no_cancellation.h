// A scope guard that disables thread cancellation, so that Spillway adds no cancellation points to
// the program's threads.
#pragma once

#include <pthread.h>

namespace spillway {

/// `pthread_cancel` can't end the calling thread while this object exists. A cancellation request
/// stays pending, and takes effect at the program's own next cancellation point.
class NoCancellation {
 public:
  NoCancellation() noexcept { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &previous_state_); }
  NoCancellation(NoCancellation&&) = delete;
  ~NoCancellation() { pthread_setcancelstate(previous_state_, nullptr); }

 private:
  int previous_state_ = PTHREAD_CANCEL_ENABLE;
};

}  // namespace spillway
