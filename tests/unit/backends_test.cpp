// What is particular to SPILLWAY_POOL=mapped and async.
#include <boost/test/unit_test.hpp>

#include "tests/unit/rig.h"

using namespace spillway;
using test::Rig;

namespace {

/// Leaves every second block, and returns those.
std::vector<Address> comb(Rig& rig, size_t size, int teeth) {
  std::vector<Address> kept;
  std::vector<Address> gaps;
  for (int count = 0; count < 2 * teeth; ++count) {
    (count % 2 == 0 ? kept : gaps).push_back(rig.allocate(size));
  }
  for (const Address gap : gaps) rig.free(gap);
  return kept;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(backends)

BOOST_AUTO_TEST_CASE(the_gaps_between_mapped_blocks_go_back_on_any_size_of_device) {
  for (const size_t device_bytes : {GiB, 80 * GiB}) {
    Rig rig({device_bytes, Pooling::mapped});
    const std::vector<Address> kept = comb(rig, 4 * MiB, 100);
    BOOST_TEST(rig.allocator.usage().bytes_idle >= 400 * MiB);
    rig.sweep(sizing::sweeps_until_stale);
    BOOST_TEST(rig.device.used == 400 * MiB);
    for (const Address block : kept) {
      BOOST_TEST(rig.locate(block + 4 * MiB - 1).value_or(Location{}).base == block);
    }
    BOOST_TEST(rig.invariant());
  }
}

BOOST_AUTO_TEST_CASE(a_block_that_fits_no_gap_takes_their_memory) {
  for (const Pooling pooling : {Pooling::mapped, Pooling::adaptive}) {
    Rig rig({GiB, pooling});
    comb(rig, 4 * MiB, 120);
    BOOST_TEST((rig.allocate(500 * MiB) != 0) == (pooling == Pooling::mapped));
  }
}

BOOST_AUTO_TEST_CASE(neighbours_share_a_granule) {
  Rig rig({.device_bytes = GiB, .pooling = Pooling::mapped, .limit = 300 * MiB});
  for (int count = 0; count < 100; ++count) BOOST_REQUIRE(rig.allocate(3 * MiB) != 0);
  BOOST_TEST(rig.allocator.usage().bytes_stranded == 0U);
  for (const SegmentUse& page : map_fragmentation(rig.allocator.arena())) {
    BOOST_TEST(page.bytes_used == page.extent.size);
  }
}

BOOST_AUTO_TEST_CASE(addresses_that_run_out_get_another_range) {
  Rig rig({64 * MiB, Pooling::mapped});
  const auto pin_after = [&](size_t size) {
    const Address temporary = rig.allocate(size);
    rig.allocate(2 * MiB);
    rig.free(temporary);
    rig.allocator.trim();
  };
  pin_after(56 * MiB);
  rig.free(rig.allocate(58 * MiB));
  pin_after(30 * MiB);
  BOOST_TEST(rig.device.ranges == 1U);
  BOOST_TEST(rig.allocate(58 * MiB) != 0U);
  BOOST_TEST(rig.device.ranges == 2U);
  BOOST_TEST(rig.pool(PoolKind::unpooled).segments.peak == 0U);
  BOOST_TEST(rig.invariant());
}

BOOST_AUTO_TEST_CASE(a_granule_on_its_way_out_is_not_mapped_again) {
  Rig rig({GiB, Pooling::mapped});
  const Address first = rig.allocate(10 * MiB);
  rig.free(first);
  Address second = 0;
  rig.device.while_unmapping = [&] { second = rig.allocate(10 * MiB); };
  rig.allocator.trim();
  BOOST_TEST(second >= first + 10 * MiB);
  BOOST_TEST(rig.invariant());
}

BOOST_AUTO_TEST_CASE(a_place_that_is_taken_while_it_is_mapped_is_chosen_again) {
  Rig rig({GiB, Pooling::mapped});
  rig.allocate(3 * MiB);
  Address intruder = 0;
  rig.device.while_mapping = [&] {
    if (intruder == 0) intruder = rig.allocator.allocate_cached(rig.heap, rig.account, 2 * MiB);
  };
  const Address block = rig.allocate(100 * MiB);
  BOOST_TEST(intruder != 0U);
  BOOST_TEST(block >= intruder + 2 * MiB);
  BOOST_TEST(rig.invariant());
}

BOOST_AUTO_TEST_CASE(a_resident_block_is_a_plain_allocation) {
  for (const Pooling pooling : {Pooling::async, Pooling::mapped}) {
    Rig rig({GiB, pooling});
    rig.free(rig.allocate(3 * MiB));
    BOOST_TEST(rig.ask(3 * MiB, {.resident = true}).address != 0U);
    BOOST_TEST(rig.pool(PoolKind::unpooled).blocks.number_allocs == 1U);
  }
}

BOOST_AUTO_TEST_CASE(the_initial_size_stays_until_the_device_is_short) {
  for (const Pooling pooling : {Pooling::async, Pooling::mapped}) {
    Rig rig({.device_bytes = GiB, .pooling = pooling, .initial_size = 600 * MiB});
    rig.free(rig.allocate(10 * MiB));
    rig.free(rig.allocate(500 * MiB));
    rig.sweep(3 * sizing::sweeps_until_stale);
    BOOST_TEST(rig.device.used == 600 * MiB);
    BOOST_TEST(rig.device.peak == 600 * MiB);
    BOOST_TEST(rig.allocate(900 * MiB, Mode::dedicated) != 0U);
  }
}

BOOST_AUTO_TEST_CASE(what_a_driver_pool_keeps_is_idle_and_goes_when_it_is_old) {
  Rig rig({GiB, Pooling::async});
  for (int round = 0; round < 30; ++round) {
    rig.free(rig.allocate(200 * MiB));
    rig.sweep();
  }
  BOOST_TEST(rig.device.trims == 0U);
  BOOST_TEST(rig.allocator.usage().bytes_idle == 200 * MiB);
  BOOST_TEST(rig.pool(PoolKind::async).bytes_reserved == 200 * MiB);
  BOOST_TEST(rig.quote() == GiB);

  const auto work_has_ended = rig.device.queue_work();
  rig.sweep(2 * sizing::sweeps_until_stale);
  BOOST_TEST(rig.device.used == 200 * MiB);
  *work_has_ended = true;
  rig.sweep(sizing::sweeps_until_stale);
  BOOST_TEST(rig.device.used == 0U);
}

BOOST_AUTO_TEST_CASE(a_coarse_driver_pool_strands_only_what_a_trim_has_asked_for) {
  Rig rig({.device_bytes = GiB, .pooling = Pooling::async, .initial_size = 600 * MiB});
  rig.device.chunk = 32 * MiB;
  rig.allocate(10 * MiB);
  for (int round = 0; round < 50; ++round) rig.free(rig.allocate(10 * MiB));
  BOOST_TEST(rig.device.used == 608 * MiB);
  BOOST_TEST(rig.device.trims == 1U);
  BOOST_TEST(rig.allocator.usage().bytes_idle == 590 * MiB);

  rig.device.chunk = sizing::granule;  // As if the blocks had come to lie better.
  rig.sweep();
  BOOST_TEST(rig.device.used == 600 * MiB);
}

BOOST_AUTO_TEST_CASE(a_threshold_is_left_to_the_driver_pool) {
  Rig rig({.device_bytes = GiB, .pooling = Pooling::async, .release_threshold = 0});
  rig.free(rig.allocate(200 * MiB));
  rig.sweep(3 * sizing::sweeps_until_stale);
  BOOST_TEST(rig.device.trims == 0U);
}

BOOST_AUTO_TEST_CASE(a_deferred_block_is_put_back_on_a_device_that_is_never_idle) {
  Rig rig({.device_bytes = 80 * GiB, .pooling = Pooling::async, .freeing = Freeing::deferred});
  for (int round = 0; round < 20; ++round) {
    const Address block = rig.allocate(100 * MiB);
    const auto work_has_ended = rig.device.queue_work();
    rig.free(block);
    *work_has_ended = true;
    rig.device.queue_work();
  }
  BOOST_TEST(rig.device.peak == 100 * MiB);
}

BOOST_AUTO_TEST_SUITE_END()
