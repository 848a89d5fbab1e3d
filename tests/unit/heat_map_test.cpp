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

BOOST_AUTO_TEST_CASE(a_crowd_of_stale_pointers_neither_cuts_a_buffer_short_nor_slows_its_uses) {
  constexpr Address base = GiB;
  constexpr size_t size = 8 * MiB;
  Extents extents;
  Extents::Time now = 0;
  for (Address pointer = base + 512; pointer < base + size; pointer += 512) {
    extents.note(pointer, ++now);
  }
  now += 1000;
  double reached = 0;
  size_t stretches = 0;
  extents.note(base, now);
  extents.follow(base, base, base + size, now, [&](Address from, Address to, Weight weight) {
    reached += static_cast<double>(to - from) * weight.at(0.5);
    ++stretches;
  });
  BOOST_TEST(reached > size * 2 / 3.0);
  BOOST_TEST(stretches < 128U);
}

BOOST_AUTO_TEST_SUITE_END()
