// What the heat map counts, and what it costs the host. test_placement_policy.py tests the choices
// that follow from it.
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
    map.add({base, segment, base, no_site, Region::Kind::movable});
    for (Address pointer = base; pointer < base + segment; pointer += MiB) {
      map.launch(1, std::span(&pointer, 1));
    }
  }
  BOOST_TEST(map.now() == 192 * GiB / segment * (segment / MiB));
  BOOST_TEST(heap_bytes() - before < 16 * MiB);
  BOOST_TEST_MESSAGE("it takes " << heap_bytes() - before << " bytes");
}

BOOST_AUTO_TEST_CASE(kernels_without_end_take_bounded_memory) {
  const size_t before = heap_bytes();
  HeatMap map;
  map.add({GiB, GiB, 1, no_site, Region::Kind::movable});
  for (std::uint64_t kernel = 0; kernel < 200'000; ++kernel) {
    const Address pointer = GiB + kernel % 512 * 2 * MiB;
    map.launch(kernel, std::span(&pointer, 1));
  }
  BOOST_TEST(heap_bytes() - before < 4 * MiB);
}

BOOST_AUTO_TEST_CASE(a_tensor_counts_in_every_mapping_that_it_spans) {
  constexpr size_t mapping = 20 * MiB;
  HeatMap map;
  for (size_t number = 0; number < 4; ++number) {
    map.add({.base = GiB + number * mapping,
             .size = mapping,
             .places = std::make_shared<GranuleMap>(mapping, number >= 2 ? mapping : 0)});
  }
  const Address tensor = GiB + 10 * MiB;
  map.buffer_ends.add_tensor(tensor, 40 * MiB);
  map.launch(1, std::span(&tensor, 1));
  BOOST_TEST(map.traffic().value_or(Traffic{}).on_host == 0.25);
}

BOOST_AUTO_TEST_CASE(a_launch_on_another_devices_memory_takes_none_of_this_ones_time) {
  HeatMap map;
  for (const Address base : {GiB, 3 * GiB}) map.add({.base = base, .size = 2 * MiB});
  for (const Address pointer : {GiB, 2 * GiB, 3 * GiB}) map.launch(1, std::span(&pointer, 1));
  BOOST_TEST(map.now() == 2U);
}

BOOST_AUTO_TEST_SUITE_END()
