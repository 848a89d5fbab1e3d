// Replays steps from stdin through one allocator, and prints a figure as JSON. bench.py runs it.
//
//   contest ALLOCATOR once                        one pass from a cold start
//   contest ALLOCATOR time THREADS SECONDS        warm passes, each thread replaying all the steps
//   contest ALLOCATOR crowd BLOCKS ORDER SECONDS  replacements among so many live blocks
#include <algorithm>
#include <barrier>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

#include "tests/bench/contender.h"
#include "tests/bench/meters.h"
#include "tests/bench/runtime.h"

namespace {

/// No pool, or Spillway where that is preloaded.
struct Driver {
  static void* allocate(size_t bytes) {
    CUdeviceptr address = 0;
    thin_runtime.check(thin_runtime.malloc(&address, bytes));
    return reinterpret_cast<void*>(address);
  }
  static void free(void* pointer, size_t /*bytes*/) {
    thin_runtime.check(thin_runtime.free(reinterpret_cast<CUdeviceptr>(pointer)));
  }
};

/// What `cudaMallocAsync` calls, with a pool that keeps what it has.
struct StreamOrdered {
  StreamOrdered() {
    CUmemoryPool pool = nullptr;
    cuuint64_t everything = ~cuuint64_t{0};
    thin_runtime.check(thin_runtime.find<decltype(cuDeviceGetDefaultMemPool)>(
        "cuDeviceGetDefaultMemPool")(&pool, 0));
    thin_runtime.check(thin_runtime.find<decltype(cuMemPoolSetAttribute)>("cuMemPoolSetAttribute")(
        pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &everything));
  }

  void* allocate(size_t bytes) const {
    CUdeviceptr address = 0;
    thin_runtime.check(allocate_async(&address, bytes, nullptr));
    return reinterpret_cast<void*>(address);
  }
  void free(void* pointer, size_t /*bytes*/) const {
    thin_runtime.check(free_async(reinterpret_cast<CUdeviceptr>(pointer), nullptr));
  }

  decltype(cuMemAllocAsync)* allocate_async =
      thin_runtime.find<decltype(cuMemAllocAsync)>("cuMemAllocAsync");
  decltype(cuMemFreeAsync)* free_async =
      thin_runtime.find<decltype(cuMemFreeAsync)>("cuMemFreeAsync");
};

/// What the simulator has counted.
struct DriverCounts {
  explicit DriverCounts(const ThinRuntime& cuda)
      : ask(cuda.exported<std::uint64_t(const char*, int)>("simcuda_figure")) {}

  std::uint64_t figure(const char* name) const { return ask(name, 0); }

  std::uint64_t allocations() const {
    return figure("cuMemAlloc_v2") + figure("cuMemCreate") + figure("cuMemAllocFromPoolAsync");
  }

  /// All but the look at the current context and the wait, which every request of Spillway's makes.
  std::uint64_t further_calls() const {
    return figure("calls") - figure("cuCtxGetCurrent") - figure("cuCtxSynchronize") -
           figure("cuCtxSynchronize_v2");
  }

  std::uint64_t (*ask)(const char* name, int device);
};

std::unique_ptr<Contender> contender_named(const std::string& name) {
  if (name == "driver") return std::make_unique<Replayer<Driver>>();
  if (name == "async") return std::make_unique<Replayer<StreamOrdered>>();
  if (name == "rmm") return rmm_pool();
  if (name == "rmm-log") return rmm_logging_to_stdout();
  if (name == "cub") return cub_cache();
  throw std::invalid_argument("no allocator is called " + name);
}

std::vector<Step> read_steps() {
  std::vector<Step> steps;
  for (Step step{}; std::fread(&step, sizeof step, 1, stdin) == 1;) steps.push_back(step);
  if (steps.empty()) throw std::invalid_argument("there are no steps on stdin");
  return steps;
}

std::vector<Slot> slots_for(std::span<const Step> steps) {
  return std::vector<Slot>(std::ranges::max(steps, {}, &Step::slot).slot + 1);
}

void replay_once(Contender& contender) {
  const std::vector<Step> steps = read_steps();
  std::vector<Slot> slots = slots_for(steps);
  contender.replay(steps, slots);
}

void count_one_pass(Contender& contender) {
  const DriverCounts driver(thin_runtime);
  const std::vector<Step> steps = read_steps();
  std::vector<Slot> slots = slots_for(steps);
  std::vector<bool> has_called(slots.size());
  const std::uint64_t calls_before = driver.further_calls();
  std::uint64_t calls = calls_before;
  size_t calling_requests = 0;
  for (const Step& step : steps) {
    contender.replay({&step, 1}, slots);
    const std::uint64_t earlier = std::exchange(calls, driver.further_calls());
    const bool calls_now = calls != earlier;
    const bool counted = step.bytes == 0 && has_called[step.slot];
    if (calls_now && !counted) ++calling_requests;
    has_called[step.slot] = calls_now;
  }
  std::printf(R"({"peak_held": %lu, "driver_allocs": %lu, "calling_requests": %zu, "calls": %lu})"
              "\n",
              driver.figure("peak"), driver.allocations(), calling_requests, calls - calls_before);
}

/// The threads start each lap together. A lap has enough passes that they overlap for most of it.
void time_passes(Contender& contender, int threads, double seconds) {
  const std::vector<Step> steps = read_steps();
  constexpr double shortest_lap = 0.01;
  constexpr size_t warm_up_laps = 2;
  std::vector<double> pass_seconds;
  size_t laps = 0;
  int passes = 1;
  double timed = 0;
  Clock::time_point start;
  std::barrier lap_ends(threads, [&]() noexcept {
    const double lap = seconds_since(start);
    if (laps > warm_up_laps && lap < shortest_lap && pass_seconds.empty()) {
      passes *= 2;
    } else if (laps > warm_up_laps) {
      pass_seconds.push_back(lap / passes);
      timed += lap;
    }
    ++laps;
    start = Clock::now();
  });
  const auto work = [&] {
    const ThinRuntime context_is_current;
    std::vector<Slot> slots = slots_for(steps);
    while (true) {
      lap_ends.arrive_and_wait();
      if (timed > seconds) return;
      for (int pass = 0; pass < passes; ++pass) contender.replay(steps, slots);
    }
  };
  std::vector<std::jthread> workers;
  while (std::ssize(workers) < threads) workers.emplace_back(work);
  workers.clear();
  const double requests = static_cast<double>(steps.size()) / 2 * threads;
  std::printf("{\"nanoseconds\": %g}\n", median(pass_seconds) / requests * 1e9);
}

/// Each lap frees a thousand of the blocks in turn, and allocates another for each. `order` is
/// which: the "newest" ones, the "oldest", or "any".
void time_in_a_crowd(Contender& contender, size_t blocks, const std::string& order,
                     double seconds) {
  constexpr size_t replaced = 1000;
  std::mt19937_64 random(1);
  const auto any_size = [&] { return 1 + random() % 4096; };
  std::vector<Slot> slots(blocks);
  std::vector<Step> steps(blocks);
  for (size_t slot = 0; slot < blocks; ++slot) steps[slot] = {slot, any_size()};
  contender.replay(std::vector<Step>{{0, 1}, {0, 0}}, slots);  // What is needed once doesn't count.
  const size_t before = resident_bytes();
  contender.replay(steps, slots);

  std::vector<double> laps;
  laps.reserve(1'000'000);
  for (const auto begun = Clock::now(); seconds_since(begun) <= seconds;) {
    const size_t first = order == "oldest" ? laps.size() * replaced % blocks : blocks - replaced;
    steps.clear();
    for (size_t slot = first; slot < first + replaced; ++slot) {
      // The blocks are picked beforehand, so that this program's own cache misses aren't timed.
      if (order == "any") std::swap(slots[slot], slots[random() % blocks]);
      steps.insert(steps.end(), {{slot, 0}, {slot, any_size()}});
    }
    const auto start = Clock::now();
    contender.replay(steps, slots);
    laps.push_back(seconds_since(start));
  }
  std::printf("{\"nanoseconds\": %g, \"host_bytes\": %zu}\n", median(laps) / replaced * 1e9,
              (resident_bytes() - before) / blocks);
}

}  // namespace

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words + 1, words + count);
  const std::unique_ptr<Contender> contender = contender_named(arguments.at(0));
  if (arguments.at(1) == "time") {
    time_passes(*contender, std::stoi(arguments.at(2)), std::stod(arguments.at(3)));
  } else if (arguments[1] == "crowd") {
    time_in_a_crowd(*contender, std::stoul(arguments.at(2)), arguments.at(3),
                    std::stod(arguments.at(4)));
  } else if (arguments[0] == "rmm-log") {
    replay_once(*contender);
  } else {
    count_one_pass(*contender);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "contest: %s\n", error.what());
  return 1;
}
