// Swaps that rest on guessed extents are kept only if the job's pace holds.
#include "pools/residency/trials.h"

#include <boost/test/unit_test.hpp>
#include <functional>
#include <random>

using namespace spillway;
using namespace std::chrono_literals;

namespace {

constexpr size_t half = 512 * MiB;

/// Two segments, of which the second lies on the host. Every launch points at the second, so the
/// guessed heat says that it should take the other's place.
struct Job {
  Job() {
    for (const Address base : {GiB, 2 * GiB}) {
      maps.push_back(std::make_shared<GranuleMap>(half, base == GiB ? 0 : half));
      segments.push_back({base, base, maps.back()});
      heat.add({base, half, base, no_site, Region::Kind::movable, maps.back()});
    }
    const Address pointer = 2 * GiB;
    for (int count = 0; count < 10'000; ++count) heat.launch(1, std::span(&pointer, 1));
  }

  /// The share of the first segment that has been sent to the host.
  double swapped() const { return static_cast<double>(maps[0]->host_bytes()) / half; }

  /// Runs `count` samples of 100 launches, and returns how long they took. `seconds` gives the
  /// length of the next one.
  double run(int count, const std::function<double()>& seconds, std::uint64_t kernel = 1) {
    const Instant start = now;
    while (count-- > 0) {
      PaceSample sample{.start = now, .is_whole_steps = true};
      for (int launch = 0; launch < 100; ++launch) sample.mix.add(kernel);
      sample.end = now += std::chrono::microseconds(static_cast<int>(1e6 * seconds()));
      sample.step = step;
      trials.observe(sample, spilled);
      for (int round = 0; round < 2; ++round) {
        for (const Move& move : trials.plan({segments, {}, heat}, half, now)) {
          maps[move.base == GiB ? 0 : 1]->end_move(move.run, move.to_host);
        }
      }
      most_swapped = std::max(most_swapped, swapped());
    }
    return std::chrono::duration<double>(now - start).count();
  }

  std::vector<std::shared_ptr<GranuleMap>> maps;
  std::vector<MovableSegment> segments;
  HeatMap heat;
  Trials trials;
  Instant now = Instant() + 1h;
  double most_swapped = 0;
  size_t spilled = half;
  std::uint64_t step = 10;
};

}  // namespace

BOOST_AUTO_TEST_SUITE(trials)

BOOST_AUTO_TEST_CASE(swaps_that_raise_the_pace_are_kept_and_both_paces_are_known) {
  Job job;
  BOOST_REQUIRE(!job.heat.are_extents_known());
  job.run(30, [&] { return 4 - 3 * job.swapped(); });
  BOOST_TEST(job.swapped() == 1);
  const Swaps swaps = job.trials.describe();
  BOOST_TEST(swaps.trials_kept == 1U);
  BOOST_TEST(swaps.trials_undone == 0U);
  BOOST_TEST(swaps.pace_before == 25, boost::test_tools::tolerance(1e-9));
  BOOST_TEST(swaps.pace_after == 100, boost::test_tools::tolerance(1e-9));
}

BOOST_AUTO_TEST_CASE(paces_are_not_compared_across_a_larger_spill_or_a_longer_step) {
  for (const bool has_spill_grown : {false, true}) {
    Job job;
    job.run(30, [&] { return 4 - 3 * job.swapped(); });
    (has_spill_grown ? job.spilled : job.step) *= 10;
    job.run(10, [] { return 8; });
    const Swaps swaps = job.trials.describe();
    BOOST_TEST(swaps.pace_before + swaps.pace_after == 0);
    BOOST_TEST(swaps.trials_kept == 1U);
  }
}

BOOST_AUTO_TEST_CASE(the_quick_first_steps_of_a_job_are_no_measure_for_a_trial) {
  Job job;
  job.run(2, [] { return 0.3; });
  job.run(25, [&] { return 4 - 3 * job.swapped(); });
  BOOST_TEST(job.swapped() == 1);
}

BOOST_AUTO_TEST_CASE(swaps_that_leave_the_pace_alone_are_kept) {
  Job job;
  job.run(30, [] { return 1; });
  BOOST_TEST(job.swapped() == 1);
}

BOOST_AUTO_TEST_CASE(a_harmful_guess_is_tried_on_a_little_and_ever_less_often) {
  Job job;
  const double seconds = job.run(1000, [&] { return 1 + 19 * job.swapped(); });
  BOOST_TEST(job.swapped() == 0);
  BOOST_TEST(job.most_swapped == 1.0 / 64);
  BOOST_TEST(seconds < 1005);
  BOOST_TEST(job.trials.describe().trials_undone >= 3U);
  BOOST_TEST(job.trials.describe().trials_undone <= 7U);
}

BOOST_AUTO_TEST_CASE(a_pause_before_a_trial_makes_no_loss_look_like_a_gain) {
  Job job;
  int samples = 0;
  job.run(100, [&] { return (++samples == 3 ? 60 : 1 + samples % 3 * 0.1) * (1 + job.swapped()); });
  BOOST_TEST(job.most_swapped > 0);
  BOOST_TEST(job.swapped() == 0);
}

BOOST_AUTO_TEST_CASE(a_later_stage_is_undone_without_the_gain_before_it) {
  Job job;
  job.run(30, [&] { return job.swapped() == 0 ? 2 : job.swapped() < 0.05 ? 1 : 3; });
  BOOST_TEST(job.most_swapped > 0.05);
  BOOST_TEST(job.swapped() == 1.0 / 64);
}

BOOST_AUTO_TEST_CASE(noise_never_hides_a_loss_of_a_tenth) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    Job job;
    std::mt19937 random(seed);
    std::uniform_real_distribution<double> noise(0.5, 1.5);
    double without_swaps = 0;
    const double seconds = job.run(600, [&] {
      const double factor = noise(random);
      without_swaps += factor;
      return factor * (1 + 2 * job.swapped());
    });
    BOOST_TEST(without_swaps / seconds > 0.9, "seed " << seed << ": " << without_swaps / seconds);
  }
}

BOOST_AUTO_TEST_CASE(what_has_helped_one_workload_is_undone_for_the_next) {
  Job job;
  job.run(30, [&] { return 4 - 3 * job.swapped(); });
  const auto decoding = [&] { return 0.3 + job.swapped(); };
  job.run(1, decoding, 2);
  BOOST_TEST(job.swapped() == 0);
  job.run(30, decoding, 2);
  BOOST_TEST(job.swapped() == 0);
}

BOOST_AUTO_TEST_CASE(known_extents_need_no_trial) {
  Job job;
  job.heat.buffer_ends.add_tensor(2 * GiB, half);
  const Address pointer = 2 * GiB;
  for (int count = 0; count < 20'000; ++count) job.heat.launch(1, std::span(&pointer, 1));
  BOOST_REQUIRE(job.heat.are_extents_known());
  job.run(10, [&] { return 1 + job.swapped(); });
  BOOST_TEST(job.swapped() == 1);
  BOOST_TEST(job.trials.describe().trials_undone == 0U);
}

BOOST_AUTO_TEST_CASE(a_sample_of_the_pace_is_a_whole_number_of_steps) {
  PaceMeter meter;
  // Each step launches seven kernels at once, and then waits for 100 ms.
  for (int launch = 0; launch < 700; ++launch)
    meter.count(1, Instant() + 1h + launch / 7 * 100ms, 7);
  const std::vector<PaceSample> samples = meter.take();
  BOOST_TEST(samples.size() == 33U);
  for (const PaceSample& sample : samples) {
    BOOST_TEST(sample.pace() == 70, boost::test_tools::tolerance(1e-9));
  }
}

BOOST_AUTO_TEST_CASE(a_copy_shows_a_buffer_unless_a_pointer_splits_it) {
  Uploads uploads;
  for (const Address chunk : {0, 4, 8}) uploads.add(GiB + chunk * MiB, chunk < 8 ? 4 * MiB : MiB);
  uploads.add(GiB + 9 * MiB, MiB);
  BOOST_TEST(uploads.end_of(GiB) == GiB + 9 * MiB);
  uploads.note(GiB + 4 * MiB);
  BOOST_TEST(uploads.end_of(GiB) == GiB + 4 * MiB);
  uploads.note(GiB + 1);
  BOOST_TEST(uploads.end_of(GiB) == 0U);
  uploads.forget(GiB + 5 * MiB, GiB + 6 * MiB);
  BOOST_TEST(uploads.end_of(GiB + 4 * MiB) == 0U);
}

BOOST_AUTO_TEST_SUITE_END()
