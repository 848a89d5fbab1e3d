// What a call costs once the process holds many of something, printed as JSON. scaling.py runs it.
//
// usage: scaling CASE COUNT
//   threads   a new thread's first request, after so many have ended with a live block
//   spilled   an allocate and free, beside so many spilled blocks
//   query     `cuMemGetInfo`, among so many live blocks
//   retains   a retain and release of the primary context, after so many retains
//   streams   a new stream's first request, beside so many with a live block
//   launches  a launch, in bursts of so many with pauses in which every one can be looked at
#include <array>
#include <map>
#include <string>
#include <thread>

#include "tests/bench/meters.h"
#include "tests/clients/thin_runtime.h"

namespace {

const ThinRuntime cuda;
const auto retain = cuda.find<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain");

CUdeviceptr allocate(size_t bytes) {
  CUdeviceptr address = 0;
  cuda.check(cuda.malloc(&address, bytes));
  return address;
}

double seconds_for(auto work) {
  const auto start = Clock::now();
  work();
  return seconds_since(start);
}

double typical_seconds(auto measure) {
  std::vector<double> laps(201);
  std::ranges::generate(laps, measure);
  return median(laps);
}

double threads(size_t count) {
  const auto first_request = [] {
    double seconds = 0;
    std::thread([&] {
      const ThinRuntime context_is_current;
      seconds = seconds_for([] { allocate(1); });
    }).join();
    return seconds;
  };
  for (size_t at = 0; at < count; ++at) first_request();
  return typical_seconds(first_request);
}

double spilled(size_t count) {
  allocate(1);  // Its segment is on the device, and has room for the timed block.
  for (size_t at = 0; at < count; ++at) allocate(size_t{1} << 20);
  return typical_seconds([] { return seconds_for([] { cuda.check(cuda.free(allocate(1))); }); });
}

double query(size_t count) {
  const auto ask = cuda.find<decltype(cuMemGetInfo_v2)>("cuMemGetInfo");
  for (size_t at = 0; at < count; ++at) allocate(1000);
  size_t free = 0;
  size_t total = 0;
  return typical_seconds([&] { return seconds_for([&] { cuda.check(ask(&free, &total)); }); });
}

double retains(size_t count) {
  const auto release =
      cuda.find<decltype(cuDevicePrimaryCtxRelease_v2)>("cuDevicePrimaryCtxRelease");
  CUcontext context = nullptr;
  for (size_t at = 0; at < count; ++at) cuda.check(retain(&context, 0));
  const auto both = [&] {
    cuda.check(retain(&context, 0));
    cuda.check(release(0));
  };
  return typical_seconds([&] { return seconds_for(both); });
}

double streams(size_t count) {
  const auto create = cuda.find<decltype(cuStreamCreate)>("cuStreamCreate");
  const auto allocate_in = cuda.find<decltype(cuMemAllocAsync)>("cuMemAllocAsync");
  const auto first_request = [&] {
    CUstream stream = nullptr;
    CUdeviceptr address = 0;
    cuda.check(create(&stream, CU_STREAM_NON_BLOCKING));
    return seconds_for([&] { cuda.check(allocate_in(&address, 1, stream)); });
  };
  for (size_t at = 0; at < count; ++at) first_request();
  return typical_seconds(first_request);
}

double launches(size_t count) {
  const auto launch = cuda.find<decltype(cuLaunchKernel)>("cuLaunchKernel");
  std::array<CUdeviceptr, 16> blocks{};
  for (CUdeviceptr& block : blocks) block = allocate(size_t{4} << 20);
  int length = 0;
  std::array<CUdeviceptr, 16> fields{};
  std::array<void*, 2> parameters{&length, fields.data()};
  const auto burst = [&] {
    for (size_t at = 0; at < count; ++at) {
      for (size_t field = 0; field < 4; ++field) fields[3 * field] = blocks[(at + 5 * field) % 16];
      auto* const kernel = reinterpret_cast<CUfunction>(64 + 64 * (at % 50));
      cuda.check(launch(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, parameters.data(), nullptr));
    }
  };
  return typical_seconds([&] {
    std::this_thread::sleep_for(std::chrono::microseconds(3 * count));
    return seconds_for(burst) / static_cast<double>(count);
  });
}

}  // namespace

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words + 1, words + count);
  const std::map<std::string, double (*)(size_t)> cases{
      {"threads", threads}, {"spilled", spilled}, {"query", query},
      {"retains", retains}, {"streams", streams}, {"launches", launches}};
  const double seconds = cases.at(arguments.at(0))(std::stoul(arguments.at(1)));
  std::printf("{\"nanoseconds\": %g}\n", seconds * 1e9);
} catch (const std::exception& error) {
  std::fprintf(stderr, "scaling: %s\n", error.what());
  return 1;
}
