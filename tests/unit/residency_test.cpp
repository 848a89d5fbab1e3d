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

/// A toy planner: it swaps every other granule of the device's part with one on the host.
std::vector<Move> plan_stripes(const Situation& situation) {
  std::vector<Move> moves;
  for (const MovableSegment& segment : situation.segments) {
    for (const bool to_host : {true, false}) {
      for (size_t at = to_host ? 1 : 0; at < segment.granules->count(); at += 2) {
        if (segment.granules->is_on_host(at) != to_host) add_to_plan(moves, segment, at, to_host);
      }
    }
  }
  return moves;
}

/// One block of eight granules, of which the first four are on the device.
struct Halves : Rig {
  Halves() : Rig({.device_bytes = GiB, .limit = 8 * MiB}, unlimited) {}

  /// A letter for each granule: `D` or `H` where it lies, and `d` or `h` where it is going.
  std::string places() {
    const Arena::Lock locked(allocator.arena());
    const GranuleMap& map = *allocator.arena().segments.find(block)->granules;
    std::string letters;
    for (size_t at = 0; at < map.count(); ++at) letters += "DHdh"[static_cast<int>(map.place(at))];
    return letters;
  }

  std::string places_by_the_driver() const {
    std::string letters;
    for (const bool on_host : device.spills.at(block)) letters += on_host ? 'H' : 'D';
    return letters;
  }

  Address block = allocate(16 * MiB);
};

}  // namespace

BOOST_AUTO_TEST_SUITE(residency)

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

BOOST_FIXTURE_TEST_CASE(a_new_planner_needs_no_change_to_the_library, Halves) {
  BOOST_TEST(places() == "DDDDHHHH");
  allocator.follow(plan_stripes);
  BOOST_TEST(places() == "DHDHDHDH");
  BOOST_TEST(places_by_the_driver() == "DHDHDHDH");
  const DeviceUsage usage = allocator.usage();
  BOOST_TEST((usage.bytes_promoted == 4 * MiB && usage.bytes_demoted == 4 * MiB));
  BOOST_TEST((usage.bytes_reserved.peak == 8 * MiB && invariant()));
}

BOOST_FIXTURE_TEST_CASE(nothing_takes_the_room_of_a_granule_that_is_still_leaving, Halves) {
  const auto have_left = device.moves_have_arrived = std::make_shared<bool>(false);
  allocator.follow(plan_stripes);
  BOOST_TEST((allocator.advance_moves() && !*have_left));  // Waiting would have set it.
  BOOST_TEST(places() == "DhDhHHHH");
  BOOST_TEST(quote() == 0U);

  *have_left = true;
  const auto have_come = device.moves_have_arrived = std::make_shared<bool>(false);
  BOOST_TEST(allocator.advance_moves());
  BOOST_TEST(places() == "DHDHdHdH");
  *have_come = true;
  BOOST_TEST(!allocator.advance_moves());
  BOOST_TEST((places() == "DHDHDHDH" && invariant()));
}

BOOST_FIXTURE_TEST_CASE(room_that_a_failed_promotion_has_left_is_not_made_again, Halves) {
  device.while_moving = [this] { device.while_moving = [this] { device.moves_to_fail = 1; }; };
  allocator.follow([](const Situation& situation) {
    const auto& [base, serial, granules] = situation.segments.front();
    return std::vector<Move>{{base, serial, {0, 2 * MiB}, true},
                             {base, serial, {8 * MiB, 2 * MiB}, false},
                             {base, serial, {2 * MiB, 4 * MiB}, true},
                             {base, serial, {10 * MiB, 4 * MiB}, false}};
  });
  BOOST_TEST(places() == "HDHDHDDH");
}

BOOST_FIXTURE_TEST_CASE(the_mover_refuses_moves_that_are_wrong_or_have_no_room, Halves) {
  allocator.follow([](const Situation& situation) {
    const auto& [base, serial, granules] = situation.segments.front();
    return std::vector<Move>{
        {base, serial, {6 * MiB, 4 * MiB}, true},    // Half of it is there already.
        {base, serial, {0, MiB}, true},              // It is no whole granule.
        {base, serial + 1, {0, 2 * MiB}, true},      // It was meant for an earlier segment.
        {base, serial, {14 * MiB, 4 * MiB}, false},  // It runs past the end.
        {base, serial, {8 * MiB, 2 * MiB}, false}};  // The device is at its limit.
  });
  BOOST_TEST((device.moves == 0U && places() == "DDDDHHHH"));
}

BOOST_FIXTURE_TEST_CASE(a_block_may_be_freed_while_its_granules_are_on_their_way, Halves) {
  const auto have_left = device.moves_have_arrived = std::make_shared<bool>(false);
  allocator.follow(plan_stripes);
  free(block);
  *have_left = true;
  BOOST_TEST(!allocator.advance_moves());
  BOOST_TEST(allocator.usage().bytes_reserved.now + allocator.usage().bytes_spilled.now == 0U);
}

BOOST_FIXTURE_TEST_CASE(memory_follows_a_limit_that_changes, Halves) {
  BOOST_TEST(set_limit(3 * MiB) == 0U);
  BOOST_TEST(places() == "DHHHHHHH");
  BOOST_TEST(set_limit(12 * MiB) == 0U);
  BOOST_TEST(places() == "DDDDDDHH");
  set_limit(unlimited);
  BOOST_TEST(places_by_the_driver() == "DDDDDDDD");
}

BOOST_FIXTURE_TEST_CASE(a_limit_that_a_failed_move_has_missed_is_met_by_a_sweep, Halves) {
  device.moves_to_fail = 100;
  BOOST_TEST(set_limit(4 * MiB) == 4 * MiB);
  device.moves_to_fail = 0;
  sweep();
  BOOST_TEST(places() == "DDHHHHHH");
}

BOOST_AUTO_TEST_CASE(a_lower_limit_takes_the_cache_and_says_how_much_cannot_move) {
  Rig rig({GiB}, unlimited);
  rig.allocate(100 * MiB);
  rig.free(rig.allocate(200 * MiB));
  BOOST_TEST(rig.set_limit(60 * MiB) == 40 * MiB);
  BOOST_TEST(rig.device.used == 100 * MiB);
  BOOST_TEST(rig.ask(20 * MiB).host_bytes == 20 * MiB);
}

BOOST_AUTO_TEST_SUITE_END()
