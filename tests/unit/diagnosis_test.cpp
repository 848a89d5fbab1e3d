#include "report/output/diagnosis.h"

#include <boost/test/unit_test.hpp>
#include <random>

#include "pools/stats/timeline.h"
#include "report/output/events.h"

using namespace spillway;
using namespace std::chrono_literals;

namespace {

/// Each step has a temporary, and then holds `level(step)` bytes.
std::vector<Sample> run_of(size_t steps, size_t temporary, auto level) {
  Timeline timeline;
  size_t held = 0;
  for (size_t step = 0; step < steps; ++step) {
    timeline.allocated(temporary);
    timeline.freed(temporary);
    const size_t wanted = level(step);
    if (wanted > held) timeline.allocated(wanted - held);
    if (wanted < held) timeline.freed(held - wanted);
    held = wanted;
  }
  return timeline.samples(Sample::Clock::now());
}

std::string cause_of(size_t lacking, size_t stranded, size_t outside, size_t limit = unlimited) {
  const DeviceUsage usage{
      .bytes_total = 80 * GiB, .bytes_outside = outside, .bytes_stranded = stranded};
  return diagnose({.request = lacking, .lacking = lacking}, usage, {.limit = limit}).cause;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(diagnosis)

BOOST_AUTO_TEST_CASE(a_slow_rise_is_a_leak_and_what_was_loaded_first_is_no_part_of_it) {
  const Rise rise =
      steady_rise(run_of(80'000, MiB, [](size_t step) { return GiB + step / 100 * MiB; }));
  BOOST_TEST((rise.leaked() > 570 * MiB && rise.leaked() < 630 * MiB), rise.leaked());
}

BOOST_AUTO_TEST_CASE(a_fast_rise_is_a_leak_only_once_it_has_gone_on_for_long) {
  std::vector<Sample> samples = run_of(1000, 2 * MiB, [](size_t step) { return step * MiB; });
  const Rise rise = steady_rise(samples);
  BOOST_TEST((rise.bytes > 700 * MiB && rise.percent_kept / 10 == 3 && !rise.is_slow));
  for (Sample& sample : samples) sample.end += sample.allocations * 1s;
  BOOST_TEST(steady_rise(samples).leaked() == rise.bytes);
}

BOOST_AUTO_TEST_CASE(steps_saws_and_noise_are_no_rise) {
  BOOST_TEST(steady_rise({}).bytes == 0U);
  BOOST_TEST(steady_rise(run_of(9000, MiB, [](size_t step) {
               return step < 8000 ? GiB : 2 * GiB;
             })).bytes == 0U);
  BOOST_TEST(steady_rise(run_of(9000, MiB, [](size_t step) { return step % 3000 * KiB; })).bytes ==
             0U);
  std::mt19937 random(3);
  int alarms = 0;
  for (int run = 0; run < 100; ++run) {
    alarms += steady_rise(run_of(400, MiB, [&](size_t) { return GiB + random() % GiB; })).bytes > 0;
  }
  BOOST_TEST(alarms <= 3);  // Five parts are in order by chance once in 120 runs.
}

BOOST_AUTO_TEST_CASE(the_cause_is_what_the_request_would_have_fitted_without) {
  BOOST_TEST(cause_of(2 * MiB, GiB, GiB / 2) == "size");  // Every process has that much of both.
  BOOST_TEST(cause_of(10 * GiB, 12 * GiB, GiB / 2) == "fragmentation");
  BOOST_TEST(cause_of(10 * GiB, GiB, 30 * GiB) == "neighbour");
  BOOST_TEST(cause_of(35 * GiB, 12 * GiB, 30 * GiB) == "neighbour");
  BOOST_TEST(cause_of(50 * GiB, 12 * GiB, 30 * GiB) == "size");
  BOOST_TEST(cause_of(GiB, 0, 30 * GiB, 40 * GiB) ==
             "size");  // The limit binds, not the neighbour.
  BOOST_TEST(cause_of(0, 12 * GiB, 30 * GiB) == "unknown");
}

BOOST_AUTO_TEST_CASE(explained_events_and_the_latest_others_are_kept) {
  Events events;
  for (size_t number = 0; number < 1000; ++number) {
    Event event{.bytes = number};
    if (number == 1 || number == 500) event.diagnosis.lines = {"why"};
    events.add(event);
  }
  BOOST_TEST(events.kept.size() + events.dropped == 1000U);
  BOOST_REQUIRE(events.kept.size() == Events::most);
  BOOST_TEST((events.kept[0].bytes == 1 && events.kept[1].bytes == 500 &&
              events.kept.back().bytes == 999));
}

BOOST_AUTO_TEST_CASE(probing_for_memory_does_not_use_up_a_later_refusals_report) {
  RefusalQuota quota;
  int admitted = 0;
  for (int probe = 0; probe < 1000; ++probe) admitted += quota.admits(probe);
  BOOST_TEST(admitted == 3);
  for (int hour = 1; hour < 100; ++hour) admitted += quota.admits(hour * 3600);
  BOOST_TEST(admitted == 10);
}

BOOST_AUTO_TEST_SUITE_END()
