// The evidence that a ledger keeps of each site, and NVTX's ranges.
#include "report/output/history.h"

#include <boost/test/unit_test.hpp>
#include <map>
#include <numeric>
#include <random>

#include "pools/base/scope_exit.h"
#include "pools/stats/ledger.h"
#include "report/stacks/ranges.h"

using namespace spillway;

namespace {

struct Job {
  Address keep(SiteId site, size_t bytes) {
    ledger.add(last += 512, bytes, site);
    return last;
  }

  SiteUsage account_of(SiteId site) {
    const std::vector<SiteUsage> sites = ledger.describe().sites;
    return *std::ranges::find(sites, site, &SiteUsage::site);
  }

  Ledger ledger;
  Address last = 0;
};

}  // namespace

BOOST_AUTO_TEST_SUITE(history)

BOOST_AUTO_TEST_CASE(each_period_has_the_lows_and_the_fullest_moment_of_its_stretch) {
  constexpr SiteId sites = 6;
  struct Moment {
    std::uint64_t allocations;
    bool is_allocation;
    std::array<size_t, sites> bytes;
  };
  std::mt19937 random(3);
  Job job;
  std::vector<Address> live;
  std::vector<Moment> moments{{}};
  for (int turn = 0; turn < 3000; ++turn) {
    Moment now = moments.back();
    now.is_allocation = live.empty() || random() % 100 < 52;
    if (now.is_allocation) {
      const auto site = static_cast<SiteId>(random() % sites);
      const size_t bytes = 1 + random() % 1000;
      live.push_back(job.keep(site, bytes));
      now.bytes[site] += bytes;
      ++now.allocations;
    } else {
      std::swap(live[random() % live.size()], live.back());
      const auto [site, bytes, number] = job.ledger.remove(live.back());
      now.bytes[site] -= bytes;
      live.pop_back();
    }
    moments.push_back(now);
  }

  const LedgerUsage usage = job.ledger.describe();
  BOOST_REQUIRE(usage.periods.size() > most_periods / 2 && usage.sites.size() == sites);
  auto start = moments.begin();
  for (size_t at = 0; at + 1 < usage.periods.size(); ++at) {
    const auto end =
        std::ranges::find(moments, usage.periods[at].allocations, &Moment::allocations);
    const auto total = [](const Moment& moment) {
      return std::accumulate(moment.bytes.begin(), moment.bytes.end(), size_t{0});
    };
    const std::span stretch(start, end + 1);
    size_t at_peak = 0;
    for (const SiteUsage& site : usage.sites) {
      const auto its_bytes = [&](const Moment& moment) { return moment.bytes[site.site]; };
      BOOST_TEST(site.periods[at].bytes_low == its_bytes(std::ranges::min(stretch, {}, its_bytes)));
      at_peak += site.periods[at].bytes_at_peak;
    }
    BOOST_TEST(at_peak == total(std::ranges::max(stretch, {}, total)));
    start = end;
  }
}

BOOST_AUTO_TEST_CASE(
    a_buffer_that_is_replaced_by_ever_larger_ones_climbs_and_a_temporary_does_not) {
  Job job;
  Address gathered = job.keep(1, MiB);
  for (size_t batch = 2; batch <= 20; ++batch) {
    const Address temporary = job.keep(2, MiB);
    job.ledger.remove(std::exchange(gathered, job.keep(1, batch * MiB)));
    job.ledger.remove(temporary);
  }
  const NearPeak pile = job.account_of(1).near_peak;
  BOOST_TEST((pile.bytes == 39 * MiB && pile.blocks == 2 && pile.rises == 20));
  BOOST_TEST(pile.climb_length == 39U);
  const NearPeak temporary = job.account_of(2).near_peak;
  BOOST_TEST((temporary.rises == 1 && temporary.repeat_length == 4));
}

BOOST_AUTO_TEST_CASE(a_later_step_that_is_a_little_smaller_gives_the_evidence_but_not_the_peak) {
  Job job;
  job.ledger.remove(job.keep(1, 1000));
  job.ledger.remove(job.keep(2, 995));
  job.ledger.remove(job.keep(3, 900));
  BOOST_TEST((job.account_of(1).bytes_at_peak == 1000 && job.account_of(1).near_peak.bytes == 0));
  BOOST_TEST((job.account_of(2).bytes_at_peak == 0 && job.account_of(2).near_peak.bytes == 995));
  BOOST_TEST(job.account_of(3).near_peak.bytes == 0U);
}

BOOST_AUTO_TEST_CASE(what_an_interpreter_frees_at_its_end_was_kept) {
  Job job;
  const Address freed = job.keep(1, 100);
  const Address kept = job.keep(1, 20);
  job.ledger.remove(freed);
  const ScopeExit restore([] { SiteStats::is_interpreter_running = nullptr; });
  SiteStats::is_interpreter_running = [] { return 0; };
  job.ledger.remove(kept);
  BOOST_TEST((job.account_of(1).bytes_kept == 20 && job.account_of(1).bytes_in_use.now == 0));
}

BOOST_AUTO_TEST_CASE(only_a_site_whose_least_never_falls_has_grown) {
  Job job;
  for (int step = 0; step < 1024; ++step) {
    job.keep(1, MiB);
    job.ledger.remove(job.keep(2, static_cast<size_t>(step) * MiB));
  }
  const LedgerUsage usage = job.ledger.describe();
  BOOST_TEST(bytes_grown(job.account_of(1), usage.periods) == 512 * MiB);
  BOOST_TEST(bytes_grown(job.account_of(2), usage.periods) == 0U);
}

BOOST_AUTO_TEST_CASE(a_ledger_agrees_with_a_map) {
  std::mt19937 random(5);
  Ledger ledger;
  std::map<Address, size_t> model;
  for (int turn = 0; turn < 50'000; ++turn) {
    const Address address = 1 + random() % 3000 * 4099;
    if (random() % 2 == 0) {
      ledger.add(address, model[address] = 1 + random() % 999, no_site);
    } else {
      ledger.remove(address);
      model.erase(address);
    }
  }
  std::map<Address, size_t> listed;
  size_t sum = 0;
  ledger.for_each([&](Address address, size_t bytes) { sum += listed[address] = bytes; });
  BOOST_TEST((listed == model));
  BOOST_TEST(ledger.describe().bytes_in_use.now == sum);
}

BOOST_AUTO_TEST_CASE(ranges_stay_balanced_beyond_their_limits_and_across_domains) {
  Ranges& ranges = Ranges::of_process();
  const auto name = [] { return Ranges::current()->frame.symbol; };
  ranges.push(nullptr, "outer");
  for (int depth = 0; depth < 100; ++depth) ranges.push(nullptr, "deep");
  BOOST_TEST(Ranges::current()->depth == Ranges::greatest_depth);
  for (int depth = 0; depth < 100; ++depth) ranges.pop(nullptr);
  for (size_t step = 0; step < 100; ++step) {
    const std::string given = "step " + std::to_string(step);
    ranges.push(nullptr, given);
    BOOST_TEST(name() == (step < Ranges::most_variants ? given : "step #"));
    ranges.pop(nullptr);
  }
  ranges.push(&ranges, "of a library");
  ranges.pop(nullptr);
  BOOST_TEST((name() == "of a library" && Ranges::current()->outer == nullptr));
  ranges.pop(&ranges);
  ranges.pop(nullptr);  // One too many.
  BOOST_TEST(Ranges::current() == nullptr);
}

BOOST_AUTO_TEST_SUITE_END()
