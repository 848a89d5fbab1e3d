// The calling thread's windows, in each of which its requests have one mode.
#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "pools/core/options.h"

namespace spillway {

/// They need nothing else of the library's, so one can open before the first CUDA call.
class ModeScopes {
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

  /// Nothing spills in it, nor in the windows inside it. It keeps the mode.
  void open_resident() noexcept {
    open(std::nullopt);
    if (is_resident()) return;
    resident_depth_ = depth_;
    ++resident_threads_;
  }

  bool is_resident() const noexcept { return resident_depth_ > 0; }
  static bool any_resident() noexcept { return resident_threads_ > 0; }

  /// False if none is open.
  bool close() noexcept {
    if (depth_ == 0) return false;
    if (depth_-- == resident_depth_) {
      resident_depth_ = 0;
      --resident_threads_;
    }
    return true;
  }

 private:
  static constexpr unsigned shift(size_t level) { return level % 4 * 2; }

  static inline std::atomic<unsigned> resident_threads_{0};
  size_t depth_ = 0;
  size_t resident_depth_ = 0;                      ///< That of the outermost resident window, or 0.
  std::array<std::uint8_t, deepest / 4> codes_{};  ///< Two bits each: thread-local room is scarce.
};

inline constinit thread_local ModeScopes mode_scopes;

}  // namespace spillway
