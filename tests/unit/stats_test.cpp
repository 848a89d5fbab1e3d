// Sites, the timeline and the page map, each against a plain model.
#include <boost/test/unit_test.hpp>
#include <random>

#include "pools/stats/timeline.h"
#include "tests/unit/rig.h"

using namespace spillway;
using namespace spillway::test;
using namespace std::chrono_literals;

BOOST_AUTO_TEST_SUITE(stats)

BOOST_AUTO_TEST_CASE(each_site_knows_what_it_held_at_the_devices_peak) {
  Rig rig({.device_bytes = 256 * MiB}, 64 * MiB);
  std::mt19937 random(1);
  struct Live {
    Address address;
    SiteId site;
    size_t bytes;
  };
  std::vector<Live> live;
  std::map<SiteId, size_t> now;
  std::map<SiteId, size_t> at_peak;
  std::map<SiteId, std::uint64_t> requests;
  size_t total = 0;
  size_t peak = 0;
  for (int step = 0; step < 5000; ++step) {
    if (live.empty() || random() % 100 < 53) {
      const auto site = static_cast<SiteId>(1 + random() % 20);
      const size_t bytes = 1 + random() % (4 * MiB);
      ++requests[site];
      if (const Address address = rig.ask(bytes, {.site = site}).address) {
        live.push_back({address, site, bytes});
        now[site] += bytes;
        total += bytes;
      }
    } else {
      std::swap(live[random() % live.size()], live.back());
      rig.free(live.back().address);
      now[live.back().site] -= live.back().bytes;
      total -= live.back().bytes;
      live.pop_back();
    }
    if (total >= peak) std::tie(peak, at_peak) = std::tie(total, now);
    if (step % 97 != 0) continue;
    for (const SiteUsage& site : rig.allocator.usage().sites) {
      BOOST_REQUIRE(site.bytes_in_use.now == now[site.site]);
      BOOST_REQUIRE(site.bytes_at_peak == at_peak[site.site]);
      BOOST_REQUIRE(site.requests == requests[site.site]);
    }
  }
  BOOST_TEST(rig.allocator.usage().refusals > 0U);
  rig.allocator.drop(rig.heap);
  const std::vector<SiteUsage> sites = rig.allocator.usage().sites;
  BOOST_TEST(sites.size() == 20U);
  for (const SiteUsage& site : sites) BOOST_TEST(site.bytes_leaked == now[site.site]);
}

BOOST_AUTO_TEST_CASE(each_sample_has_the_extremes_of_its_stretch) {
  Timeline timeline;
  std::mt19937 random(2);
  std::vector<std::pair<size_t, size_t>> before_and_after;  // each allocation
  size_t live = 0;
  for (int step = 0; step < 200'000; ++step) {
    const size_t freed = random() % (live + 1);
    const size_t bytes = random() % 1000 == 0 ? random() % GiB : random() % MiB;
    timeline.freed(freed);
    timeline.allocated(bytes);
    before_and_after.emplace_back(live - freed, live - freed + bytes);
    live += bytes - freed;
  }
  const std::vector<Sample> samples = timeline.samples(Sample::Clock::now());
  BOOST_TEST(samples.size() == Timeline::most_samples);
  size_t next = 0;
  size_t carried = 0;
  for (const Sample& sample : samples) {
    size_t low = carried;
    size_t peak = carried;
    for (; next < sample.allocations; ++next) {
      low = std::min(low, before_and_after[next].first);
      peak = std::max(peak, carried = before_and_after[next].second);
    }
    BOOST_REQUIRE(sample.bytes_in_use_low == low);
    BOOST_REQUIRE(sample.bytes_in_use.peak == peak);
  }
  BOOST_TEST(next == before_and_after.size());
}

BOOST_AUTO_TEST_CASE(a_burst_and_a_long_quiet_both_keep_their_detail) {
  Timeline timeline;
  timeline.segment_changed({}, {.device = 4 * MiB, .host = 2 * MiB});
  timeline.allocated(1);
  timeline.segment_changed({.device = 4 * MiB, .host = 2 * MiB}, {});
  for (int step = 0; step < 100'000; ++step) timeline.allocated(1);
  const auto quiet = Sample::Clock::now();
  for (int second = 1; second <= 20'000; ++second) timeline.end_sample(quiet + second * 1s);
  const std::vector<Sample> samples = timeline.samples(quiet + 20'001s);
  const auto later =
      std::ranges::count_if(samples, [&](const Sample& each) { return each.end > quiet; });
  BOOST_TEST((later > 80 && later < 176), later);
  BOOST_TEST(samples.front().bytes_reserved.peak == 4 * MiB);
  BOOST_TEST(samples.front().bytes_spilled.peak == 2 * MiB);
  BOOST_TEST(samples.back().bytes_reserved.peak == 0U);
}

BOOST_AUTO_TEST_CASE(the_fragmentation_map_shows_the_gaps) {
  Rig rig({.device_bytes = GiB, .release_threshold = GiB});
  std::vector<Address> blocks(4);
  for (Address& block : blocks) block = rig.allocate(MiB / 2);
  rig.free(blocks[1]);
  rig.free(blocks[3]);
  rig.allocate(100 * MiB);
  rig.free(rig.allocate(200 * MiB));
  rig.allocate(1000);  // into the last gap

  const std::vector<SegmentUse> pages = map_fragmentation(rig.allocator.arena());
  BOOST_REQUIRE(pages.size() == 3U);
  const std::string full(16, '9');
  BOOST_TEST(pages[0].map == full + std::string(16, '0') + full + '1' + std::string(15, '0'));
  BOOST_TEST(pages[0].bytes_used == MiB + 1024);
  BOOST_TEST((pages[1].map == "9" && pages[1].bytes_used == 100 * MiB));
  BOOST_TEST((pages[2].map == "0" && pages[2].bytes_used == 0));
  BOOST_TEST(rig.allocator.usage().bytes_stranded == MiB - 1024);
}

BOOST_AUTO_TEST_CASE(of_too_many_segments_the_most_stranded_and_the_largest_are_listed) {
  Rig rig({.device_bytes = 16 * GiB});
  for (int block = 0; block < 5000; ++block) rig.allocate(512);
  for (int page = 0; page < 3000; ++page)
    rig.ask(page == 2500 ? 8 * MiB : 2 * MiB, {.unpooled = true});
  const std::vector<SegmentUse> pages = map_fragmentation(rig.allocator.arena());
  BOOST_REQUIRE(pages.size() == FragmentationMap::most_segments);
  BOOST_TEST(std::ranges::count(pages, (size_t{5000} * 512) % (2 * MiB), &SegmentUse::bytes_used) ==
             1);
  BOOST_TEST(std::ranges::count(pages, 8 * MiB, &SegmentUse::bytes_used) == 1);
}

BOOST_AUTO_TEST_CASE(ended_streams_that_hold_nothing_are_folded) {
  Rig rig({GiB});
  for (int id = 2; id <= 1001; ++id) {
    const Address block = rig.allocate(100, rig.allocator.open_account(id, id, "worker"));
    if (id != 7) rig.free(block);
    rig.allocator.close_account(id, "done");
  }
  const DeviceUsage usage = rig.allocator.usage();
  BOOST_TEST(usage.accounts.size() <= Accounts::most_ended + 3);
  BOOST_TEST(usage.requests == 1000U);
  const auto holder = std::ranges::find(usage.accounts, 7U, &Account::id);
  BOOST_REQUIRE(holder != usage.accounts.end());
  BOOST_TEST(holder->bytes_in_use.now == 100U);
}

BOOST_AUTO_TEST_CASE(of_too_many_streams_the_heaviest_and_the_wanted_are_listed_and_all_add_up) {
  Rig rig({80 * GiB});
  size_t total = 0;
  for (int id = 2; id <= 5000; ++id) {
    rig.allocate(id, rig.allocator.open_account(id, id, "worker"));
    total += id;
    if (id % 2 == 0) rig.allocator.close_account(id, "done");
  }
  const DeviceUsage usage = rig.allocator.usage(/*wanted_account=*/3);
  BOOST_REQUIRE(usage.accounts.size() == Accounts::most_listed);
  BOOST_TEST(usage.accounts[0].name == "other streams");
  BOOST_TEST(usage.accounts[1].id == 3U);
  BOOST_TEST(usage.accounts[2].id == 5000U - (Accounts::most_listed - 3));
  size_t listed = 0;
  for (const Account& account : usage.accounts) listed += account.bytes_in_use.now;
  BOOST_TEST(listed == total);
  BOOST_TEST(usage.pools.of(PoolKind::small).blocks.bytes_in_use == total);
  BOOST_TEST(usage.requests == 4999U);
}

BOOST_AUTO_TEST_SUITE_END()
