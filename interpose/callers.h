// Libraries whose requests are treated in their own way, and how to tell that one is calling.
#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <vector>

#include "interpose/first_refusals.h"
#include "interpose/settings/settings.h"
#include "pools/request.h"
#include "report/modules.h"

namespace spillway {

enum class Caller : std::uint8_t { other, pytorch, cupy, cupy_dlpack, nccl, communication };

/// The names of those that serve the program from a cache of their own.
std::set<std::string> frameworks_among(const std::vector<std::string>& modules);

class Callers {
 public:
  /// What the libraries on a stack mean for a request.
  struct Identity {
    Caller caller = Caller::other;  ///< The innermost one that is known.
    std::optional<Mode> mode;       ///< By the innermost rule that has one.
    bool resident = false;
  };

  explicit Callers(const Settings& settings);

  /// Whether a request needs its terms even if cached memory could serve it: for the settings, or
  /// as a library with a cache of its own was loaded at the last `identify`.
  bool always_matter() const noexcept { return always_matter_.load(std::memory_order_relaxed); }

  /// Walks this thread's stack only if a library that is known, or has a rule, is loaded.
  Identity identify();

  std::vector<std::string> unmatched_patterns() const;

  /// If the terms allow a first refusal, `FirstRefusals::note` must follow.
  Terms terms_for(int device, size_t bytes);
  FirstRefusals& first_refusals() noexcept { return first_refusals_; }

  /// PyTorch asks how much is free for its error message, and so once it has given up.
  void note_free_memory_query();
  void note_export() noexcept { has_exported_ = true; }

  /// Held across a fork, for the sake of `Modules`.
  std::mutex& walking() noexcept { return mutex_; }

 private:
  struct Code {
    Address start = 0;
    size_t size = 0;
    Identity identity;
  };

  void find_modules();
  Identity identity_of(const Module& module);
  bool settings_name_callers() const noexcept;

  /// How often the caller empties a cache and asks again.
  unsigned retries_of(Caller caller) const noexcept;

  const Settings& settings_;
  std::vector<std::atomic<bool>> matched_;  ///< For each rule.
  bool pytorch_has_a_cache_;
  std::atomic<bool> always_matter_;
  std::atomic<bool> has_exported_{false};
  FirstRefusals first_refusals_;

  std::mutex mutex_;
  Modules modules_;
  bool is_up_to_date_ = false;
  std::vector<Code> known_code_;
  Code program_;
  bool any_is_built_in_ = false;
};

}  // namespace spillway
