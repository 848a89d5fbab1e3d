#include "interpose/sync/guard_count.h"

#include <boost/test/unit_test.hpp>
#include <thread>

using namespace spillway;

BOOST_AUTO_TEST_SUITE(guard_count)

BOOST_AUTO_TEST_CASE(every_thread_is_seen_while_it_is_inside_however_many_came_before) {
  for (size_t thread = 0; thread < GuardCount::threads_with_their_own + 5; ++thread) {
    bool seen = false;
    std::jthread([&] {
      GuardCount::enter();
      GuardCount::enter();
      GuardCount::leave();
      seen = GuardCount::any();
      GuardCount::leave();
    }).join();
    BOOST_REQUIRE(seen && !GuardCount::any());
  }

  const auto come_and_go = [] {
    for (int round = 0; round < 2'000'000; ++round) {
      GuardCount::enter();
      GuardCount::leave();
    }
  };
  { const std::array sharing{std::jthread(come_and_go), std::jthread(come_and_go)}; }
  BOOST_TEST(!GuardCount::any());
}

BOOST_AUTO_TEST_SUITE_END()
