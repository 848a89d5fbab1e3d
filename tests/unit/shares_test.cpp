// How jobs divide a device, and how they tell their own bytes from those of other programs.
#include "pools/residency/shares.h"

#include <boost/test/unit_test.hpp>
#include <random>

using namespace spillway;

namespace {

constexpr SharedRoom room{1000, 50};

ShareFigures busy(size_t held, size_t wanted, size_t fixed = 0) {
  return {.held = held, .fixed = fixed, .wanted = wanted, .is_busy = true};
}

ShareFigures idle(size_t held, size_t fixed = 0) { return {held, fixed, held}; }

size_t share(std::vector<ShareFigures> jobs, size_t own) { return share_of(jobs, own, room); }

}  // namespace

BOOST_AUTO_TEST_SUITE(shares)

BOOST_AUTO_TEST_CASE(nobody_holds_back_while_all_fits) {
  BOOST_TEST(share({idle(600), busy(0, 400)}, 0) == unlimited);
  BOOST_TEST(share({busy(600, 600), busy(0, 400)}, 0) == unlimited);
  BOOST_TEST(share({busy(900, 2000), idle(0)}, 0) == unlimited);
}

BOOST_AUTO_TEST_CASE(an_idle_job_yields_what_a_busy_one_lacks) {
  BOOST_TEST(share({idle(750), busy(250, 750)}, 0) == 200U);
  BOOST_TEST(share({idle(750, 300), busy(250, 750)}, 0) == 300U);
  BOOST_TEST(share({idle(100), idle(700), busy(200, 500)}, 0) == 100U);
  BOOST_TEST(share({idle(100), idle(700), busy(200, 500)}, 1) == 350U);
}

BOOST_AUTO_TEST_CASE(an_idle_job_brings_nothing_back_beside_a_busy_one) {
  const ShareFigures yielded{.held = 200, .wanted = 750};
  BOOST_TEST(share({yielded, busy(300, 300)}, 0) == 200U);
  BOOST_TEST(share({yielded, idle(300)}, 0) == unlimited);
}

BOOST_AUTO_TEST_CASE(busy_jobs_get_max_min_fair_shares) {
  BOOST_TEST(share({busy(750, 750), busy(250, 750)}, 0) == 475U);
  BOOST_TEST(share({busy(850, 900), busy(100, 150), busy(0, 600)}, 0) == 400U);
  BOOST_TEST(share({busy(400, 900), busy(0, 900), idle(550, 550)}, 0) == 200U);
}

BOOST_AUTO_TEST_CASE(jobs_that_have_taken_the_same_room_divide_it) {
  BOOST_TEST(share({busy(750, 750), busy(750, 750)}, 0) == 475U);
  BOOST_TEST(share({idle(750), busy(750, 750)}, 0) == 200U);
}

BOOST_AUTO_TEST_CASE(jobs_that_keep_to_their_shares_come_to_rest_within_the_device) {
  std::mt19937 random(30);
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<ShareFigures> jobs(2 + random() % 5);
    size_t free = room.total;
    for (ShareFigures& job : jobs) {
      job.wanted = random() % 1000;
      job.held = std::min<size_t>(job.wanted, random() % (free + 1));
      job.fixed = random() % 3 == 0 ? job.held / 2 : 0;
      job.is_busy = random() % 2 == 0;
      free -= job.held;
    }
    int rounds = 0;
    for (bool has_moved = true; std::exchange(has_moved, false) && rounds < 20; ++rounds) {
      for (size_t at = 0; at < jobs.size(); ++at) {
        ShareFigures& job = jobs[at];
        const size_t reachable = job.held + saturating_sub(free, room.headroom);
        const size_t held = std::min({job.wanted, share_of(jobs, at, room), reachable});
        BOOST_REQUIRE_GE(held, job.fixed);
        has_moved |= held != job.held;
        free += std::exchange(job.held, held) - held;
      }
    }
    BOOST_REQUIRE_LT(rounds, 20);
    // A busy job has all that it wants or its fair part, unless only the headroom is lacking.
    for (size_t at = 0; at < jobs.size(); ++at) {
      const size_t due = std::min(jobs[at].wanted, entitlement_of(jobs, at, room));
      if (jobs[at].is_busy) BOOST_REQUIRE_GE(jobs[at].held + room.headroom, due);
    }
  }
}

BOOST_AUTO_TEST_CASE(one_odd_reading_does_not_change_the_estimate) {
  UnsharedEstimate estimate;
  estimate.restart(100, {500, 400, 0, true});
  estimate.update({800, 400, 0, true}, 10);  // A neighbour has grown, and has yet to say so.
  estimate.update({800, 700, 0, true}, 10);
  BOOST_TEST(estimate.bytes() == 100U);
  estimate.update({900, 700, 0, true}, 10);
  estimate.update({900, 700, 0, true}, 10);
  BOOST_TEST(estimate.bytes() == 200U);
}

BOOST_AUTO_TEST_CASE(leftovers_are_no_stranger_and_hide_no_exit) {
  UnsharedEstimate estimate;
  estimate.restart(200, {600, 400, 0, true});
  for (int times = 0; times < 3; ++times) estimate.update({1000, 400, 400, false}, 10);
  BOOST_TEST(estimate.bytes() == 200U);
  estimate.update({850, 400, 400, true}, 10);
  BOOST_TEST(estimate.bytes() == 50U);
}

BOOST_AUTO_TEST_CASE(a_fall_that_the_jobs_own_demotions_explain_is_no_exit) {
  UnsharedEstimate estimate;
  estimate.restart(200, {600, 400, 0, true});
  estimate.update({.used = 550, .held = 400, .demoted = 50}, 10);
  BOOST_TEST(estimate.bytes() == 200U);
  estimate.update({.used = 400, .held = 400, .demoted = 50}, 10);
  BOOST_TEST(estimate.bytes() == 100U);
}

BOOST_AUTO_TEST_SUITE_END()
