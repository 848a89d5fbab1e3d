// Libraries whose requests are treated in their own way, and how to tell that one is calling.
#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <vector>

#include "interpose/settings.h"
#include "pools/request.h"
#include "report/modules.h"

namespace spillway {

enum class Caller : std::uint8_t { other, pytorch, cupy, communication };

/// The names of those that serve the program from a cache of their own.
std::set<std::string> frameworks_among(const std::vector<std::string>& modules);

class Callers {
 public:
  explicit Callers(RefuseFirst refuse_first);

  /// Whether a library with a cache of its own was loaded at the last `identify`. Every request
  /// then needs its terms.
  bool any_has_a_cache() const noexcept { return any_has_a_cache_.load(std::memory_order_relaxed); }

  /// The innermost known library on this thread's stack. Walks it only if one is loaded.
  Caller identify();

  /// `note` must follow a request that may be refused first, so that its retry can be known.
  Terms terms_for(int device, size_t bytes);
  static void note(const Outcome& outcome, int device, size_t bytes) noexcept;

  /// Held across a fork, for the sake of `Modules`.
  std::mutex& walking() noexcept { return mutex_; }

 private:
  struct Code {
    Address start = 0;
    size_t size = 0;
    Caller caller{};
  };

  void find_modules();

  /// How often the caller empties a cache and asks again.
  unsigned retries_of(Caller caller) const noexcept;

  RefuseFirst refuse_first_;
  bool pytorch_has_a_cache_;
  std::atomic<bool> any_has_a_cache_{false};

  std::mutex mutex_;
  Modules modules_;
  bool is_up_to_date_ = false;
  std::vector<Code> known_code_;
};

}  // namespace spillway
