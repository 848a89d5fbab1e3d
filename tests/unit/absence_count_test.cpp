#include "interpose/driver/absence_count.h"

#include <boost/test/unit_test.hpp>
#include <thread>

using namespace spillway;

BOOST_AUTO_TEST_SUITE(absence_count)

BOOST_AUTO_TEST_CASE(every_thread_is_seen_while_it_is_inside_however_many_came_before) {
  for (size_t thread = 0; thread < AbsenceCount::threads_with_their_own + 5; ++thread) {
    bool seen = false;
    std::jthread([&] {
      AbsenceCount::enter();
      AbsenceCount::enter();
      AbsenceCount::leave();
      seen = AbsenceCount::any();
      AbsenceCount::leave();
    }).join();
    BOOST_REQUIRE(seen && !AbsenceCount::any());
  }

  const auto come_and_go = [] {
    for (int round = 0; round < 2'000'000; ++round) {
      AbsenceCount::enter();
      AbsenceCount::leave();
    }
  };
  { const std::array sharing{std::jthread(come_and_go), std::jthread(come_and_go)}; }
  BOOST_TEST(!AbsenceCount::any());
}

BOOST_AUTO_TEST_SUITE_END()
