// Blocks whose frees couldn't wait are reused once, and only once, their work has ended.
#include <boost/test/unit_test.hpp>

#include "tests/unit/rig.h"

using namespace spillway;
using test::Rig;

BOOST_AUTO_TEST_SUITE(pending_frees)

BOOST_AUTO_TEST_CASE(sweeps_free_every_kind_of_pending_block) {
  Rig rig({.device_bytes = 80 * GiB, .freeing = Freeing::deferred});
  const std::array blocks{rig.allocate(100), rig.allocate(100), rig.allocate(3 * MiB)};
  rig.free(blocks[0]);
  *rig.free_behind_fence(blocks[1]) = true;
  rig.device.has_fences = false;  // as during a capture
  rig.forbid_waits(true);
  rig.free(blocks[2]);
  rig.device.has_fences = true;
  rig.sweep(sizing::sweeps_until_stale + 1);
  BOOST_TEST(rig.device.used == 0U);
}

BOOST_AUTO_TEST_CASE(a_deferred_free_ends_the_pending_frees_of_an_earlier_capture) {
  Rig rig({.device_bytes = 80 * GiB, .freeing = Freeing::deferred});
  const std::array blocks{rig.allocate(MiB), rig.allocate(3 * MiB)};
  rig.device.has_fences = false;
  rig.forbid_waits(true);
  rig.free(blocks[0]);
  rig.device.has_fences = true;
  const auto work = rig.device.queue_work();
  rig.free(blocks[1]);
  BOOST_TEST(rig.allocate(MiB) != blocks[0]);
  *work = true;
  BOOST_TEST(rig.allocate(MiB) == blocks[0]);
}

BOOST_AUTO_TEST_CASE(a_block_freed_in_a_capture_outlasts_earlier_fences_and_busy_sweeps) {
  Rig rig({.device_bytes = 80 * GiB, .freeing = Freeing::deferred});
  const std::array blocks{rig.allocate(3 * MiB), rig.allocate(MiB), rig.allocate(MiB)};
  const auto earlier_work = rig.device.queue_work();
  rig.free(blocks[0]);
  const auto work = rig.device.queue_work();
  rig.device.has_fences = false;
  rig.forbid_waits(true);
  rig.free(blocks[1]);
  rig.device.has_fences = true;
  *earlier_work = true;
  rig.sweep();
  BOOST_TEST(rig.allocate(3 * MiB) == blocks[0]);
  BOOST_TEST(rig.allocate(MiB) != blocks[1]);
  *work = true;
  rig.sweep();
  const std::array later{rig.allocate(MiB), rig.allocate(MiB)};
  BOOST_TEST((later[0] == blocks[1] || later[1] == blocks[1]));
}

BOOST_AUTO_TEST_CASE(a_pending_block_is_waited_for_only_when_the_device_is_short) {
  Rig rig({1000 * MiB}, unlimited);
  const Address first = rig.allocate(400 * MiB);
  const auto passed = rig.free_behind_fence(first);
  BOOST_TEST(rig.allocate(400 * MiB) != first);
  BOOST_TEST(!*passed);
  BOOST_TEST(rig.allocate(400 * MiB) == first);
  BOOST_TEST(*passed);
}

BOOST_AUTO_TEST_CASE(spills_freed_behind_fences_do_not_pile_up) {
  Rig rig({.device_bytes = GiB, .limit = 0}, 100 * MiB);
  for (int round = 0; round < 10; ++round) rig.free_behind_fence(rig.allocate(80 * MiB));
  BOOST_TEST(rig.allocator.usage().refusals == 0U);
}

BOOST_AUTO_TEST_CASE(a_wait_frees_only_what_was_pending_before_it_began) {
  Rig rig({GiB});
  const std::array blocks{rig.allocate(MiB), rig.allocate(MiB), rig.allocate(3 * MiB)};
  rig.forbid_waits(true);
  rig.free(blocks[0]);
  bool nested = false;
  rig.device.while_waiting = [&] {
    if (std::exchange(nested, true)) return Status::cannot_wait;
    rig.free(blocks[1]);
    return Status::ok;
  };
  rig.free(blocks[2]);
  BOOST_TEST(rig.allocate(MiB) == blocks[0]);
  BOOST_TEST(rig.allocate(MiB) != blocks[1]);
}

BOOST_AUTO_TEST_SUITE_END()
