// What the budget makes of the driver's figures, and of requests that reach the driver together.
#include <boost/test/unit_test.hpp>
#include <future>

#include "tests/unit/rig.h"

using namespace spillway;
using namespace std::chrono_literals;
using test::Rig;

namespace {

/// A budget with nothing above it.
struct Alone : test::FakeDriver {
  Alone() : FakeDriver(1000 * MiB) {}

  Heap& add_heap() ARENA_LOCKED {
    return arena.add_heap(backends(), [](BlockStore&) { return nullptr; });
  }

  AllocatorOptions options{.device_bytes = 1000 * MiB};
  Arena arena;
  Budget budget{arena, options};
};

/// Another program holds 200 MiB. The job has one block, of which 800 MiB lie on the device, and
/// the driver counts 700 MiB of those.
struct BesideAnother : Rig {
  BesideAnother() : Rig({.device_bytes = 1000 * MiB, .headroom = 0}, unlimited) {
    device.used = 200 * MiB;
    allocate(1000 * MiB);
    BOOST_REQUIRE_EQUAL(device.promised, 800 * MiB);
    BOOST_REQUIRE_EQUAL(outside_at(900 * MiB), 200 * MiB);
  }

  /// What the budget takes others to hold, once the driver has said that so much is used.
  size_t outside_at(size_t used) {
    device.used = used;
    quote();
    return allocator.usage().bytes_outside;
  }

  /// Has the block's first 20 MiB change sides with its last.
  void start_a_swap() {
    const auto plan = [](const Situation& situation) {
      const MovableSegment& block = situation.segments.front();
      return std::vector<Move>{{block.base, block.serial, {0, 20 * MiB}, true},
                               {block.base, block.serial, {980 * MiB, 20 * MiB}, false}};
    };
    allocator.follow(plan, always);
  }
};

}  // namespace

BOOST_AUTO_TEST_SUITE(budget)

BOOST_FIXTURE_TEST_CASE(promised_bytes_count_once_whether_or_not_they_are_touched, Alone) {
  const Arena::Lock locked(arena);
  Heap& heap = add_heap();
  const auto observe = [&](size_t driver_free) ARENA_LOCKED {
    device.used = device.capacity - driver_free;
    budget.observe(heap);
  };
  observe(900 * MiB);
  budget.reserve(400 * MiB).commit({.extent = {.size = 700 * MiB},
                                    .granules = std::make_shared<GranuleMap>(700 * MiB, 300 * MiB),
                                    .pool = &heap.pools.spill_pool(700 * MiB)});
  for (const size_t driver_free : {900 * MiB, 700 * MiB, 500 * MiB}) {
    observe(driver_free);
    BOOST_TEST(budget.room(50 * MiB) == 450 * MiB);
  }
  observe(200 * MiB);  // More has gone than was promised, so a neighbour has grown.
  BOOST_TEST(budget.room(50 * MiB) == 150 * MiB);
  BOOST_TEST(budget.room(500 * MiB) == 0U);
}

BOOST_FIXTURE_TEST_CASE(a_reservation_is_not_quoted_or_blamed_on_others_and_goes_back, Alone) {
  const Arena::Lock locked(arena);
  Heap& heap = add_heap();
  size_t quoted = 0;
  {
    const auto reservation = budget.reserve(300 * MiB);
    for (const size_t arrived : {0 * MiB, 300 * MiB}) {
      device.used = arrived;
      budget.quote(heap, {}, 0, 0, quoted);
      BOOST_TEST(quoted == 700 * MiB);
    }
  }
  device.used = 0;
  budget.quote(heap, {}, 0, 0, quoted);
  BOOST_TEST(quoted == 1000 * MiB);
}

BOOST_FIXTURE_TEST_CASE(a_swap_is_not_taken_for_an_exit_and_hides_none, BesideAnother) {
  start_a_swap();
  BOOST_REQUIRE_EQUAL(device.moves, 2U);
  BOOST_TEST(outside_at(880 * MiB) == 200 * MiB);
  BOOST_TEST(outside_at(830 * MiB) == 150 * MiB);
}

BOOST_FIXTURE_TEST_CASE(nor_is_a_demotion_that_is_still_on_its_way, BesideAnother) {
  device.moves_have_arrived = std::make_shared<bool>(false);
  start_a_swap();
  BOOST_REQUIRE_EQUAL(device.moves, 1U);
  for (const size_t used : {900 * MiB, 890 * MiB, 880 * MiB}) {
    BOOST_TEST(outside_at(used) == 200 * MiB);
  }
}

BOOST_FIXTURE_TEST_CASE(nor_is_an_answer_that_a_newer_one_has_overtaken, BesideAnother) {
  device.while_answering = [this] { outside_at(950 * MiB); };  // The job has touched more pages.
  BOOST_TEST(outside_at(900 * MiB) == 200 * MiB);
}

BOOST_AUTO_TEST_CASE(a_request_that_is_inside_the_driver_holds_up_no_other) {
  for (const Pooling pooling : {Pooling::adaptive, Pooling::mapped}) {
    Rig rig({80 * GiB, pooling});
    Address inner = 0;
    bool is_inside = false;
    rig.device.while_allocating = rig.device.while_mapping = [&] {
      if (!std::exchange(is_inside, true)) inner = rig.allocate(2 * GiB);
    };
    const Address outer = rig.allocate(3 * GiB);
    BOOST_TEST((inner != 0 && outer != 0));
    BOOST_TEST((inner + 2 * GiB <= outer || outer + 3 * GiB <= inner));
    BOOST_TEST(rig.invariant());
  }
}

BOOST_AUTO_TEST_CASE(the_last_room_is_given_out_once_and_to_whoever_can_use_it) {
  for (const bool first_fails : {false, true}) {
    Rig rig({.device_bytes = 80 * GiB, .pooling = Pooling::off, .limit = 100 * MiB});
    std::future<Address> second;
    rig.device.while_allocating = [&] {
      second = std::async([&] { return rig.allocate(80 * MiB); });
      BOOST_CHECK(second.wait_for(50ms) == std::future_status::timeout);
      if (first_fails) rig.device.next_error = Status{709};
    };
    BOOST_TEST((rig.allocate(80 * MiB) == 0) == first_fails);
    BOOST_TEST((second.get() != 0) == first_fails);
    BOOST_TEST(rig.device.peak == 80 * MiB);
  }
}

BOOST_AUTO_TEST_CASE(a_thread_shares_the_last_segment_with_the_one_that_got_it) {
  Rig rig({.device_bytes = 2 * MiB});
  rig.device.packs = true;
  std::future<Address> second;
  rig.device.while_allocating = [&] {
    second = std::async([&] { return rig.allocate(1000); });
    second.wait_for(50ms);
  };
  const Address first = rig.allocate(1000);
  BOOST_TEST(second.get() == first + 1024);
}

BOOST_AUTO_TEST_CASE(spare_memory_of_the_drivers_pool_is_stale_after_two_periods_unused) {
  BackendCacheUsage cache;
  cache.update(100 * MiB, 10 * MiB);
  constexpr std::uint64_t period = sizing::sweeps_until_stale / 2;
  BOOST_TEST(cache.age(period) + cache.age(2 * period) == 0U);
  cache.update(100 * MiB, 50 * MiB);
  cache.update(100 * MiB, -50 * MiB);
  BOOST_TEST(cache.age(3 * period) == 40 * MiB);

  cache.trimmed(30 * MiB);
  BOOST_TEST(cache.idle() == 60 * MiB);
  BOOST_TEST((!cache.is_worth_trimming(30 * MiB) && cache.is_worth_trimming(32 * MiB)));
}

BOOST_AUTO_TEST_SUITE_END()
