// What must hold for every pool. Each case runs under each value of SPILLWAY_POOL.
#include <boost/mpl/list.hpp>
#include <boost/test/unit_test.hpp>
#include <random>
#include <thread>

#include "tests/unit/rig.h"

using namespace spillway;
using test::Rig;

// These name the cases, so they are in no namespace.
struct adaptive : std::integral_constant<Pooling, Pooling::adaptive> {};
struct exclusive : std::integral_constant<Pooling, Pooling::exclusive> {};
struct off : std::integral_constant<Pooling, Pooling::off> {};
struct async : std::integral_constant<Pooling, Pooling::async> {};
struct mapped : std::integral_constant<Pooling, Pooling::mapped> {};
using Poolings = boost::mpl::list<adaptive, exclusive, off, async, mapped>;

namespace {

constexpr std::array<size_t, 4> sizes_for_each_pool{100, 1 * MiB, 3 * MiB, 100 * MiB};

size_t any_size(std::mt19937_64& random) { return 1 + random() % (size_t{1} << random() % 27); }

/// The live blocks, and the rules that a new one must keep.
class Model {
 public:
  void add(const test::FakeDevice& device, Address base, size_t size) {
    BOOST_REQUIRE_EQUAL(base % (size > MiB ? 64 * KiB : 512), 0);
    for (Address at = std::prev(device.extents.upper_bound(base))->first; at < base + size;) {
      at = device.extents.at(at).end();  // Only granules adjoin like this.
    }
    const auto above = sizes_.lower_bound(base);
    BOOST_REQUIRE(above == sizes_.end() || above->first >= base + size);
    BOOST_REQUIRE(above == sizes_.begin() ||
                  std::prev(above)->first + std::prev(above)->second <= base);
    sizes_[base] = size;
    bytes_ += size;
  }

  Address remove_one(std::mt19937_64& random) {
    const auto chosen = std::next(sizes_.begin(), static_cast<long>(random() % sizes_.size()));
    bytes_ -= chosen->second;
    return sizes_.extract(chosen).key();
  }

  size_t bytes() const { return bytes_; }

 private:
  std::map<Address, size_t> sizes_;
  size_t bytes_ = 0;
};

void require_nothing_held(Rig& rig) {
  rig.allocator.trim();
  BOOST_TEST(rig.invariant());
  BOOST_TEST(rig.device.extents.empty());
  BOOST_TEST(rig.device.bad_releases == 0U);
  BOOST_TEST(rig.allocator.usage().bytes_in_use.now == 0U);
  BOOST_TEST(rig.allocator.usage().bytes_reserved.now == 0U);
}

void run_random_program(Rig& rig, std::mt19937_64& random) {
  Model model;
  rig.device.packs = true;
  for (int step = 0; step < 3000; ++step) {
    const bool filling = step / 500 % 2 == 0;
    if (model.bytes() > 0 && random() % 10 < (filling ? 3 : 7)) {
      rig.free(model.remove_one(random));
    } else {
      const size_t size = any_size(random);
      const auto mode = static_cast<Mode>(random() % 8 == 0 ? random() % 3 : 0);
      if (const Address base = rig.allocate(size, mode)) model.add(rig.device, base, size);
    }
    BOOST_REQUIRE_LE(rig.device.used + rig.device.slack + rig.device.promised, rig.device.capacity);
    if (step % 16 != 0) continue;
    if (random() % 100 == 0) rig.quote();
    if (random() % 4 == 0) rig.sweep();
    if (random() % 4 == 0) *rig.device.queue_work() = random() % 2 == 0;
    const DeviceUsage usage = rig.allocator.usage();
    BOOST_REQUIRE(rig.invariant());
    BOOST_REQUIRE_EQUAL(usage.bytes_in_use.now, model.bytes());
    BOOST_REQUIRE_EQUAL(usage.bytes_reserved.now, rig.device.used + rig.device.promised);
    BOOST_REQUIRE_EQUAL(usage.bytes_spilled.now, rig.device.on_host);
  }
  while (model.bytes() > 0) rig.free(model.remove_one(random));
}

}  // namespace

BOOST_AUTO_TEST_SUITE(conformance)

BOOST_AUTO_TEST_CASE_TEMPLATE(random_programs_keep_every_invariant, Pools, Poolings) {
  std::mt19937_64 random(3);
  for (const size_t device_bytes : {64 * MiB, 512 * MiB, 80 * GiB}) {
    for (const size_t host_bytes : {size_t{0}, 256 * MiB}) {
      Rig rig({device_bytes, Pools::value}, host_bytes);
      run_random_program(rig, random);
      require_nothing_held(rig);
    }
  }
}

BOOST_AUTO_TEST_CASE_TEMPLATE(so_do_they_with_other_settings, Pools, Poolings) {
  std::mt19937_64 random(7);
  for (int round = 0; round < 8; ++round) {
    AllocatorOptions options{(round < 4 ? 512 : 80 * 1024) * MiB, Pools::value};
    if (round % 2 == 0) options.freeing = Freeing::deferred;
    if (round % 4 < 2 && Pools::value != Pooling::exclusive && Pools::value != Pooling::off)
      options.initial_size = 1 + random() % (400 * MiB);
    if (round % 3 == 0) options.release_threshold = random() % (100 * MiB);
    Rig rig(options, 256 * MiB);
    run_random_program(rig, random);
    require_nothing_held(rig);
  }
}

BOOST_AUTO_TEST_CASE_TEMPLATE(a_deferred_block_is_not_reused_before_its_work_ends, Pools,
                              Poolings) {
  std::mt19937_64 random(8);
  Rig rig({.device_bytes = 512 * MiB, .pooling = Pools::value, .freeing = Freeing::deferred},
          unlimited);
  std::vector<std::pair<Address, size_t>> live;
  std::list<std::tuple<Address, size_t, std::shared_ptr<bool>>> bound;
  for (int step = 0; step < 4000; ++step) {
    if (!bound.empty() && random() % 3 == 0) *std::get<2>(bound.front()) = true;
    if (random() % 20 == 0) rig.sweep();
    if (live.size() > random() % 60) {
      std::swap(live[random() % live.size()], live.back());
      bound.emplace_back(live.back().first, live.back().second, rig.device.queue_work());
      rig.free(live.back().first);
      live.pop_back();
    } else {
      const size_t size = any_size(random);
      live.emplace_back(rig.allocate(size), size);
    }
    bound.remove_if([](const auto& each) { return *std::get<2>(each); });
    for (const auto& [base, size, over] : bound) {
      BOOST_REQUIRE(rig.locate(base).has_value());  // Its page is still there.
      BOOST_REQUIRE(live.empty() || live.back().first + live.back().second <= base ||
                    base + size <= live.back().first);
    }
  }
  for (const auto& [base, size] : live) rig.free(base);
  BOOST_TEST(rig.device.waits == 0U);
  require_nothing_held(rig);
}

BOOST_AUTO_TEST_CASE_TEMPLATE(threads_share_a_short_device, Pools, Poolings) {
  Rig rig({.device_bytes = GiB, .pooling = Pools::value, .limit = 128 * MiB}, unlimited);
  std::atomic<int> failures = 0;
  const auto work = [&](int id) {
    std::mt19937_64 random(id);
    Account& account = rig.allocator.open_account(id, id, "worker");
    std::array<Address, 20> slots{};
    const auto free = [&](Address slot) {
      failures += slot != 0 && rig.allocator.free(slot) != Status::ok;
    };
    for (int step = 0; step < 3000; ++step) {
      Address& slot = slots[random() % slots.size()];
      free(slot);
      slot = rig.allocate(any_size(random), account);
      failures += slot == 0;
    }
    std::ranges::for_each(slots, free);
  };
  { const std::array threads{std::jthread(work, 2), std::jthread(work, 3), std::jthread(work, 4)}; }
  BOOST_TEST(failures == 0);
  BOOST_TEST(rig.device.peak <= 128 * MiB);
  BOOST_TEST(rig.allocator.usage().requests == 9000U);
  require_nothing_held(rig);
}

BOOST_AUTO_TEST_CASE_TEMPLATE(a_block_is_not_reused_while_its_free_waits, Pools, Poolings) {
  for (const size_t size : sizes_for_each_pool) {
    Rig rig({GiB, Pools::value});
    const Address first = rig.allocate(size);
    Address second = 0;
    rig.device.while_waiting = [&] {
      second = rig.allocate(size);  // This would hang if the arena lock were held.
      return Status::ok;
    };
    rig.free(first);
    BOOST_TEST(second != 0U);
    BOOST_TEST(second != first);
  }
}

BOOST_AUTO_TEST_CASE_TEMPLATE(no_block_is_reused_while_its_free_is_pending, Pools, Poolings) {
  std::mt19937_64 random(5);
  Rig rig({256 * MiB, Pools::value}, unlimited);
  std::map<Address, size_t> live;
  std::vector<std::tuple<Address, size_t, std::shared_ptr<bool>>> bound;
  auto waited = std::make_shared<bool>();
  bool may_wait = true;
  rig.device.while_waiting = [&] {
    if (may_wait) *std::exchange(waited, std::make_shared<bool>()) = true;
    return may_wait ? Status::ok : Status::cannot_wait;
  };
  for (int step = 0; step < 6000; ++step) {
    if (random() % 50 == 0) may_wait = !may_wait;
    if (!bound.empty() && random() % 8 == 0) {
      const auto& over = std::get<2>(bound[random() % bound.size()]);
      if (over != waited) *over = true;
    }
    if (live.size() > random() % 60) {
      const auto [base, size] = *std::next(live.begin(), static_cast<long>(random() % live.size()));
      live.erase(base);
      bound.emplace_back(base, size, waited);
      if (random() % 2 == 0) {
        std::get<2>(bound.back()) = rig.free_behind_fence(base);
      } else {
        rig.free(base);
      }
      continue;
    }
    const size_t size = any_size(random);
    const Address base = rig.allocate(size);
    live[base] = size;
    std::erase_if(bound, [](const auto& each) { return *std::get<2>(each); });
    for (const auto& [other, other_size, over] : bound) {
      BOOST_REQUIRE(base + size <= other || other + other_size <= base);
    }
    BOOST_REQUIRE(step % 16 != 0 || rig.invariant());
  }
  may_wait = true;
  for (const auto& [base, size] : live) rig.free(base);
  require_nothing_held(rig);
}

BOOST_AUTO_TEST_CASE_TEMPLATE(every_address_is_located_in_its_own_block, Pools, Poolings) {
  std::mt19937_64 random(6);
  Rig rig({64 * MiB, Pools::value}, unlimited);
  std::map<Address, size_t> blocks;
  for (int count = 0; count < 600; ++count) {
    const size_t size = any_size(random) / 16 + 1;
    blocks[rig.allocate(size)] = size;
  }
  for (auto& [base, size] : blocks) {
    if (random() % 3 != 0) continue;
    rig.free_behind_fence(base);
    size = 0;
  }
  for (const auto& [base, size] : blocks) {
    for (const size_t offset : {size_t{0}, size / 2, size - (size > 0), size}) {
      if (offset == size && size > 0 && size % 512 == 0) continue;  // The next block starts there.
      const Location found = rig.locate(base + offset).value_or(Location{});
      BOOST_REQUIRE_EQUAL(found.base, offset < size ? base : 0);
      BOOST_REQUIRE_EQUAL(found.size, offset < size ? size : 0);
    }
  }
}

BOOST_AUTO_TEST_CASE_TEMPLATE(a_failed_wait_leaves_the_block_allocated, Pools, Poolings) {
  Rig rig({GiB, Pools::value});
  const Address block = rig.allocate(100);
  rig.device.while_waiting = [] { return Status{700}; };
  BOOST_CHECK(rig.allocator.free(block) == Status{700});
  BOOST_TEST(rig.allocator.usage().bytes_in_use.now == 100U);
  rig.device.while_waiting = {};
  rig.free(block);
  require_nothing_held(rig);
}

BOOST_AUTO_TEST_CASE_TEMPLATE(wrong_frees_change_nothing, Pools, Poolings) {
  for (const size_t size : sizes_for_each_pool) {
    Rig rig({GiB, Pools::value});
    const Address first = rig.allocate(size);
    const Address second = rig.allocate(size);
    BOOST_CHECK(rig.allocator.free(second + 64) == Status::no_such_block);
    BOOST_CHECK(rig.allocator.free(4096) == Status::not_ours);
    rig.free(first);
    const bool page_is_ours = rig.device.extents.contains(first);
    BOOST_CHECK(rig.allocator.free(first) ==
                (page_is_ours ? Status::no_such_block : Status::not_ours));
    BOOST_TEST(rig.allocator.usage().bytes_in_use.now == size);
  }
}

BOOST_AUTO_TEST_CASE_TEMPLATE(the_drivers_own_errors_reach_the_caller, Pools, Poolings) {
  Rig rig({GiB, Pools::value}, unlimited);
  rig.device.next_error = Status{709};
  BOOST_CHECK(rig.allocator.allocate_slowly({rig.heap, rig.account, 3 * MiB}).status ==
              Status{709});
  require_nothing_held(rig);
}

BOOST_AUTO_TEST_CASE_TEMPLATE(an_ended_context_frees_no_device_segment_again, Pools, Poolings) {
  Rig rig({256 * MiB, Pools::value}, unlimited);
  const Address block = rig.allocate(1000);
  rig.free(rig.allocate(3 * MiB));
  rig.allocate(300 * MiB);
  rig.device.end_context();
  rig.allocator.drop(rig.heap);

  BOOST_TEST(rig.device.bad_releases == 0U);
  BOOST_TEST(rig.device.on_host == 0U);
  BOOST_TEST(rig.allocator.usage().bytes_leaked == 1000 + 300 * MiB);
  BOOST_TEST(rig.allocator.usage().bytes_reserved.now == 0U);
  BOOST_CHECK(rig.allocator.free(block) == Status::not_ours);
  BOOST_TEST(rig.allocate(1000) != 0U);
  BOOST_TEST(rig.invariant());
}

BOOST_AUTO_TEST_CASE_TEMPLATE(a_context_may_end_while_a_free_waits, Pools, Poolings) {
  Rig rig({GiB, Pools::value});
  rig.device.while_waiting = [&] {
    rig.device.end_context();
    rig.allocator.drop(rig.heap);
    return Status::ok;
  };
  rig.free(rig.allocate(1000));
  BOOST_TEST(rig.invariant());
  BOOST_TEST(rig.allocator.usage().bytes_in_use.now == 0U);
  BOOST_TEST(rig.allocator.usage().bytes_leaked == 1000U);  // The context ended first.
}

BOOST_AUTO_TEST_CASE_TEMPLATE(all_that_was_quoted_can_be_had_without_spilling, Pools, Poolings) {
  std::mt19937_64 random(4);
  for (int round = 0; round < 60; ++round) {
    Rig rig({(1 + random() % 16) * GiB, Pools::value}, unlimited);
    for (int step = 0; step < 40; ++step) {  // leaves idle pages, and pages with gaps
      const Address block = rig.allocate(any_size(random));
      if (random() % 4 != 0) rig.free(block);
    }
    size_t left = rig.quote();
    BOOST_REQUIRE_GT(left, rig.device.capacity / 2);
    while (left > 0) {
      const size_t size = std::min(left, MiB + 1 + random() % (size_t{1} << (20 + random() % 9)));
      const Address block = rig.allocate(size);
      if (random() % 4 == 0) {
        rig.free(block);
      } else {
        left -= sizing::footprint(size);
      }
    }
    BOOST_REQUIRE_EQUAL(rig.pool(PoolKind::spill).segments.peak, 0);
    BOOST_REQUIRE_EQUAL(rig.allocator.usage().refusals, 0);
  }
}

BOOST_AUTO_TEST_SUITE_END()
