// Judges growth by the program's code, whichever NVTX range that ran in.
#pragma once

#include "pools/stats/growth.h"
#include "report/stacks/call_sites.h"

namespace spillway {

/// A range for each step of a loop splits one leaking stack into many sites, so those are merged.
inline Growth growth_of(std::span<const SiteUsage> sites, std::span<const Sample> timeline,
                        CallSites& stacks) {
  std::map<std::vector<const Frame*>, size_t> place_of;
  std::vector<SiteUsage> merged;
  for (const SiteUsage& site : sites) {
    const Stack stack = site.site != no_site ? stacks.stack_of(site.site) : Stack();
    const auto code_end = std::ranges::find(stack, Frame::Kind::range, &Frame::kind);
    const auto [entry, is_new] = place_of.try_emplace({stack.begin(), code_end}, merged.size());
    if (is_new) merged.push_back({.site = site.site});
    merged[entry->second] += site;
  }
  return judge_growth(merged, timeline);
}

}  // namespace spillway
