// Persistent and dedicated blocks.
#include <boost/test/unit_test.hpp>

#include "tests/unit/rig.h"

using namespace spillway;
using test::Rig;

namespace {

/// The pages that a little program makes in the other pools, and what it keeps of them.
std::vector<size_t> shape_after(const std::function<void(Rig&)>& prelude) {
  Rig rig({80 * GiB});
  prelude(rig);
  std::vector<size_t> sizes;
  for (const size_t size : {5 * MiB, 40 * MiB, 100 * KiB, 300 * MiB, 2 * GiB, 3 * GiB}) {
    const Address block = rig.allocate(size);
    sizes.push_back(rig.locate(block).value_or(Location{}).segment.size);
    if (size > GiB) rig.free(block);
  }
  for (const PoolKind kind : {PoolKind::adaptive, PoolKind::exclusive}) {
    sizes.push_back(rig.pool(kind).bytes_reserved);
  }
  return sizes;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(modes)

BOOST_AUTO_TEST_CASE(a_persistent_segment_serves_only_its_own_size_and_mode) {
  Rig rig({.device_bytes = 80 * GiB, .release_threshold = GiB});
  const Address first = rig.allocate(100 * MiB, Mode::persistent);
  BOOST_TEST(rig.device.used == 100 * MiB);
  rig.free(first);
  BOOST_TEST(rig.allocate(98 * MiB, Mode::persistent) != first);
  BOOST_TEST(rig.allocate(100 * MiB) != first);
  BOOST_TEST(rig.allocate(100 * MiB, Mode::dedicated) != first);
  BOOST_TEST(rig.allocate(100 * MiB, Mode::persistent) == first);
  BOOST_TEST(rig.pool(PoolKind::persistent).blocks.number_allocs == 2U);
}

BOOST_AUTO_TEST_CASE(a_dedicated_block_goes_back_when_it_is_freed) {
  for (const Pooling pooling : {Pooling::adaptive, Pooling::async, Pooling::mapped}) {
    Rig rig({.device_bytes = GiB, .pooling = pooling, .release_threshold = GiB});
    for (const size_t size : {KiB, 3 * MiB, 500 * MiB}) {
      const Address block = rig.allocate(size, Mode::dedicated);
      BOOST_TEST(rig.pool(PoolKind::dedicated).bytes_reserved == sizing::footprint(size));
      rig.free(block);
      BOOST_TEST(rig.device.used == 0U);
    }
  }
}

BOOST_AUTO_TEST_CASE(neither_mode_shapes_the_other_pools) {
  const std::vector<size_t> usual = shape_after([](Rig&) {});
  for (const Mode mode : {Mode::persistent, Mode::dedicated}) {
    const auto keep = [mode](Rig& rig) {
      for (int count = 0; count < 20; ++count) rig.allocate(GiB, mode);
    };
    const std::vector<size_t> beside = shape_after(keep);
    BOOST_TEST(std::equal(usual.begin(), usual.end() - 1, beside.begin()));
  }
  const auto huge_temporary = [](Rig& rig) { rig.free(rig.allocate(70 * GiB, Mode::dedicated)); };
  BOOST_TEST(shape_after(huge_temporary) == usual);
  BOOST_TEST(shape_after([](Rig& rig) { rig.allocate(GiB); }) != usual);
}

BOOST_AUTO_TEST_CASE(what_they_hold_still_crowds_the_device) {
  Rig rig({80 * GiB});
  rig.allocate(60 * GiB, Mode::persistent);
  rig.allocate(100 * MiB);
  BOOST_TEST(rig.pool(PoolKind::exclusive).blocks.number_allocs == 1U);
}

BOOST_AUTO_TEST_CASE(with_pooling_off_a_persistent_segment_is_not_kept) {
  Rig rig({GiB, Pooling::off});
  const Address block = rig.allocate(100, Mode::persistent);
  BOOST_TEST(rig.pool(PoolKind::persistent).blocks.number_allocs == 1U);
  rig.free(block);
  BOOST_TEST(rig.device.used == 0U);
}

BOOST_AUTO_TEST_CASE(an_idle_persistent_segment_goes_before_anything_spills) {
  Rig rig({GiB}, unlimited);
  rig.free(rig.allocate(800 * MiB, Mode::persistent));
  rig.allocate(900 * MiB, Mode::dedicated);
  BOOST_TEST(rig.device.on_host == 0U);
  rig.allocate(900 * MiB, Mode::persistent);
  BOOST_TEST(rig.pool(PoolKind::spill).blocks.number_allocs == 1U);
}

BOOST_AUTO_TEST_SUITE_END()
