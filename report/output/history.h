// Chooses the call sites whose histories a report lists.
#pragma once

#include "pools/stats/usage.h"
#include "report/stacks/call_sites.h"

namespace spillway {

/// What a site has gained over the last half of the run, going by the least that it held in each
/// eighth. It is 0 if the site also lost some on the way.
size_t bytes_grown(const SiteUsage& site, std::span<const Period> periods) noexcept;

/// Keeps the first `most - 1` sites and sums the rest in one, so that all still add up.
void fold_the_rest(std::vector<SiteUsage>& sites, size_t most);

/// The stacks that have held or gained the most, and then one entry for all the others.
///
/// An NVTX range for each step of a loop splits one stack into many sites, so sites with the same
/// code are merged.
std::vector<SiteUsage> heaviest_stacks(std::span<const SiteUsage> sites,
                                       std::span<const Period> periods, CallSites& stacks);

}  // namespace spillway
