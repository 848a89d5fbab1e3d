// What happens when the device is short.
#include <boost/test/unit_test.hpp>

#include "tests/unit/rig.h"

using namespace spillway;
using test::Rig;

BOOST_AUTO_TEST_SUITE(slow_path)

BOOST_AUTO_TEST_CASE(only_as_many_idle_segments_go_back_as_the_request_lacks) {
  Rig rig({.device_bytes = 1000 * MiB, .headroom = 0}, unlimited);
  std::array<Address, 10> blocks{};
  for (Address& block : blocks) block = rig.allocate(100 * MiB);
  for (const Address block : blocks) rig.free(block);
  BOOST_TEST(rig.allocate(250 * MiB) != 0U);
  BOOST_TEST(rig.device.used == 950 * MiB);
  BOOST_TEST(rig.device.on_host == 0U);
}

BOOST_AUTO_TEST_CASE(another_contexts_idle_segments_go_back_too) {
  Rig rig({1000 * MiB}, unlimited);
  rig.free(rig.allocate(900 * MiB));
  Heap& other = rig.allocator.add_heap(rig.backends());
  BOOST_CHECK(rig.allocator.allocate_slowly({other, rig.account, 500 * MiB}).status == Status::ok);
  BOOST_TEST(rig.device.used == 500 * MiB);
}

BOOST_AUTO_TEST_CASE(a_segment_that_does_not_fit_shrinks_to_the_request) {
  Rig rig({.device_bytes = 80 * GiB, .limit = 7 * MiB});
  BOOST_TEST(rig.allocate(5 * MiB) != 0U);
  BOOST_TEST(rig.allocate(1000) != 0U);
  BOOST_TEST(rig.device.used == 6 * MiB + 1024);
}

BOOST_AUTO_TEST_CASE(gaps_in_other_pools_are_used_before_spilling) {
  Rig rig({.device_bytes = 80 * GiB, .headroom = 80 * GiB - 132 * MiB}, unlimited);
  const Address early = rig.allocate(2 * MiB);
  rig.allocate(100 * MiB);
  BOOST_TEST(rig.allocate(1000) == early + 2 * MiB);
  BOOST_TEST(rig.device.on_host == 0U);
}

BOOST_AUTO_TEST_CASE(a_spill_prefers_the_device_up_to_the_headroom_and_only_once) {
  Rig rig({1000 * MiB}, unlimited);
  rig.device.used = 101 * MiB;  // a neighbour
  rig.allocate(2000 * MiB);
  BOOST_TEST(rig.device.promised == 848 * MiB);  // less 5%, and rounded down to 2 MiB
  rig.allocate(100 * MiB);
  rig.allocate(1000);
  BOOST_TEST(rig.device.promised == 848 * MiB);
  BOOST_TEST(rig.device.used == 101 * MiB);
  BOOST_TEST(rig.allocator.usage().bytes_outside == 101 * MiB);
}

BOOST_AUTO_TEST_CASE(the_limit_counts_segments_and_promises_but_not_the_headroom) {
  Rig rig({.device_bytes = 80 * GiB, .limit = 100 * MiB}, unlimited);
  BOOST_TEST(rig.quote() == 100 * MiB);
  rig.allocate(60 * MiB);
  rig.allocate(60 * MiB);
  BOOST_TEST(rig.device.promised == 40 * MiB);
  BOOST_TEST(rig.device.on_host == 20 * MiB);
  BOOST_TEST(rig.quote() == 0U);
}

BOOST_AUTO_TEST_CASE(small_spills_share_segments_and_one_stays_while_the_device_is_full) {
  Rig rig({.device_bytes = 64 * MiB, .headroom = 0}, unlimited);
  const Address large = rig.allocate(64 * MiB);
  std::vector<Address> blocks(1000);
  for (Address& block : blocks) block = rig.allocate(4096);
  BOOST_TEST(rig.device.on_host == 4 * MiB);
  for (const Address block : blocks) rig.free(block);
  for (int request = 0; request < 100; ++request) rig.free(rig.allocate(4096));
  BOOST_TEST(rig.allocator.usage().driver_allocs == 3U);
  rig.free(large);
  BOOST_TEST(rig.device.on_host == 0U);
}

BOOST_AUTO_TEST_CASE(an_automatic_headroom_is_given_up_before_a_refusal) {
  Rig rig({1000 * MiB}, /*host_capacity=*/1);
  BOOST_TEST(rig.quote() == 1000 * MiB);
  BOOST_TEST(rig.allocate(1000 * MiB) != 0U);
  const Outcome refused = rig.allocator.allocate_slowly({rig.heap, rig.account, 1});
  BOOST_CHECK(refused.status == Status::out_of_memory);
  BOOST_TEST(refused.why_not_spilled == "the host is full");
  BOOST_TEST(rig.allocator.usage().refusals == 1U);
}

BOOST_AUTO_TEST_CASE(a_headroom_that_the_user_set_is_kept) {
  Rig rig({.device_bytes = 1000 * MiB, .headroom = 100 * MiB});
  BOOST_TEST(rig.allocate(902 * MiB) == 0U);
  BOOST_TEST(rig.allocate(900 * MiB) != 0U);
}

BOOST_AUTO_TEST_CASE(there_is_no_headroom_where_nothing_can_spill) {
  Rig rig({1000 * MiB});
  BOOST_TEST(rig.quote() == 1000 * MiB);
}

BOOST_AUTO_TEST_CASE(the_driver_judges_a_request_that_it_would_not_otherwise_see) {
  Rig rig({.device_bytes = GiB, .limit = 0}, unlimited);
  rig.device.verdict = Status{900};
  BOOST_CHECK(rig.ask(100, {.unpooled = true, .during_capture = true}).status == Status{900});
  BOOST_TEST(rig.device.on_host == 0U);
}

BOOST_AUTO_TEST_CASE(a_refusal_is_due_again_once_the_spill_has_grown_by_a_twentieth) {
  Rig rig({.device_bytes = 80 * GiB, .limit = 1000 * MiB}, unlimited);
  BOOST_CHECK(rig.ask(1000 * MiB, {.refusal = Refusal::if_due}).status == Status::ok);
  BOOST_TEST(rig.ask(100 * MiB, {.refusal = Refusal::if_due}).refused_first);
  BOOST_TEST(rig.ask(100 * MiB, {.refusal = Refusal::again}).refused_first);
  BOOST_TEST(rig.ask(100 * MiB, {.refusal = Refusal::done}).host_bytes == 100 * MiB);
  for (int request = 0; request < 5; ++request) {
    BOOST_TEST(rig.ask(10 * MiB, {.refusal = Refusal::if_due}).host_bytes == 10 * MiB);
  }
  BOOST_TEST(rig.ask(10 * MiB, {.refusal = Refusal::if_due}).refused_first);
}

BOOST_AUTO_TEST_CASE(a_resident_request_takes_even_a_headroom_that_the_user_set) {
  Rig rig({.device_bytes = 1000 * MiB, .headroom = 100 * MiB}, unlimited);
  rig.allocate(900 * MiB);
  BOOST_CHECK(rig.ask(100 * MiB, {.resident = true}).status == Status::ok);
  BOOST_CHECK(rig.ask(100, {.resident = true}).status == Status::out_of_memory);
  BOOST_TEST(rig.device.on_host == 0U);
}

BOOST_AUTO_TEST_CASE(native_blocks_do_not_raise_what_the_pools_may_keep) {
  Rig rig({80 * GiB});
  NativeBlock managed{&rig.account, 50 * GiB, Call::managed};
  rig.allocator.count(managed);
  for (const size_t size : {2 * GiB, 3 * GiB, 4 * GiB}) rig.free(rig.allocate(size));
  BOOST_TEST(rig.device.used == 4 * GiB);
}

BOOST_AUTO_TEST_SUITE_END()
