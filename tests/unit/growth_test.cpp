#include "pools/stats/growth.h"

#include <boost/test/unit_test.hpp>
#include <map>
#include <random>

#include "pools/stats/ledger.h"
#include "report/stacks/ranges.h"

using namespace spillway;
using Verdict = Growth::Verdict;

namespace {

struct Job {
  Address keep(SiteId site, size_t bytes) {
    ledger.add(last += 512, bytes, site);
    return last;
  }

  /// A pass through a model: each layer's result is kept until the end of the step.
  void step(size_t bytes = 8 * MiB) {
    std::vector<Address> kept;
    for (SiteId layer = 10; layer < 30; ++layer) kept.push_back(keep(layer, bytes));
    for (const Address each : kept) ledger.remove(each);
  }

  Growth growth() {
    const LedgerUsage usage = ledger.describe();
    return judge_growth(usage.sites, usage.timeline);
  }

  Ledger ledger;
  Address last = 0;
};

}  // namespace

BOOST_AUTO_TEST_SUITE(growth)

BOOST_AUTO_TEST_CASE(a_block_that_is_kept_in_each_step_is_a_leak_from_twenty_steps_on) {
  Job job;
  job.keep(2, GiB);
  for (int step = 1; step <= 600; ++step) {
    job.step();
    job.keep(3, MiB);
    const Growth growth = job.growth();
    if (step >= 20) BOOST_TEST((growth.verdict == Verdict::leak && growth.site == 3), step);
  }
}

BOOST_AUTO_TEST_CASE(steps_of_random_sizes_are_never_a_leak_and_are_level_from_twenty_on) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    Job job;
    for (int step = 1; step <= 100; ++step) {
      job.step(MiB + random() % (64 * MiB));
      BOOST_TEST((job.growth().verdict != Verdict::leak), seed << ' ' << step);
      if (step >= 20) BOOST_TEST((job.growth().verdict == Verdict::level), seed << ' ' << step);
    }
  }
}

BOOST_AUTO_TEST_CASE(loading_a_model_is_no_leak) {
  Job job;
  for (int layer = 0; layer < 500; ++layer) job.keep(2, 16 * MiB);
  BOOST_TEST((job.growth().verdict == Verdict::growing));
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
