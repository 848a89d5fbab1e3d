// Walks this thread's stack. Each walk fills `frames` with return addresses, innermost first, and
// gives the part that it filled.
#pragma once

#include <span>
#include <string>

#include "pools/sizes.h"

namespace spillway {

/// By the compiler's unwinder, as `backtrace` does. That is linked in, so nothing has to be loaded.
/// It ends early at a frame within the `size` bytes from `last`.
std::span<Address> walk_with_libgcc(std::span<Address> frames, Address last = 0,
                                    size_t size = 0) noexcept;

/// Many times faster, as it remembers the shape of each frame by its address.
class Libunwind {
 public:
  /// False, and why, if it can't be loaded.
  bool open(std::string& why_not);

  std::span<Address> walk(std::span<Address> frames) const noexcept {
    const int depth =
        backtrace_(reinterpret_cast<void**>(frames.data()), static_cast<int>(frames.size()));
    return frames.first(static_cast<size_t>(std::max(depth, 0)));
  }

 private:
  int (*backtrace_)(void** frames, int most) = nullptr;
};

}  // namespace spillway
