// A pool and a backend that the library has never heard of get every policy, by their traits.
#include <boost/test/unit_test.hpp>

#include "pools/suballoc/router.h"
#include "tests/unit/rig.h"

using namespace spillway;
using test::Rig;

namespace {

/// Gives each block a segment of the next power of two, and reuses only that size.
class PowerOfTwoPool final : public Pool, public Router {
 public:
  PowerOfTwoPool(BlockStore& store, Backend& backend)
      : Pool(store, backend, {.listed_as = PoolKind::exclusive}) {
    pools = {this};
  }

  Block* take(size_t request, const sizing::Pressure& /*device*/) noexcept override {
    Block* block = free_.find(size_for(request), size_for(request), FreeIndex::Search::thorough);
    if (block != nullptr) free_.erase(*block);
    return block;
  }

  Route route(size_t request, const sizing::Pressure& /*device*/) noexcept override {
    return {this, size_for(request)};
  }

  Block* take_at(Segment& segment, Address /*start*/, size_t /*request*/) noexcept override {
    if (segment.cached) free_.erase(*segment.first);
    return segment.first;
  }

  void release(Block& block) noexcept override {
    block.state = Block::State::free;
    if (block.segment->cached) free_.insert(block);
  }

 private:
  static size_t size_for(size_t request) { return std::bit_ceil(sizing::footprint(request)); }
};

/// The device's memory, with the traits that a test gives it and at most so many segments.
struct ToyBackend final : Backend {
  ToyBackend(BackendTraits traits, size_t most) : Backend(traits), most(most) {}

  Status acquire(GrowthPlan& plan) override {
    const Status status = out < most ? device->allocate(plan.extents[0]) : Status::out_of_memory;
    if (status == Status::ok) ++out;
    return status;
  }

  void release(const Extent& extent) noexcept override {
    device->free(extent);
    --out;
  }

  test::FakeDevice* device = nullptr;
  size_t most;
  size_t out = 0;
};

struct Toys {
  explicit Toys(BackendTraits traits, size_t most_segments = unlimited)
      : backend(traits, most_segments) {
    backend.device = &rig.device;
  }

  ToyBackend backend;
  Rig rig{{.device_bytes = GiB, .headroom = 0}, unlimited, [this](BlockStore& store) {
            return std::make_unique<PowerOfTwoPool>(store, backend);
          }};
};

}  // namespace

BOOST_AUTO_TEST_SUITE(extending)

BOOST_AUTO_TEST_CASE(a_new_pool_is_cached_aged_trimmed_and_spilled_from) {
  Toys toys(plain_traits);
  Rig& rig = toys.rig;
  const Address first = rig.allocate(100 * MiB);
  BOOST_TEST(rig.device.used == 128 * MiB);
  rig.free(first);
  BOOST_TEST(rig.allocate(70 * MiB) == first);
  rig.free(first);
  rig.sweep(sizing::sweeps_until_stale);
  BOOST_TEST(toys.backend.out == 0U);

  rig.free(rig.allocate(500 * MiB));
  const Address large = rig.allocate(700 * MiB);  // The idle segment makes room.
  BOOST_TEST((rig.device.used == GiB && rig.device.on_host == 0));
  rig.allocate(100 * MiB);
  BOOST_TEST(rig.device.on_host == 100 * MiB);
  rig.free(large);
  BOOST_TEST(rig.device.on_host == 0U);
  BOOST_TEST(rig.invariant());
}

BOOST_AUTO_TEST_CASE(a_new_backends_memory_is_kept_only_if_it_is_cacheable) {
  for (const bool cacheable : {false, true}) {
    Toys toys({.cacheable = cacheable});
    toys.rig.free(toys.rig.allocate(3 * MiB));
    BOOST_TEST(toys.backend.out == (cacheable ? 1U : 0U));
  }
}

BOOST_AUTO_TEST_CASE(a_new_backend_serves_a_resident_request_only_if_it_is_exportable) {
  for (const bool exportable : {false, true}) {
    Toys toys({.exportable = exportable});
    BOOST_TEST(toys.rig.ask(3 * MiB, {.resident = true}).address != 0U);
    BOOST_TEST(toys.backend.out == (exportable ? 1U : 0U));
  }
}

BOOST_AUTO_TEST_CASE(what_a_new_backend_refuses_gets_plain_memory_before_it_spills) {
  Toys toys({}, 1);
  toys.rig.allocate(3 * MiB);
  toys.rig.allocate(3 * MiB);
  BOOST_TEST(toys.rig.pool(PoolKind::unpooled).blocks.number_allocs == 1U);
  BOOST_TEST(toys.rig.invariant());
}

BOOST_AUTO_TEST_SUITE_END()
