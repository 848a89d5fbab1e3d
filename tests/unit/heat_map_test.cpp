// What the heat map costs the host. test_placement_policy.py tests the choices that follow from it.
#include "pools/heat/heat_map.h"

#include <malloc.h>

#include <boost/test/unit_test.hpp>

using namespace spillway;

static size_t heap_bytes() { return mallinfo2().uordblks + mallinfo2().hblkhd; }

BOOST_AUTO_TEST_SUITE(heat_map)

BOOST_AUTO_TEST_CASE(the_heat_of_192_gibibytes_takes_under_16_mebibytes) {
  constexpr size_t segment = 20 * MiB;  // PyTorch's usual one
  const size_t before = heap_bytes();
  HeatMap map;
  for (Address base = segment; base <= 192 * GiB; base += segment) {
    map.add(0, {base, segment, 0, base, no_site, Region::Kind::movable});
    for (Address pointer = base; pointer < base + segment; pointer += MiB) {
      map.launch(1, std::span(&pointer, 1));
    }
  }
  BOOST_TEST(map.traffic(0).has_value());
  BOOST_TEST(heap_bytes() - before < 16 * MiB);
  BOOST_TEST_MESSAGE("it takes " << heap_bytes() - before << " bytes");
}

BOOST_AUTO_TEST_CASE(kernels_without_end_take_bounded_memory) {
  const size_t before = heap_bytes();
  HeatMap map;
  map.add(0, {GiB, GiB, 0, 1, no_site, Region::Kind::movable});
  for (std::uint64_t kernel = 0; kernel < 200'000; ++kernel) {
    const Address pointer = GiB + kernel % 512 * 2 * MiB;
    map.launch(kernel, std::span(&pointer, 1));
  }
  BOOST_TEST(heap_bytes() - before < 4 * MiB);
}

BOOST_AUTO_TEST_SUITE_END()
