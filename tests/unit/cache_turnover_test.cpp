// When PyTorch is told to empty its cache.
#include "pools/policy/cache_turnover.h"

#include <boost/test/unit_test.hpp>

using namespace spillway;
using namespace std::chrono_literals;

namespace {

/// A job on a device of 1 GiB, whose steps have ten launches.
struct Job {
  /// Runs a step that rises from 100 MiB to `peak` and falls back. Returns how many bytes were live
  /// when the cache was emptied, or 0 if it wasn't.
  size_t step(size_t peak, std::chrono::milliseconds length) {
    size_t emptied_at = 0;
    for (size_t launch = 1; launch <= 10; ++launch) {
      const size_t live = 100 * MiB + (peak - 100 * MiB) * std::min(launch, 10 - launch) / 5;
      launch <= 5 ? turnover.tensor_allocated(1, live) : turnover.tensor_freed(1, live);
      if (turnover.is_due()) {
        emptied_at = live;
        turnover.emptied();
        has_spilled &= !does_emptying_help;
      }
      has_spilled |= live > GiB;
      time.now += length / 10;
      ++time.launches;
      turnover.review(time, {has_spilled, GiB}, live);
    }
    return emptied_at;
  }

  int steps_until_emptied(std::chrono::milliseconds length) {
    int steps = 1;
    while (steps < 1000 && step(500 * MiB, length) == 0) ++steps;
    return steps;
  }

  JobTime time{.step = 10};
  CacheTurnover turnover{GiB, time, 100 * MiB};
  bool has_spilled = true;
  bool does_emptying_help = true;
};

}  // namespace

BOOST_AUTO_TEST_SUITE(cache_turnover)

BOOST_AUTO_TEST_CASE(it_is_due_once_enough_plain_pieces_are_idle) {
  CacheTurnover turnover(GiB, {}, 0);
  for (const Address base : {GiB, 2 * GiB}) {
    turnover.add_plain_piece(base, 10 * MiB);
    for (const Address offset : {0, 512}) turnover.tensor_allocated(base + offset, 0);
  }
  for (const Address tensor : {GiB, GiB + 512, 2 * GiB}) turnover.tensor_freed(tensor, 0);
  BOOST_TEST(!turnover.is_due());
  turnover.tensor_freed(2 * GiB + 512, 0);
  BOOST_TEST(turnover.is_due());
  turnover.remove_pieces(GiB, 2 * GiB);
  BOOST_TEST(!turnover.is_due());
}

BOOST_AUTO_TEST_CASE(pieces_that_pytorch_keeps_are_not_asked_for_again) {
  CacheTurnover turnover(GiB, {}, 0);
  turnover.add_plain_piece(GiB, 100 * MiB);
  BOOST_TEST(turnover.is_due());
  turnover.emptied();
  turnover.tensor_allocated(GiB, 0);
  turnover.tensor_freed(GiB, 0);
  BOOST_TEST(!turnover.is_due());
}

BOOST_AUTO_TEST_CASE(a_job_that_outgrows_the_device_in_each_step_keeps_its_cache) {
  for (const auto length : {50ms, 1000ms, 60'000ms}) {
    Job job;
    for (int count = 0; count < 100; ++count) BOOST_TEST(job.step(1200 * MiB, length) == 0U);
  }
}

BOOST_AUTO_TEST_CASE(each_spike_is_followed_by_one_emptying_at_the_low_point) {
  for (const auto length : {1000ms, 60'000ms}) {
    Job job;
    for (int spike = 0; spike < 8; ++spike) {
      job.step(3 * GiB, length);
      std::vector<size_t> emptied_at(20);
      for (size_t& each : emptied_at) each = job.step(500 * MiB, length);
      BOOST_TEST(emptied_at[0] + emptied_at[1] + emptied_at[2] == 100 * MiB);
      BOOST_TEST(std::ranges::count(emptied_at, 0) == 19);
    }
  }
}

BOOST_AUTO_TEST_CASE(it_backs_off_while_emptying_leaves_memory_on_the_host) {
  Job job;
  job.does_emptying_help = false;
  for (int count = 0; count < 6; ++count) job.steps_until_emptied(1s);
  BOOST_TEST(job.steps_until_emptied(1s) >= 64);
}

BOOST_AUTO_TEST_SUITE_END()
