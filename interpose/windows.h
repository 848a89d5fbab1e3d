// The calling thread's windows, in each of which its requests have one mode.
#pragma once

#include <array>
#include <optional>

#include "pools/core/options.h"

namespace spillway {

/// They need nothing else of the library's, so one can open before the first CUDA call.
class Windows {
 public:
  /// Those beyond this still nest, and keep the mode of the last that was recorded.
  static constexpr size_t deepest = 1024;

  bool any() const noexcept { return depth_ > 0; }

  std::optional<Mode> mode() const noexcept {
    const size_t recorded = std::min(depth_, deepest);
    const unsigned code = recorded > 0 ? codes_[(recorded - 1) / 4] >> shift(recorded - 1) & 3U : 0;
    return code != 0 ? std::optional(static_cast<Mode>(code - 1)) : std::nullopt;
  }

  /// With no mode, the window changes nothing. False if it is too deep to be recorded.
  bool open(std::optional<Mode> wanted) noexcept {
    if (!wanted) wanted = mode();
    const size_t at = depth_++;
    if (at >= deepest) return false;
    const unsigned code = wanted ? static_cast<unsigned>(*wanted) + 1 : 0;
    codes_[at / 4] = (codes_[at / 4] & ~(3U << shift(at))) | code << shift(at);
    return true;
  }

  /// False if none is open.
  bool close() noexcept {
    if (depth_ == 0) return false;
    --depth_;
    return true;
  }

 private:
  static constexpr unsigned shift(size_t level) { return level % 4 * 2; }

  size_t depth_ = 0;
  std::array<std::uint8_t, deepest / 4> codes_{};  ///< Two bits each: thread-local room is scarce.
};

inline constinit thread_local Windows windows;

}  // namespace spillway
