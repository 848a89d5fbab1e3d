// What the heat map costs the host. test_placement_policy.py tests the choices that follow from it.
#include "pools/policy/heat_map.h"

#include <malloc.h>

#include <boost/test/unit_test.hpp>

using namespace spillway;

BOOST_AUTO_TEST_SUITE(heat_map)

BOOST_AUTO_TEST_CASE(the_heat_of_192_gibibytes_takes_under_16_mebibytes) {
  const auto heap_bytes = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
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

BOOST_AUTO_TEST_SUITE_END()
