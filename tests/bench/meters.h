// How the benchmark's programs read time and host memory.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <stdexcept>
#include <vector>

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

inline size_t resident_bytes() {
  size_t mapped = 0, pages = 0;
  if (!(std::ifstream("/proc/self/statm") >> mapped >> pages)) {
    throw std::runtime_error("can't read /proc/self/statm");
  }
  return pages * static_cast<size_t>(sysconf(_SC_PAGESIZE));
}
