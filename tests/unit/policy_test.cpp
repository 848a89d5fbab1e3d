// Which pool serves a request, which pages it gets, and when they go back.
#include <boost/test/unit_test.hpp>

#include "tests/unit/fake_device.h"

using namespace spillway;
using test::Rig;

BOOST_AUTO_TEST_SUITE(policy)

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

BOOST_AUTO_TEST_CASE(small_requests_fill_a_page_before_they_take_another) {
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

BOOST_AUTO_TEST_CASE(outgrown_pages_serve_nothing_more_and_go_back_as_they_empty) {
  Rig rig({80 * GiB});
  const Address early = rig.allocate(2 * MiB);
  rig.allocate(100 * MiB);
  BOOST_TEST(rig.device.used == 132 * MiB);
  rig.allocate(2 * MiB);
  BOOST_TEST(rig.device.used == 232 * MiB);
  rig.free(early);
  BOOST_TEST(rig.device.used == 200 * MiB);
}

BOOST_AUTO_TEST_CASE(an_exclusive_page_is_reused_with_at_most_an_eighth_of_padding) {
  Rig rig({80 * GiB, Pooling::exclusive});
  const Address page = rig.allocate(90 * MiB);
  rig.free(page);
  BOOST_TEST(rig.allocate(79 * MiB) != page);
  BOOST_TEST(rig.allocate(91 * MiB) != page);
  BOOST_TEST(rig.allocate(80 * MiB) == page);
}

BOOST_AUTO_TEST_CASE(with_pooling_off_every_request_reaches_the_source) {
  Rig rig({GiB, Pooling::off});
  for (int request = 0; request < 10; ++request) rig.free(rig.allocate(1000));
  BOOST_TEST(rig.device.acquired == 10U);
  BOOST_TEST(rig.device.used == 0U);
  BOOST_TEST(rig.pool(PoolKind::unpooled).largest_alloc == 1000U);
}

BOOST_AUTO_TEST_CASE(the_longest_idle_pages_go_back_but_only_after_a_frees_own_wait) {
  Rig rig({80 * GiB, Pooling::exclusive});
  const Address oldest = rig.allocate(100 * MiB);
  const Address newer = rig.allocate(50 * MiB);
  rig.free(oldest);
  rig.free(newer);
  const Address last = rig.allocate(150 * MiB);
  BOOST_TEST(rig.device.used == 300 * MiB);
  BOOST_TEST(rig.device.waits == 2U);
  rig.free(last);  // The budget is 1.1 x 150 + 64 MiB.
  BOOST_TEST(!rig.device.extents.contains(oldest));
  BOOST_TEST(rig.device.used == 200 * MiB);
}

BOOST_AUTO_TEST_CASE(slicing_resumes_once_a_quote_has_lapsed) {
  Rig rig({80 * GiB});
  rig.quote();
  for (unsigned frees = 0; frees < 1024; ++frees) rig.free(rig.allocate(3 * MiB));
  BOOST_TEST(rig.pool(PoolKind::adaptive).pages.peak == 0U);
  rig.allocate(3 * MiB);
  BOOST_TEST(rig.pool(PoolKind::adaptive).pages.peak == 1U);
}

BOOST_AUTO_TEST_CASE(a_quote_stands_while_the_device_is_half_full) {
  Rig rig({80 * GiB});
  rig.quote();
  rig.allocate(40 * GiB);
  for (unsigned frees = 0; frees < 3000; ++frees) rig.free(rig.allocate(3 * MiB));
  BOOST_TEST(rig.pool(PoolKind::adaptive).pages.peak == 0U);
}

BOOST_AUTO_TEST_CASE(ended_streams_that_hold_nothing_are_folded) {
  Rig rig({GiB});
  for (int id = 2; id <= 1001; ++id) {
    const Address block = rig.allocate(100, rig.allocator.open_stream(id, id, "worker"));
    if (id != 7) rig.free(block);
    rig.allocator.close_stream(id, "done");
  }
  const DeviceUsage usage = rig.allocator.usage();
  BOOST_TEST(usage.streams.size() <= Accounts::most_ended_streams + 3);
  BOOST_TEST(usage.requests == 1000U);
  const auto holder = std::ranges::find(usage.streams, 7U, &StreamUsage::id);
  BOOST_REQUIRE(holder != usage.streams.end());
  BOOST_TEST(holder->bytes_in_use.now == 100U);
}

BOOST_AUTO_TEST_SUITE_END()
