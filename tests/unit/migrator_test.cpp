// Spilled memory moves to the device when there is room, and leaves again when that is needed.
#include <boost/test/unit_test.hpp>

#include "tests/unit/rig.h"

using namespace spillway;
using test::Rig;

namespace {

/// A full device, and a block that is wholly on the host.
struct Spilling : Rig {
  explicit Spilling(AllocatorOptions options = {GiB}) : Rig(options, unlimited) {
    for (Address& block : blocks) block = allocate(250 * MiB);
    spilled = allocate(400 * MiB);
    BOOST_REQUIRE_EQUAL(device.on_host, 400 * MiB);
  }

  std::array<Address, 4> blocks{};
  Address spilled = 0;
};

}  // namespace

BOOST_AUTO_TEST_SUITE(migrator)

BOOST_AUTO_TEST_CASE(each_free_promotes_what_fits_outside_the_headroom) {
  for (const Pooling pooling : {Pooling::adaptive, Pooling::off, Pooling::async, Pooling::mapped}) {
    for (const Freeing freeing : {Freeing::sync, Freeing::deferred}) {
      Spilling rig({.device_bytes = GiB, .pooling = pooling, .freeing = freeing});
      rig.free(rig.blocks[0]);
      BOOST_TEST(rig.device.used + rig.device.promised == round_down(GiB - GiB / 20, 2 * MiB));
      rig.free(rig.blocks[1]);
      const DeviceUsage usage = rig.allocator.usage();
      BOOST_TEST(rig.device.on_host + usage.bytes_spilled.now == 0U);
      BOOST_TEST(usage.bytes_promoted == 400 * MiB);
      BOOST_TEST(rig.pool(PoolKind::spill).bytes_reserved == 400 * MiB);
      BOOST_TEST(rig.invariant());
    }
  }
}

BOOST_AUTO_TEST_CASE(a_sweep_finds_the_room_that_a_neighbour_has_left) {
  Rig rig({GiB}, unlimited);
  rig.device.used += 900 * MiB;
  rig.allocate(400 * MiB);
  rig.sweep();
  BOOST_TEST(rig.device.moves == 0U);
  rig.device.used -= 900 * MiB;
  rig.sweep();
  BOOST_TEST(rig.device.on_host == 0U);
}

BOOST_AUTO_TEST_CASE(a_temporary_that_used_to_fit_never_spills_and_the_moving_dies_down) {
  Spilling rig;
  for (int round = 0; round < 1000; ++round) {
    rig.free(rig.blocks[0]);
    rig.blocks[0] = rig.allocate(250 * MiB);
    if (round % 10 == 0) rig.sweep();
  }
  BOOST_TEST(rig.pool(PoolKind::spill).segments.peak == 1U);
  BOOST_TEST(rig.device.moves < 20U);
  const DeviceUsage usage = rig.allocator.usage();
  BOOST_TEST(usage.bytes_demoted == usage.bytes_promoted);

  for (const Address block : rig.blocks) rig.free(block);
  rig.sweep(64);
  BOOST_TEST(rig.device.on_host == 0U);
}

BOOST_AUTO_TEST_CASE(nothing_leaves_for_a_request_that_would_spill_anyway) {
  Spilling rig;
  rig.free(rig.blocks[0]);
  rig.allocate(300 * MiB);
  BOOST_TEST(rig.allocator.usage().bytes_demoted == 0U);
}

BOOST_AUTO_TEST_CASE(a_resident_request_and_a_failed_call_get_the_room_too) {
  Spilling rig;
  rig.free(rig.blocks[0]);
  const Address resident = rig.ask(270 * MiB, {.resident = true}).address;
  BOOST_REQUIRE(resident != 0U);
  rig.free(resident);
  BOOST_TEST(rig.device.promised > 0U);
  BOOST_TEST(rig.allocator.make_room() >= 200 * MiB);
  BOOST_TEST(rig.device.promised == 0U);
}

BOOST_AUTO_TEST_CASE(what_a_refused_caller_frees_is_kept_for_its_retry) {
  Spilling rig;
  BOOST_TEST(rig.ask(200 * MiB, {.refusal = Refusal::if_due}).refused_first);
  rig.free(rig.blocks[0]);
  BOOST_TEST(rig.device.moves == 0U);
}

BOOST_AUTO_TEST_CASE(a_move_that_fails_is_tried_again_later_and_not_at_each_free) {
  Spilling rig;
  rig.device.moves_to_fail = 2;
  for (const Address block : rig.blocks) rig.free(block);
  BOOST_TEST(rig.device.moves_to_fail == 1U);
  rig.sweep(4);
  BOOST_TEST(rig.device.on_host == 0U);
}

BOOST_AUTO_TEST_CASE(the_cache_stays_where_nothing_can_move) {
  Spilling rig;
  rig.device.spills_move = false;
  rig.free(rig.blocks[0]);
  rig.sweep();
  BOOST_TEST(rig.allocator.usage().bytes_idle == 250 * MiB);
}

BOOST_AUTO_TEST_CASE(a_block_may_be_freed_while_it_moves) {
  for (const size_t size : {KiB, 400 * MiB}) {
    Rig rig({.device_bytes = GiB, .limit = 500 * MiB}, unlimited);
    const Address in_the_way = rig.allocate(500 * MiB);
    const Address spilled = rig.allocate(size);
    rig.device.while_moving = [&] { rig.allocator.free(spilled); };
    rig.free(in_the_way);
    BOOST_TEST(!rig.device.while_moving);
    BOOST_TEST(rig.invariant());
    rig.allocator.trim();
    BOOST_TEST(rig.device.extents.empty());
    BOOST_TEST(rig.allocator.usage().bytes_reserved.now + rig.allocator.usage().bytes_spilled.now ==
               0U);
  }
}

BOOST_AUTO_TEST_SUITE_END()
