// Prints the gigabytes a second that a kernel reads and writes in one block: the best of five
// passes, after one to warm up.
#include <algorithm>

#include "tests/gpu/common.h"

int main() {
  constexpr size_t count = size_t{64} << 20;
  unsigned* values = make_block(count, 0);
  std::array<cudaEvent_t, 2> events{};
  for (cudaEvent_t& event : events) CHECK(cudaEventCreate(&event));
  double best = 0;
  for (unsigned pass = 0; pass < 5; ++pass) {
    float milliseconds = 0;
    CHECK(cudaEventRecord(events[0]));
    launch_stir(values, count, pass);
    CHECK(cudaEventRecord(events[1]));
    CHECK(cudaEventSynchronize(events[1]));
    CHECK(cudaEventElapsedTime(&milliseconds, events[0], events[1]));
    best = std::max(best, 2.0 * count * sizeof *values / milliseconds / 1e6);
  }
  std::printf("%.1f\n", best);
}
