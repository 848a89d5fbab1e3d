// Tells the profiler of tensors as PyTorch's allocator does, and prints what that costs as JSON.
// With -DPROFILER it is the library that is told, which does nothing.
//
// usage: tensor_events EVENTS
#include <cstddef>
#include <cstdint>

namespace c10 {
struct Device {
  std::int8_t type = 1;
  std::int8_t index = 0;
};
[[gnu::visibility("default")]] void
reportMemoryUsageToProfiler(  // NOLINT(readability-identifier-naming)
    void* pointer, std::int64_t bytes, std::size_t allocated, std::size_t reserved, Device device);
}  // namespace c10

#ifdef PROFILER

void c10::reportMemoryUsageToProfiler(void*, std::int64_t, std::size_t, std::size_t, Device) {}

#else

#include <cstdio>
#include <string>

#include "tests/bench/meters.h"
#include "tests/clients/thin_runtime.h"

int main(int count, char** words) try {
  constexpr size_t live = 1024;
  constexpr std::int64_t size = 64 << 10;
  const std::vector<std::string> arguments(words + 1, words + count);
  const ThinRuntime cuda;
  CUdeviceptr segment = 0;
  cuda.check(cuda.malloc(&segment, live * size));
  const auto tell = [&](size_t slot, std::int64_t bytes) {
    c10::reportMemoryUsageToProfiler(reinterpret_cast<void*>(segment + slot % live * size), bytes,
                                     0, live * size, {});
  };
  for (size_t slot = 0; slot < live; ++slot) tell(slot, size);

  constexpr size_t lap_length = 4096;
  std::vector<double> laps(std::stoul(arguments.at(0)) / lap_length + 1);
  const size_t before = resident_bytes();
  for (double& lap : laps) {
    const auto start = Clock::now();
    for (size_t at = 0; at < lap_length / 2; ++at) {
      tell(at * 37, -size);
      tell(at * 37, size);
    }
    lap = seconds_since(start);
  }
  std::printf("{\"nanoseconds\": %g, \"host_bytes\": %zu}\n", median(laps) / lap_length * 1e9,
              resident_bytes() - before);
} catch (const std::exception& error) {
  std::fprintf(stderr, "tensor_events: %s\n", error.what());
  return 1;
}

#endif
