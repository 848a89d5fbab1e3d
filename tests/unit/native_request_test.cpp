// Requests that the driver serves itself, under the same budget as the pools.
#include <boost/test/unit_test.hpp>
#include <future>

#include "tests/unit/rig.h"

using namespace spillway;
using test::Rig;

namespace {

/// As `cuMemCreate`: it takes from the fake device, and can be split anywhere.
struct FakeHandle final : StreamOrderedSource {
  FakeHandle(Rig& rig, size_t bytes, Call call = Call::physical)
      : rig(rig), block{&rig.account, bytes, call} {}

  Outcome ask(const AllocOptions& options = {}) {
    const NativeCall call{block, &rig.heap, options};
    return block.call == Call::async ? rig.allocator.allocate_stream_ordered(*this, call)
                                     : rig.allocator.allocate_native(*this, call);
  }

  Status take(size_t bytes) {
    const Status status = rig.device.check(bytes);
    if (status == Status::ok) rig.device.charge(bytes);
    return status;
  }

  Status allocate() override { return take(block.bytes); }
  bool may_spill() const noexcept override { return block.call == Call::physical; }
  bool accepts_stand_in() const noexcept override { return true; }
  Address address() const noexcept override { return 0; }
  size_t reusable() const noexcept override { return 0; }
  bool undo() noexcept override { return false; }
  Status spill(size_t& device_bytes, std::string& /*why_not*/) override {
    return may_spill() ? take(device_bytes) : Status::out_of_memory;
  }

  Rig& rig;
  NativeBlock block;
};

}  // namespace

BOOST_AUTO_TEST_SUITE(native_request)

BOOST_AUTO_TEST_CASE(the_pools_and_native_blocks_share_one_limit) {
  Rig rig({.device_bytes = 80 * GiB, .limit = 100 * MiB}, unlimited);
  rig.allocate(40 * MiB, Mode::dedicated);
  FakeHandle first(rig, 40 * MiB);
  BOOST_TEST(first.ask().host_bytes == 0U);
  BOOST_TEST(FakeHandle(rig, 40 * MiB).ask().host_bytes == 20 * MiB);
  BOOST_TEST(rig.ask(10 * MiB).host_bytes == 10 * MiB);
  rig.allocator.discount(first.block, false);
  BOOST_TEST(rig.quote() == 40 * MiB);
  BOOST_TEST(rig.allocator.usage().bytes_spilled.now == 30 * MiB);
}

BOOST_AUTO_TEST_CASE(the_automatic_headroom_holds_nothing_back_until_a_spill) {
  Rig rig({1000 * MiB}, unlimited);
  rig.free(rig.allocate(300 * MiB));
  BOOST_TEST(FakeHandle(rig, 1000 * MiB).ask().host_bytes == 0U);
  Rig other({1000 * MiB}, unlimited);
  BOOST_TEST(FakeHandle(other, 1002 * MiB).ask().host_bytes == 52 * MiB);
}

BOOST_AUTO_TEST_CASE(a_handle_on_the_host_costs_the_cache_nothing) {
  Rig rig({.device_bytes = 80 * GiB, .limit = 100 * MiB}, unlimited);
  FakeHandle in_the_way(rig, 100 * MiB);
  in_the_way.ask();
  FakeHandle(rig, 100 * MiB).ask();
  rig.allocator.discount(in_the_way.block, false);
  rig.free(rig.allocate(80 * MiB));
  BOOST_TEST(rig.allocator.usage().bytes_idle >= 80 * MiB);  // It could never be promoted.
}

BOOST_AUTO_TEST_CASE(what_cannot_spill_may_have_the_users_headroom) {
  Rig rig({.device_bytes = 100 * MiB, .headroom = 50 * MiB}, unlimited);
  BOOST_TEST(FakeHandle(rig, 60 * MiB).ask().host_bytes == 10 * MiB);
  BOOST_CHECK(FakeHandle(rig, 40 * MiB, Call::array).ask().status == Status::ok);
  BOOST_CHECK(FakeHandle(rig, 20 * MiB, Call::array).ask().status == Status::out_of_memory);
  BOOST_TEST(rig.allocator.usage().refusals == 1U);
}

BOOST_AUTO_TEST_CASE(a_stand_in_is_reused_by_its_own_stream_and_nothing_waits) {
  Rig rig({.device_bytes = GiB, .limit = 0}, unlimited);
  const auto ask = [&] {
    return FakeHandle(rig, 8 * MiB, Call::async)
        .ask({.call = Call::async, .stream = {rig.account.id}})
        .address;
  };
  const auto passed = rig.device.queue_work();
  const auto free_in = [&](std::uint64_t stream, Address block) {
    rig.allocator.free_behind(block, std::make_unique<test::FakeFence>(rig.device, passed),
                              {stream});
  };
  const Address block = ask();
  free_in(rig.account.id, block);
  BOOST_TEST(ask() == block);
  free_in(rig.account.id + 1, block);
  BOOST_TEST(ask() != block);
  BOOST_TEST((rig.device.waits == 0U && !*passed && rig.invariant()));
  const PerCall calls = rig.allocator.usage().calls;
  BOOST_TEST(calls[0].requests + calls[0].bytes_in_use == 0U);
  BOOST_TEST((calls[1].requests == 3U && calls[1].bytes_in_use == 8 * MiB));
}

BOOST_AUTO_TEST_CASE(a_stand_in_is_reused_while_a_sweep_asks_after_its_fence) {
  for (const Placement placement : {Placement::order, Placement::use}) {
    const size_t limit = placement == Placement::use ? 8 * MiB : 0;
    Rig rig({.device_bytes = GiB, .limit = limit, .placement = placement}, unlimited);
    const auto ask = [&] {
      return FakeHandle(rig, 8 * MiB, Call::async)
          .ask({.call = Call::async, .stream = {rig.account.id}})
          .address;
    };
    const Address block = ask();
    auto fence = std::make_unique<test::FakeFence>(rig.device, rig.device.queue_work());
    rig.allocator.free_behind(block, std::move(fence), {rig.account.id});
    std::future<Address> again;
    rig.device.while_querying = [&] {
      again = std::async(std::launch::async, ask);
      again.wait_for(std::chrono::milliseconds(50));
    };
    rig.allocator.sweep([] { return true; });
    BOOST_TEST(again.get() == block);
    BOOST_TEST((rig.device.waits == 0U && rig.invariant()));
  }
}

BOOST_AUTO_TEST_SUITE_END()
