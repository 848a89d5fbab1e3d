// Which pool serves a request, and which pages it gets.
#include <boost/test/unit_test.hpp>
#include <random>

#include "tests/unit/rig.h"

using namespace spillway;
using test::Rig;

BOOST_AUTO_TEST_SUITE(sizing_rules)

BOOST_AUTO_TEST_CASE(requests_are_routed_by_size_and_pressure) {
  const sizing::Pressure roomy{.capacity = 64 * GiB};
  const sizing::Pressure crowded{.capacity = 64 * GiB, .peak_held = 39 * GiB};
  const sizing::Pressure quoted{.capacity = 64 * GiB, .quoted = true};
  BOOST_CHECK(sizing::route(MiB, roomy) == PoolKind::small);
  BOOST_CHECK(sizing::route(MiB + 1, roomy) == PoolKind::adaptive);
  BOOST_CHECK(sizing::route(GiB, roomy) == PoolKind::adaptive);
  BOOST_CHECK(sizing::route(GiB + 1, roomy) == PoolKind::exclusive);
  BOOST_CHECK(sizing::route(8 * MiB, crowded) == PoolKind::adaptive);
  BOOST_CHECK(sizing::route(8 * MiB + 1, crowded) == PoolKind::exclusive);
  BOOST_CHECK(sizing::route(MiB, quoted) == PoolKind::small);
  BOOST_CHECK(sizing::route(MiB + 1, quoted) == PoolKind::exclusive);
}

BOOST_AUTO_TEST_CASE(the_automatic_headroom_grows_while_spilling) {
  BOOST_TEST(sizing::automatic_headroom(80 * GiB, false) == 512 * MiB);
  BOOST_TEST(sizing::automatic_headroom(80 * GiB, true) == GiB);
  BOOST_TEST(sizing::automatic_headroom(1000 * MiB, false) == 10 * MiB);
  BOOST_TEST(sizing::automatic_headroom(1000 * MiB, true) == 50 * MiB);
}

BOOST_AUTO_TEST_CASE(small_requests_fill_a_segment_before_they_take_another) {
  Rig rig({GiB});
  for (int block = 0; block < 4096; ++block) rig.allocate(500);
  BOOST_TEST(rig.device.used == 2 * MiB);
  BOOST_TEST(rig.pool(PoolKind::small).blocks.bytes_padding == 4096U * 12);
  rig.allocate(1);
  BOOST_TEST(rig.device.used == 4 * MiB);
}

BOOST_AUTO_TEST_CASE(freed_neighbours_merge_and_the_best_fit_wins) {
  Rig rig({80 * GiB});
  std::array<Address, 8> blocks{};
  for (Address& block : blocks) block = rig.allocate(4 * MiB);
  for (const int freed : {0, 2, 1, 5}) rig.free(blocks[freed]);
  BOOST_TEST(rig.allocator.usage().largest_free_block == 12 * MiB);
  BOOST_TEST(rig.allocate(3 * MiB) == blocks[5]);
  BOOST_TEST(rig.allocate(12 * MiB) == blocks[0]);
  BOOST_TEST(rig.device.acquired == 1U);
}

BOOST_AUTO_TEST_CASE(pages_follow_the_largest_request_and_older_ones_still_serve) {
  Rig rig({80 * GiB});
  const Address early = rig.allocate(2 * MiB);
  rig.allocate(100 * MiB);
  BOOST_TEST(rig.allocate(30 * MiB) == early + 2 * MiB);
  BOOST_TEST(rig.device.used == 132 * MiB);
  rig.allocate(30 * MiB);
  BOOST_TEST(rig.device.used == 222 * MiB);  // Three such requests fit in 100 MiB.
}

BOOST_AUTO_TEST_CASE(every_segment_size_fits_its_request_and_stays_in_proportion) {
  std::mt19937_64 random(9);
  for (int round = 0; round < 20'000; ++round) {
    const size_t capacity = (1 + random() % 1024) << (20 + random() % 10);
    const sizing::Pressure device{.capacity = capacity, .held = random() % capacity};
    const size_t request = MiB + 1 + random() % (MiB << random() % 11);
    const size_t size = sizing::adaptive_segment_size(request, 0, device);
    BOOST_REQUIRE(size >= request && size % sizing::granule == 0);
    BOOST_REQUIRE(size <= std::max(sizing::footprint(request),
                                   std::max(capacity / 32, 16 * MiB) + sizing::granule));
    const size_t small = sizing::small_segment_size(device.held, device);
    BOOST_REQUIRE(small % sizing::granule == 0 && small >= sizing::granule);
    BOOST_REQUIRE(small <= std::max(sizing::granule, std::min(capacity / 64, 32 * MiB)));
  }
}

BOOST_AUTO_TEST_CASE(the_number_of_segments_grows_far_more_slowly_than_what_is_live) {
  for (const size_t size : {100 * KiB, 5 * MiB}) {
    Rig rig({80 * GiB});
    for (size_t live = 0; live < 40'000 * size / 10; live += size) rig.allocate(size);
    BOOST_TEST(rig.device.acquired < 100U);
    BOOST_TEST(rig.device.used < 4400 * size);
  }
}

BOOST_AUTO_TEST_CASE(a_large_request_takes_a_gap_before_a_new_segment_unless_it_was_quoted) {
  for (const bool quoted : {false, true}) {
    Rig rig({4 * GiB});
    const Address page = rig.allocate(60 * MiB);
    rig.allocate(3 * GiB);  // Now the device is crowded.
    rig.free(page);
    if (quoted) rig.quote();
    BOOST_TEST((rig.allocate(20 * MiB) == page) == !quoted);
  }
}

BOOST_AUTO_TEST_CASE(an_exclusive_segment_is_reused_with_at_most_an_eighth_of_padding) {
  Rig rig(
      {.device_bytes = 80 * GiB, .pooling = Pooling::exclusive, .release_threshold = unlimited});
  const Address page = rig.allocate(90 * MiB);
  rig.free(page);
  BOOST_TEST(rig.allocate(79 * MiB) != page);
  BOOST_TEST(rig.allocate(91 * MiB) != page);
  BOOST_TEST(rig.allocate(80 * MiB) == page);
}

BOOST_AUTO_TEST_CASE(a_huge_blocks_padding_stays_countable) {
  Rig rig({1024 * GiB});
  rig.free(rig.allocate(100 * GiB));
  rig.allocate(92 * GiB);
  BOOST_TEST(rig.allocator.usage().bytes_in_use.now == 92 * GiB);
}

BOOST_AUTO_TEST_CASE(the_initial_segment_serves_every_size_to_its_last_byte) {
  Rig rig({.device_bytes = 8 * GiB, .initial_size = GiB});
  const Address base = rig.allocate(100);
  BOOST_TEST(rig.allocate(GiB - 64 * KiB) == base + 64 * KiB);
  BOOST_TEST(rig.allocate(64 * KiB - 512) == base + 512);
  BOOST_TEST(rig.device.used == GiB);
  rig.allocate(3 * MiB);
  BOOST_TEST(rig.device.used < GiB + 100 * MiB);  // It sets no size for later pages.
}

BOOST_AUTO_TEST_CASE(the_initial_segment_shrinks_to_the_room_and_comes_again_after_a_reset) {
  Rig rig({.device_bytes = GiB, .limit = 100 * MiB, .initial_size = 300 * MiB});
  for (int lifetime = 0; lifetime < 2; ++lifetime) {
    BOOST_TEST(rig.ask(100, {}).initial_shortfall == 200 * MiB);
    BOOST_TEST(rig.allocator.usage().bytes_reserved.now == 100 * MiB);
    rig.allocator.drop(rig.heap);
  }
}

BOOST_AUTO_TEST_CASE(with_pooling_off_every_request_reaches_the_driver) {
  Rig rig({GiB, Pooling::off});
  for (int request = 0; request < 10; ++request) rig.free(rig.allocate(1000));
  BOOST_TEST(rig.device.acquired == 10U);
  BOOST_TEST(rig.device.used == 0U);
  BOOST_TEST(rig.pool(PoolKind::unpooled).largest_alloc == 1000U);
}

BOOST_AUTO_TEST_CASE(slicing_resumes_once_a_quote_has_lapsed) {
  Rig rig({80 * GiB});
  rig.quote();
  for (unsigned frees = 0; frees < 1024; ++frees) rig.free(rig.allocate(3 * MiB));
  BOOST_TEST(rig.pool(PoolKind::adaptive).segments.peak == 0U);
  rig.allocate(3 * MiB);
  BOOST_TEST(rig.pool(PoolKind::adaptive).segments.peak == 1U);
}

BOOST_AUTO_TEST_CASE(a_quote_stands_while_the_device_is_half_full) {
  Rig rig({80 * GiB});
  rig.quote();
  rig.allocate(40 * GiB);
  for (unsigned frees = 0; frees < 3000; ++frees) rig.free(rig.allocate(3 * MiB));
  BOOST_TEST(rig.pool(PoolKind::adaptive).segments.peak == 0U);
}

BOOST_AUTO_TEST_SUITE_END()
