// Whether memory leaks, judged by how the least that each call site held has changed over the run.
// docs/leaks.md gives the rules.
#pragma once

#include <span>

#include "pools/stats/usage.h"

namespace spillway {

/// By how much the least that was live has risen, if it has done so steadily up to the present.
struct Rise {
  size_t leaked() const noexcept { return is_slow ? bytes : 0; }

  size_t bytes = 0;
  unsigned percent_kept = 0;  ///< Of the bytes allocated meanwhile.

  /// Loading data, or a first pass through a model's layers, makes a steady rise too. But that
  /// keeps much of what it allocates, and is soon over.
  bool is_slow = false;
};

Rise steady_rise(std::span<const Sample> timeline);

struct Growth {
  enum class Verdict : std::uint8_t {
    too_short,
    level,
    growing,  ///< Steadily, but as loading data or a first pass through a model does too.
    leak
  };

  Verdict verdict = Verdict::too_short;
  size_t bytes = 0;       ///< By which it has grown.
  SiteId site = no_site;  ///< The one that has grown most, if that is known.
};

/// What a site has gained over the last half of the run. 0 if it also lost some on the way.
size_t bytes_grown(const SiteUsage& site) noexcept;

/// `sites` has one entry for each stack. It is empty, or has only `no_site`, without stacks.
Growth judge_growth(std::span<const SiteUsage> sites, std::span<const Sample> timeline);

}  // namespace spillway
