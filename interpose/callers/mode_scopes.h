// Each thread's stack of mode scopes. A mode scope lasts from
// `spillway_push_mode` to the matching `spillway_pop_mode`. The innermost scope sets the lifetime
// mode of the thread's requests.
#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "pools/core/options.h"

namespace spillway {

/// This class depends on no other state of the library, so a scope can be opened before the first
/// CUDA call.
class ModeScopes {
 public:
  /// How many nested scopes are recorded. Deeper scopes are still counted, so that pushes and pops
  /// match, but they keep the mode of the deepest recorded scope.
  static constexpr size_t deepest = 1024;

  bool any() const noexcept { return depth_ > 0; }

  /// Returns the mode of the innermost scope, or nothing if no open scope sets a mode.
  std::optional<Mode> mode() const noexcept {
    const size_t recorded = std::min(depth_, deepest);
    const unsigned code = recorded > 0 ? codes_[(recorded - 1) / 4] >> shift(recorded - 1) & 3U : 0;
    return code != 0 ? std::optional(static_cast<Mode>(code - 1)) : std::nullopt;
  }

  /// Opens a scope. If `wanted` is empty, the scope inherits the current mode. Returns false if the
  /// scope is too deep for its mode to be recorded, in which case it must still be closed.
  bool open(std::optional<Mode> wanted) noexcept {
    if (!wanted) wanted = mode();
    const size_t at = depth_++;
    if (at >= deepest) return false;
    const unsigned code = wanted ? static_cast<unsigned>(*wanted) + 1 : 0;
    codes_[at / 4] = (codes_[at / 4] & ~(3U << shift(at))) | code << shift(at);
    return true;
  }

  /// Opens a resident scope: nothing spills in it or in the scopes nested inside it. The lifetime
  /// mode stays as it is.
  void open_resident() noexcept {
    open(std::nullopt);
    if (is_resident()) return;
    resident_depth_ = depth_;
    ++resident_threads_;
  }

  bool is_resident() const noexcept { return resident_depth_ > 0; }

  /// Returns whether any thread of the process is inside a resident scope.
  static bool any_resident() noexcept { return resident_threads_ > 0; }

  /// Makes every thread behave as if it were inside a resident scope, for the pytest plugin.
  static void set_all_resident(bool are_resident) noexcept { are_all_resident_ = are_resident; }
  static bool are_all_resident() noexcept { return are_all_resident_; }

  /// Closes the innermost scope. Returns false if none is open.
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
  static inline std::atomic<bool> are_all_resident_{false};
  size_t depth_ = 0;

  /// The depth of the outermost resident scope, or 0 if there is none.
  size_t resident_depth_ = 0;

  /// Two bits for each scope: 0 for no mode, or else the `Mode` plus 1. They are packed because
  /// static thread-local storage is scarce.
  std::array<std::uint8_t, deepest / 4> codes_{};
};

inline constinit thread_local ModeScopes mode_scopes;

}  // namespace spillway
