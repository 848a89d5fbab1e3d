// Each host allocation of a varied program fails in turn, and no block or page is lost.
#include <boost/test/unit_test.hpp>
#include <cstdlib>
#include <new>

#include "tests/unit/rig.h"

using namespace spillway;
using test::Rig;

namespace {

/// Counts down to the one allocation that fails. Null outside the calls under test.
thread_local long* allocations_left = nullptr;

/// Repeats a call that the host has refused, as a program might.
template <class Call>
void retry_once(Rig& rig, long& countdown, Call call) {
  try {
    allocations_left = &countdown;
    call();
    allocations_left = nullptr;
  } catch (const std::bad_alloc&) {
    allocations_left = nullptr;
    BOOST_REQUIRE(rig.invariant());
    call();
  }
}

/// Says whether the program made so many allocations.
bool survives_a_failure_after(long countdown, Pooling pooling, Freeing freeing) {
  Rig rig(
      {.device_bytes = 256 * MiB, .pooling = pooling, .freeing = freeing, .initial_size = 4 * MiB},
      unlimited);
  const auto attempt = [&](auto call) { retry_once(rig, countdown, call); };
  const auto round = [&](auto free) {
    std::vector<Address> blocks;
    for (const size_t size : {KiB, MiB, 3 * MiB, 5 * MiB, 100 * MiB, 200 * MiB}) {
      Address& block = blocks.emplace_back();
      attempt([&] { block = rig.allocate(size); });
    }
    for (const Address block : blocks) attempt([&] { free(block); });
  };

  round([&](Address block) { rig.free(block); });
  round([&](Address block) { rig.free_behind_fence(block); });
  attempt([&] { rig.sweep(); });
  rig.device.has_fences = false;  // as during a capture
  rig.forbid_waits(true);
  round([&](Address block) { rig.free(block); });
  rig.forbid_waits(false);
  attempt([&] { rig.allocator.trim(); });

  const DeviceUsage usage = rig.allocator.usage();
  BOOST_REQUIRE(usage.bytes_in_use.now == 0 && usage.bytes_spilled.peak > 0);
  BOOST_REQUIRE(rig.device.extents.empty() && rig.device.bad_releases == 0);
  return countdown < 0;
}

}  // namespace

[[gnu::noinline]] void* operator new(size_t bytes) {
  if (allocations_left != nullptr && (*allocations_left)-- == 0) throw std::bad_alloc();
  if (void* memory = std::malloc(std::max<size_t>(bytes, 1))) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}

BOOST_AUTO_TEST_SUITE(host_faults)

BOOST_AUTO_TEST_CASE(a_call_that_the_host_refuses_loses_nothing_and_can_be_repeated) {
  for (const Pooling pooling : {Pooling::adaptive, Pooling::async, Pooling::mapped}) {
    for (const Freeing freeing : {Freeing::sync, Freeing::deferred}) {
      long failures = 0;
      while (survives_a_failure_after(failures, pooling, freeing)) ++failures;
      BOOST_TEST(failures > 30);
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()
