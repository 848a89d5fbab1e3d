// The sign that another program has exited, or has freed memory.
#pragma once

#include "pools/base/sizes.h"

namespace spillway {

/// Returns how far the driver's figure of `used` bytes has fallen between two readings, for no
/// reason that Spillway knows. It is 0 if Spillway's own `held` bytes or `leftovers` have changed.
///
/// Up to `demoted` bytes of a fall are Spillway's own doing. The memory that has taken their place
/// may still be on its way, or may never have been touched.
template <class Reading>
size_t unexplained_fall(const Reading& before, const Reading& now, size_t demoted) noexcept {
  if (before.held != now.held || before.leftovers != now.leftovers) return 0;
  return saturating_sub(before.used, now.used + demoted);
}

}  // namespace spillway
