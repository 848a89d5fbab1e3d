// What reporting costs a program, printed as JSON. reporting.py runs it.
//
//   reporting stacks SITES REQUESTS   allocates and frees from so many deep stacks, in turn
//   reporting glibc SITES REQUESTS    calls glibc's `backtrace` from those stacks instead
//   reporting stall BLOCKS KEPT SECONDS   the longest request, with each KEPTth block still live
#include <execinfo.h>

#include <array>
#include <cstdio>
#include <random>
#include <string>

#include "tests/bench/meters.h"
#include "tests/clients/thin_runtime.h"

namespace {

constexpr int frames = 16;
const ThinRuntime cuda;

CUdeviceptr allocate(size_t bytes) {
  CUdeviceptr address = 0;
  cuda.check(cuda.malloc(&address, bytes));
  return address;
}

void allocate_and_free() { cuda.check(cuda.free(allocate(1000))); }

void walk_with_glibc() {
  std::array<void*, frames> stack{};
  if (backtrace(stack.data(), frames) != frames) throw std::runtime_error("the stack is too short");
}

volatile int turns = 0;  ///< It keeps the compiler from merging calls, or making one a jump.

/// The bits of `site` pick the innermost calls.
template <int Depth>
[[gnu::noinline]] void descend(size_t site, void (*action)()) {
  if constexpr (Depth == 0) {
    action();
    turns = 0;
  } else if ((site >> (Depth - 1)) % 2 == 0) {
    descend<Depth - 1>(site, action);
    turns = 1;
  } else {
    turns = 2;
    descend<Depth - 1>(site, action);
    turns = 3;
  }
}

void act_from_deep_stacks(void (*action)(), size_t sites, size_t requests) {
  constexpr size_t lap_length = 4096;
  std::vector<double> laps(std::max<size_t>(requests / lap_length, 1));
  const size_t before = resident_bytes();
  for (double& lap : laps) {
    const auto start = Clock::now();
    for (size_t at = 0; at < lap_length; ++at) descend<frames + 4>(at % sites, action);
    lap = seconds_since(start);
  }
  const size_t grown = resident_bytes() - before;
  std::printf("{\"nanoseconds\": %g, \"host_bytes\": %zu}\n", median(laps) / lap_length * 1e9,
              grown);
}

void time_the_longest_request(size_t blocks, size_t kept, double seconds) {
  std::mt19937_64 random(1);
  std::vector<CUdeviceptr> addresses(blocks);
  for (CUdeviceptr& address : addresses) address = allocate(1 + random() % 4096);
  for (size_t at = 0; at < blocks; ++at) {
    if (at % kept != 0) cuda.check(cuda.free(addresses[at]));
  }
  allocate_and_free();  // Whatever must grow for this has done so.
  double longest = 0;
  for (const auto begun = Clock::now(); seconds_since(begun) < seconds;) {
    const auto start = Clock::now();
    allocate_and_free();
    longest = std::max(longest, seconds_since(start));
  }
  std::printf("{\"milliseconds\": %g}\n", longest * 1e3);
}

}  // namespace

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words + 1, words + count);
  const size_t first = std::stoul(arguments.at(1));
  const size_t second = std::stoul(arguments.at(2));
  if (arguments[0] == "stall") {
    time_the_longest_request(first, second, std::stod(arguments.at(3)));
  } else {
    act_from_deep_stacks(arguments[0] == "glibc" ? walk_with_glibc : allocate_and_free, first,
                         second);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "reporting: %s\n", error.what());
  return 1;
}
