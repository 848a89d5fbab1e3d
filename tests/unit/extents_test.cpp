// How far a pointer is taken to reach. test_placement_policy.py tests it on recorded jobs.
#include "pools/heat/buffer_end_estimator.h"

#include <boost/test/unit_test.hpp>
#include <random>

using namespace spillway;

namespace {

struct Job {
  /// The length that each operand is taken to have, in MiB. Its role follows from its position.
  std::vector<double> launch(OperandRole kernel, const Region& region,
                             const std::vector<size_t>& offsets) {
    ++now;
    for (const size_t offset : offsets) extents.note(region.base + offset, now);
    std::vector<double> lengths;
    for (const size_t offset : offsets) {
      const OperandRole role = kernel * 100 + lengths.size();
      double& length = lengths.emplace_back();
      for (const auto& [from, to, chance, is_guess] :
           extents.follow(region.base + offset, role, region, now)) {
        length += static_cast<double>(to - from) / MiB * chance;
      }
    }
    return lengths;
  }

  BufferEndEstimator extents;
  BufferEndEstimator::Time now = 0;
};

Region region(size_t number, size_t mebibytes) { return {number << 40, mebibytes * MiB}; }

}  // namespace

BOOST_FIXTURE_TEST_SUITE(extents_of_pointers, Job, *boost::unit_test::tolerance(0.1))

BOOST_AUTO_TEST_CASE(a_tensor_is_exact) {
  extents.add_tensor(region(1, 20).base, 3 * MiB);
  BOOST_TEST(launch(1, region(1, 20), {MiB})[0] == 2.0, boost::test_tools::tolerance(0.0));
}

BOOST_AUTO_TEST_CASE(a_buffer_ends_at_another_operand) {
  BOOST_TEST(launch(1, region(1, 20), {0, 6 * MiB})[0] == 6.0);
}

BOOST_AUTO_TEST_CASE(a_view_just_above_doesnt_end_it) {
  BOOST_TEST(launch(1, region(1, 20), {0, 4096, 6 * MiB})[0] == 6.0);
}

BOOST_AUTO_TEST_CASE(other_layers_tell_a_length_that_no_neighbour_marks) {
  for (size_t layer = 1; layer <= 12; ++layer) {
    launch(1, region(layer, 20), {4 * MiB, 12 * MiB});
  }
  launch(2, region(20, 2), {0, MiB});
  const double hinted = launch(1, region(21, 20), {4 * MiB})[0];
  launch(2, region(20, 2), {0, MiB});
  const double unhinted = launch(3, region(22, 20), {4 * MiB})[0];
  BOOST_TEST(hinted == 8.0);
  BOOST_TEST(unhinted != 8.0);
}

BOOST_AUTO_TEST_CASE(a_buffer_with_a_region_of_its_own_is_not_cut_to_the_length_of_another) {
  launch(1, region(1, 32), {0});
  BOOST_TEST(launch(1, region(2, 64), {0})[0] > 48.0);
}

BOOST_AUTO_TEST_CASE(the_last_buffer_of_an_arena_doesnt_cover_its_empty_rest) {
  BOOST_TEST(launch(1, region(1, 4096), {24 * MiB})[0] < 64.0);
}

BOOST_AUTO_TEST_CASE(a_guess_doesnt_grow_surer_by_being_repeated) {
  const auto step = [&] {
    launch(1, region(1, 8), {0, 4 * MiB});
    return launch(2, region(2, 20), {10 * MiB})[0];
  };
  step();
  const double early = step();
  for (int count = 0; count < 100; ++count) step();
  BOOST_TEST(step() == early, boost::test_tools::tolerance(0.02));
}

BOOST_AUTO_TEST_CASE(a_crowd_of_stale_pointers_doesnt_cut_a_buffer_short) {
  for (size_t offset = 512; offset < 8 * MiB; offset += 512) {
    extents.note(region(1, 8).base + offset, ++now);
  }
  now += 1000;
  BOOST_TEST(launch(1, region(1, 8), {0})[0] == 8.0);
  BOOST_TEST(extents.follow(region(1, 8).base, 1, region(1, 8), now).size() < 128U);
}

BOOST_AUTO_TEST_CASE(stretches_run_from_the_pointer_inside_its_region_and_grow_less_likely) {
  std::mt19937_64 random(1);
  for (int count = 0; count < 20'000; ++count) {
    const size_t number = random() % 40;
    const Region own{(number + 1) << 40, size_t{1} << number};
    Address reached = own.base + own.size / 32 * (random() % 32) + random() % 2 % own.size;
    extents.note(reached, ++now);
    float last_chance = 1;
    const auto stretches = extents.follow(reached, random() % 8, own, now);
    BOOST_REQUIRE(!stretches.empty() && stretches.front().chance == 1);
    for (const auto& [from, to, chance, is_guess] : stretches) {
      BOOST_REQUIRE(from == reached && from <= to && to <= own.base + own.size);
      BOOST_REQUIRE(chance > 0 && chance <= last_chance);
      reached = to;
      last_chance = chance;
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()
