// Chooses the call sites that a report lists in `stack_history`, and measures their growth. A call
// site is one distinct call stack from which the program allocates.
#pragma once

#include "pools/stats/usage.h"
#include "report/stacks/call_sites.h"

namespace spillway {

/// Returns how much a site has grown over the last half of the run, as evidence of a leak. The run
/// is cut into eighths, and the site's lowest bytes in each are compared, so that temporaries don't
/// count. Returns 0 if that low ever fell, or if fewer than eight periods have ended.
size_t bytes_grown(const SiteUsage& site, std::span<const Period> periods) noexcept;

/// If there are more than `most` sites, keeps the first `most - 1` and sums the others into one
/// `CallSites::other_sites` entry, so that the list still adds up to the total.
void fold_the_rest(std::vector<SiteUsage>& sites, size_t most);

/// Returns the sites that have held or gained the most bytes, followed by one entry that sums any
/// others.
///
/// Sites that differ only in their NVTX ranges are merged first. Otherwise a range for each step of
/// a loop would split one stack into many small sites.
std::vector<SiteUsage> heaviest_stacks(std::span<const SiteUsage> sites,
                                       std::span<const Period> periods, CallSites& stacks);

}  // namespace spillway
