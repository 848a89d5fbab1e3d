// When idle pages go back, and that it never takes a wait which the program didn't ask for.
#include <boost/test/unit_test.hpp>

#include "tests/unit/rig.h"

using namespace spillway;
using test::Rig;

namespace {

constexpr unsigned old_age = sizing::sweeps_until_stale;

/// Leaves pages of 100 and 50 MiB idle, in that order. Returns the first.
Address leave_two_idle_pages(Rig& rig) {
  const Address older = rig.allocate(100 * MiB);
  const Address newer = rig.allocate(50 * MiB);
  rig.free(older);
  rig.free(newer);
  return older;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(reclaimer)

BOOST_AUTO_TEST_CASE(on_a_quiet_device_the_longest_idle_segment_makes_way_for_a_new_one) {
  Rig rig({80 * GiB, Pooling::exclusive});
  const Address older = leave_two_idle_pages(rig);
  rig.allocate(150 * MiB);  // The budget is 1.05 x 150 + 64 MiB.
  BOOST_TEST(!rig.device.extents.contains(older));
  BOOST_TEST(rig.device.peak == 200 * MiB);
  BOOST_TEST(rig.device.waits == 2U);
}

BOOST_AUTO_TEST_CASE(on_a_busy_device_it_stays_until_a_frees_own_wait) {
  Rig rig({80 * GiB, Pooling::exclusive});
  leave_two_idle_pages(rig);
  const auto work = rig.device.queue_work();
  const Address last = rig.allocate(150 * MiB);
  BOOST_TEST((rig.device.used == 300 * MiB && !*work));
  rig.free(last);
  BOOST_TEST(rig.device.used == 200 * MiB);
}

BOOST_AUTO_TEST_CASE(a_repeating_program_stops_reaching_the_driver_however_it_strands_space) {
  Rig rig({80 * GiB});
  size_t after_first_round = 0;
  for (int round = 0; round < 5; ++round) {
    std::vector<Address> blocks(200);
    for (Address& block : blocks) block = rig.allocate(16 * MiB);
    for (size_t at = 0; at < blocks.size(); at += 2) rig.free(std::exchange(blocks[at], 0));
    for (size_t at = 0; at < blocks.size(); at += 4) blocks[at] = rig.allocate(31 * MiB);
    for (const Address block : blocks) {
      if (block != 0) rig.free(block);
    }
    if (round == 0) after_first_round = rig.device.acquired;
  }
  BOOST_TEST(rig.device.peak > rig.allocator.usage().bytes_in_use.peak * 5 / 4);
  BOOST_TEST(rig.device.acquired == after_first_round);
}

BOOST_AUTO_TEST_CASE(a_segment_ages_from_its_last_use) {
  Rig rig({80 * GiB, Pooling::exclusive});
  leave_two_idle_pages(rig);
  rig.sweep(old_age - 1);
  BOOST_TEST(rig.device.used == 150 * MiB);
  rig.free(rig.allocate(50 * MiB));
  rig.sweep(old_age - 1);
  BOOST_TEST(rig.device.used == 50 * MiB);
  rig.sweep();
  BOOST_TEST(rig.device.used == 0U);
}

BOOST_AUTO_TEST_CASE(an_old_segment_waits_for_a_quiet_device_or_a_frees_own_wait) {
  for (const bool has_fences : {true, false}) {
    Rig rig({80 * GiB, Pooling::exclusive});
    const Address small = rig.allocate(2 * MiB);
    leave_two_idle_pages(rig);
    rig.device.has_fences = has_fences;
    const auto work = has_fences ? rig.device.queue_work() : std::make_shared<bool>();
    rig.sweep(2 * old_age);
    BOOST_TEST((rig.device.used == 152 * MiB && !*work && rig.device.waits == 2));
    rig.free(small);
    BOOST_TEST(rig.device.used == 2 * MiB);
  }
}

BOOST_AUTO_TEST_CASE(a_sweep_that_may_not_go_on_only_ages_the_pages) {
  Rig rig({80 * GiB, Pooling::exclusive});
  leave_two_idle_pages(rig);
  for (unsigned sweep = 0; sweep < old_age; ++sweep) rig.allocator.sweep([] { return false; });
  BOOST_TEST(rig.device.used == 150 * MiB);
  rig.sweep();
  BOOST_TEST(rig.device.used == 0U);
}

BOOST_AUTO_TEST_CASE(an_exported_segment_serves_no_other_block_while_it_waits_to_go) {
  Rig rig({.device_bytes = 80 * GiB, .pooling = Pooling::exclusive, .freeing = Freeing::deferred});
  const Address block = rig.allocate(10 * MiB);
  BOOST_REQUIRE(
      claim_segment_handle(rig.allocator.arena(), rig.locate(block).value_or(Location{})));
  const auto work = rig.device.queue_work();
  rig.free(block);
  *work = true;
  BOOST_TEST(rig.allocate(10 * MiB) != block);
  BOOST_TEST(rig.device.used == 10 * MiB);
}

BOOST_AUTO_TEST_CASE(a_threshold_caps_the_idle_bytes_and_keeps_them_however_old) {
  for (const Freeing freeing : {Freeing::sync, Freeing::deferred}) {
    for (const size_t kept : {0 * MiB, 50 * MiB, 150 * MiB}) {
      Rig rig({.device_bytes = 80 * GiB,
               .pooling = Pooling::exclusive,
               .freeing = freeing,
               .release_threshold = kept});
      leave_two_idle_pages(rig);
      BOOST_TEST(rig.device.used == kept);
      rig.sweep(2 * old_age);
      rig.allocate(GiB);
      BOOST_TEST(rig.device.used == GiB + kept);
    }
  }
}

BOOST_AUTO_TEST_CASE(the_initial_segment_goes_only_when_nothing_else_makes_room) {
  Rig rig({.device_bytes = 1000 * MiB, .headroom = 0, .initial_size = 200 * MiB}, unlimited);
  rig.free(rig.allocate(100));
  rig.sweep(2 * old_age);
  rig.free(rig.allocate(500 * MiB));
  rig.free(rig.allocate(700 * MiB));
  BOOST_TEST(rig.device.used == 900 * MiB);
  rig.free(rig.allocate(1000 * MiB));
  BOOST_TEST(rig.allocator.usage().bytes_spilled.peak == 0U);
}

BOOST_AUTO_TEST_CASE(a_program_that_has_freed_most_and_gone_quiet_keeps_no_cache) {
  for (const Pooling pooling : {Pooling::adaptive, Pooling::mapped, Pooling::async}) {
    Rig rig({80 * GiB, pooling});
    const auto look = [&] { rig.allocator.release_cache_if_unused([] { return true; }); };
    rig.allocate(2 * GiB);
    const Address first = rig.allocate(GiB);
    const Address second = rig.allocate(5 * GiB);
    rig.free(first);
    for (int times = 0; times < 5; ++times) look();
    BOOST_TEST(rig.device.used >= 8 * GiB);  // It still holds most.

    rig.free(second);
    for (int times = 0; times < 5; ++times) {
      rig.free(rig.allocate(GiB));
      look();
    }
    look();
    BOOST_TEST(rig.device.used >= 8 * GiB);  // It isn't quiet yet.
    look();
    BOOST_TEST(rig.device.used == 2 * GiB);
  }
}

BOOST_AUTO_TEST_SUITE_END()
