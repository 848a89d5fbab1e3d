#include "report/output/history.h"

namespace spillway {

size_t bytes_grown(const SiteUsage& site, std::span<const Period> periods) noexcept {
  constexpr size_t eighths = 8;
  // Leave out the last period, which is still open and may include the frees at the program's end.
  const size_t ended = saturating_sub(periods.size(), 1);
  if (ended < eighths) return 0;
  std::array<size_t, 5> lows{};
  for (size_t part = 0; part < lows.size(); ++part) {
    const size_t eighth = eighths - lows.size() + part;
    lows[part] = unlimited;
    for (size_t at = eighth * ended / eighths; at < (eighth + 1) * ended / eighths; ++at) {
      lows[part] = std::min(lows[part], site.periods[at].bytes_low);
    }
  }
  return std::ranges::is_sorted(lows) ? lows.back() - lows.front() : 0;
}

void fold_the_rest(std::vector<SiteUsage>& sites, size_t most) {
  if (sites.size() <= most) return;
  SiteUsage& others = sites[most - 1];
  others.site = CallSites::other_sites;
  for (const SiteUsage& site : std::span(sites).subspan(most)) others += site;
  sites.resize(most);
}

std::vector<SiteUsage> heaviest_stacks(std::span<const SiteUsage> sites,
                                       std::span<const Period> periods, CallSites& stacks) {
  constexpr size_t most_by_size = 48;
  constexpr size_t most = 64;
  std::map<std::vector<const Frame*>, size_t> index_of_stack;
  std::vector<SiteUsage> merged;
  for (const SiteUsage& site : sites) {
    const Stack stack = stacks.stack_of(site.site);
    const auto code_end = std::ranges::find(stack, Frame::Kind::range, &Frame::kind);
    const auto [entry, is_new] =
        index_of_stack.try_emplace({stack.begin(), code_end}, merged.size());
    if (is_new) merged.push_back({.site = site.site});
    merged[entry->second] += site;
  }

  const auto size = [&](const SiteUsage& site) {
    size_t bytes = std::max(site.near_peak.bytes, site.bytes_kept);
    for (size_t at = 0; at < periods.size(); ++at) {
      bytes = std::max(bytes, site.periods[at].bytes_at_peak);
    }
    return site.site != CallSites::other_sites ? bytes : 0;
  };
  std::ranges::sort(merged, std::greater(), size);
  // A leak may be small next to a model's many large sites. So the first `most_by_size` places go
  // to the largest sites, and the remaining places to the sites that have grown most.
  if (merged.size() > most) {
    std::ranges::stable_sort(std::span(merged).subspan(most_by_size), std::greater(),
                             [&](const SiteUsage& site) { return bytes_grown(site, periods); });
  }
  const auto holds = [&](const SiteUsage& site) { return size(site) > 0; };
  const auto empty_sites = std::ranges::stable_partition(merged, holds);
  fold_the_rest(merged, std::min(most, merged.size() - empty_sites.size() + 1));
  return merged;
}

}  // namespace spillway
