// What a free and a look-up can do without the arena's lock.
#include <boost/test/unit_test.hpp>
#include <future>
#include <random>

#include "tests/unit/rig.h"

using namespace spillway;
using test::Rig;

BOOST_AUTO_TEST_SUITE(arena)

BOOST_AUTO_TEST_CASE(a_free_takes_no_lock_before_its_wait_and_a_foreign_address_none_at_all) {
  Rig rig({GiB});
  const Address block = rig.allocate(1000);
  std::future<Status> freed;
  {
    const Arena::Lock locked(rig.allocator.arena());
    std::async([&] {
      BOOST_CHECK(rig.allocator.free(4096) == Status::not_ours);
      BOOST_CHECK(!rig.locate(4096));
    }).wait();
    freed = std::async([&] { return rig.allocator.free(block); });
    while (rig.device.waits == 0) std::this_thread::yield();
  }
  BOOST_CHECK(freed.get() == Status::ok);
}

BOOST_AUTO_TEST_CASE(a_wrong_free_waits_for_nothing) {
  Rig rig({GiB});
  BOOST_CHECK(rig.allocator.free(rig.allocate(1000) + 512) == Status::no_such_block);
  BOOST_TEST(rig.device.waits == 0U);
}

BOOST_AUTO_TEST_CASE(a_free_spares_the_next_contexts_block_at_its_address) {
  Rig rig({GiB});
  const Address block = rig.allocate(1000);
  rig.device.while_waiting = [&] {
    rig.device.end_context();
    rig.allocator.drop(rig.heap);
    rig.device.next_base = block;
    BOOST_TEST(rig.allocate(500) == block);
    return Status::ok;
  };
  rig.free(block);
  BOOST_TEST(rig.allocator.usage().bytes_in_use.now == 500U);
}

BOOST_AUTO_TEST_CASE(the_segment_map_agrees_with_a_map_and_never_hides_a_segment_from_a_reader) {
  constexpr Address lasting = 5000 * KiB;
  std::mt19937_64 random(1);
  SegmentMap map;
  std::map<Address, Segment> model;
  const auto add = [&](Address base) {
    map.prepare();
    map.insert(model[base] = {.extent = {base, 1 + random() % KiB}});
  };
  add(lasting);
  std::atomic<size_t> misses = 0;
  std::jthread reader([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) misses += map.may_contain(lasting) ? 0 : 1;
  });
  for (int step = 0; step < 100'000; ++step) {
    const Address address = random() % (10'000 * KiB);
    const Address base = round_down(address, KiB);
    const auto known = model.find(base);
    const bool inside = known != model.end() && address < known->second.extent.end();
    BOOST_REQUIRE(map.find(address) == (inside ? &known->second : nullptr));
    BOOST_REQUIRE(map.may_contain(address) == inside);
    const auto next = inside ? known : model.upper_bound(address);
    BOOST_REQUIRE(map.first_from(address) == (next != model.end() ? &next->second : nullptr));
    if (known == model.end()) {
      add(base);
    } else if (base != lasting) {
      map.erase(known->second);
      model.erase(known);
    }
  }
  BOOST_TEST(misses == 0U);
}

BOOST_AUTO_TEST_SUITE_END()
